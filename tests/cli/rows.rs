//! Rows of each task through `peft preview`, publishers' other files, and settings pasted from Python.

use serde_json::json;

use crate::workspace::{ADAPTER, Workspace};

const PAIRS: &str = "q,chosen,rejected\nIs the tea hot?,\" Yes, it is.\", No.\n";
const CLASSES: &str = "The tea is hot.\twarm\nThe \"lemonade\" is not.\tcold\n";
const OF_PAIRS: &str = "train.task=orpo data.train=pairs.csv data.prompt={{q}}";
const OF_CLASSES: &str =
    r#"train.task=classify data.train=classes.tsv data.columns=["s","kind"] data.text={{s}} data.label=kind"#;

fn workspace() -> Workspace {
    let workspace = Workspace::new();
    workspace.write("pairs.csv", PAIRS);
    workspace.write("classes.tsv", CLASSES);
    workspace
}

#[test]
fn pairs_and_classes_are_shown_and_their_json_reads_back() {
    let workspace = workspace();
    let shown = [OF_PAIRS, OF_CLASSES].map(|settings| {
        let preview = |more: &str| workspace.run(&format!("preview --adapter lora.toml {settings} {more}"));
        let tokens = preview("--json");
        workspace.write("tokens.jsonl", &tokens);
        assert_eq!(preview("--json data.train=tokens.jsonl"), tokens);
        preview("") + &tokens
    });
    insta::assert_snapshot!(shown.concat());
}

#[test]
fn keys_and_rows_that_do_not_fit_the_task_are_refused() {
    let workspace = workspace();
    let messages = [
        "data.chosen={{a}}".to_owned(),
        "train.task=dpo".to_owned(),
        "train.task=classify data.train=pairs.csv".to_owned(),
        format!("{OF_PAIRS} data.train_on=all"),
        format!("{OF_PAIRS} data.max_length=3"),
        format!("{OF_CLASSES} data.label=class"),
        format!("{OF_CLASSES} data.labels=[\"hot\",\"cold\"]"),
        format!("{OF_CLASSES} data.box_units=pixels"),
        format!("{OF_CLASSES} data.columns=[\"s\"]"),
    ]
    .map(|more| format!("$ {more}\n{}", workspace.refuses(&format!("preview --adapter lora.toml {more}"))));
    insta::assert_snapshot!(messages.join("\n"));
}

#[test]
fn the_models_positions_bound_the_length_and_odd_rows_are_counted() {
    let workspace = Workspace::new();
    workspace.copy_fixture("families/bert", "bert");
    let positions = workspace.json("bert/config.json")["max_position_embeddings"].as_u64().unwrap();
    workspace.write("long.csv", format!("text, label\n{}, 0\n, 1\n", "tea ".repeat(1100)));
    let line =
        "preview --adapter lora.toml --json model.name_or_path=bert train.task=classify data.train=long.csv";
    let output = workspace.command(line).output().unwrap();
    let [rows, log] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    let first: serde_json::Value = serde_json::from_str(rows.lines().next().expect(&log)).unwrap();
    assert_eq!(first["input_ids"].as_array().unwrap().len() as u64, positions);
    for warning in ["1 of 2 rows cut", "1 of 2 rows have an empty text"] {
        assert!(log.contains(warning), "{log}");
    }
    let refusal = workspace.refuses(&format!("{line} data.max_length={}", positions + 1));
    assert!(refusal.contains(&format!("give at most {positions}")), "{refusal}");
}

#[test]
fn pythons_names_train_as_ours_do() {
    let workspace = Workspace::new();
    workspace.write(
        "pasted.toml",
        r#"[model]
torch_dtype = "torch.float32"
bnb_4bit_quant_type = "fp4"
[train]
evaluation_strategy = "no"
warmup_ratio = 0.5
max_seq_length = 40
max_prompt_length = 9
activation_checkpointing = false
train_sampling_strategy = "random"
"#,
    );
    workspace.train("--config pasted.toml train.max_length=30");
    let pasted = [workspace.read("run/recipe.toml"), workspace.read(&format!("run/{ADAPTER}"))];
    workspace.train(
        "--overwrite model.compute_dtype=f32 model.quant=fp4 train.eval_strategy=no train.warmup_steps=0.5 \
         data.max_length=30 data.max_prompt_length=9 train.gradient_checkpointing=false train.group_by_length=false",
    );
    assert!(pasted == [workspace.read("run/recipe.toml"), workspace.read(&format!("run/{ADAPTER}"))]);
}

#[test]
fn one_error_lists_all_settings_without_meaning() {
    let workspace = Workspace::new();
    let messages = [
        "[model]\nload_in_4bit = true\n[lora]\nbias = \"none\"\ntask_type = \"CAUSAL_LM\"\n[train]\ndo_train = true\n\
         remove_unused_columns = false\ndisable_tqdm = true\neval_on_start = false\nlerning_rate = 1e-4",
        "[lora]\nbias = \"all\"\n[train]\neval_on_start = true\nwarmup_ratio = 1.0",
        "[train]\nwarmup_ratio = 0.1\nwarmup_steps = 5",
        "[train]\nevaluation_strategy = \"often\"",
    ]
    .map(|text| {
        workspace.write("pasted.toml", text);
        workspace.refuses("train --adapter lora.toml --config pasted.toml")
    });
    insta::assert_snapshot!(messages.join("\n"));
}

#[test]
fn a_model_in_pytorchs_shards_is_the_same_model() {
    let workspace = Workspace::new();
    let want = workspace.eval_loss("");
    std::fs::remove_file(workspace.path("llama/model.safetensors")).unwrap();
    workspace.copy_fixture("pickled/llama", "llama");
    assert_eq!(workspace.eval_loss(""), want);
}

#[test]
fn a_pair_is_never_trained_without_the_prompt_in_its_row() {
    let workspace = Workspace::new();
    let preview = "preview train.task=dpo";
    let turn = |role: &str, content: &str| json!({ "role": role, "content": content });
    for row in [
        json!({ "query": "Why?", "chosen": "So.", "rejected": "No." }),
        json!({ "talk": [turn("user", "Why?")], "chosen": turn("assistant", "So."), "rejected": turn("assistant", "No.") }),
    ] {
        workspace.write("rows.jsonl", row.to_string());
        assert!(workspace.refuses(preview).contains("would not be read"), "{row}");
        workspace.run(&format!(r#"{preview} data.ignored_keys=["query","talk"]"#));
    }
    workspace.write(
        "rows.jsonl",
        json!({ "query": "Why?", "chosen": "Why? So.", "rejected": "Why? No." }).to_string(),
    );
    assert!(workspace.run(preview).contains("Why?"));
}
