//! An adapter knows its base.

use std::fs;

use serde_json::Value;

use crate::stored::stored;
use crate::workspace::{ADAPTER, Workspace, assert_close, log_of, succeeds};

/// 2 in bf16.
const TWO: u16 = 0x4000;
const TENSOR: &str = "model.layers.1.mlp.up_proj.weight";
const OTHER_BASE: &str = "model.allow_other_base=true";

/// Every command that puts the adapter in `folder` on its base.
fn commands(recipe: &str, folder: &str) -> [String; 5] {
    [
        format!("eval --adapter {recipe} --from {folder} data.eval=rows.jsonl"),
        format!("generate --from {folder} --prompt hi --max-new-tokens 2"),
        format!("merge --from {folder} --output merged"),
        format!("merge --from {folder} --output merged-too --no-verify"),
        format!("train --adapter {recipe} lora.init_from={folder} train.output_dir=second train.max_steps=1"),
    ]
}

#[test]
fn changed_weights_are_refused_by_every_command_unless_another_base_is_meant() {
    let workspace = Workspace::new();
    workspace.train("");
    workspace.set_weight("llama", TENSOR, TWO);
    for command in commands("lora.toml", "run") {
        let message = workspace.refuses(&command);
        assert!(message.contains(TENSOR) && message.contains(OTHER_BASE), "{command}: {message}");
        workspace.run(&format!("{command} {OTHER_BASE}"));
    }
    // The permission is not passed on to what is trained under it.
    workspace.copy_fixture("llama", "llama");
    assert!(workspace.refuses("generate --from second --prompt hi").contains(TENSOR));
}

#[test]
fn a_run_and_a_checkpoint_of_the_release_know_their_base_too() {
    let workspace = stored();
    let base = format!("hf/hub/models--tiny--llama/snapshots/{}", "1".repeat(40));
    workspace.set_weight(&base, TENSOR, TWO);
    for folder in ["run", "run/checkpoint-4"] {
        for command in commands("run.toml", folder) {
            assert!(workspace.refuses(&command).contains(OTHER_BASE), "{command}");
        }
    }
    assert!(!workspace.path("merged").exists());
}

#[test]
fn any_row_of_the_embedding_and_the_architecture_count_but_not_the_place_or_the_spelling() {
    let workspace = Workspace::new();
    workspace.train("");
    let loss = workspace.eval_loss("--from run");
    fs::rename(workspace.path("llama"), workspace.path("moved")).unwrap();
    workspace.edit_json("moved/config.json", "transformers_version", "9.0".into());
    assert_eq!(workspace.eval_loss("--from run model.name_or_path=moved"), loss);

    let generate = "generate --from run --prompt hi model.name_or_path=moved";
    workspace.edit_json("moved/config.json", "rms_norm_eps", 1e-3.into());
    assert!(workspace.refuses(generate).contains("another architecture"));
    workspace.copy_fixture("llama", "moved");
    workspace.set_weight("moved", "model.embed_tokens.weight", TWO);
    assert!(workspace.refuses(generate).contains("embed_tokens"));
}

#[test]
fn another_tokenizer_is_refused() {
    let workspace = Workspace::new();
    workspace.train("");
    let mut tokenizer = workspace.json("run/tokenizer.json");
    // The same tokenizer, spelt otherwise, is the same.
    workspace.write("run/tokenizer.json", tokenizer.to_string());
    workspace.run("generate --from run --prompt hi --max-new-tokens 1");

    let vocabulary = &mut tokenizer["model"]["vocab"];
    let [a, b] = ["q", "z"].map(|token| vocabulary[token].take());
    (vocabulary["q"], vocabulary["z"]) = (b, a);
    workspace.write("llama/tokenizer.json", tokenizer.to_string());
    fs::remove_file(workspace.path("run/tokenizer.json")).unwrap();
    for command in commands("lora.toml", "run") {
        assert!(workspace.refuses(&command).contains("another tokenizer"), "{command}");
    }
}

#[test]
fn an_evaluation_says_what_it_evaluated_and_never_ignores_from() {
    let workspace = Workspace::new();
    workspace.train("data.eval=rows.jsonl");
    workspace.run("merge --from run --output merged");
    let message = workspace.refuses("eval --adapter run/recipe.toml --from merged model.name_or_path=llama");
    assert!(message.contains("merged is a whole model"), "{message}");

    let last_line = |more: &str| {
        let printed = workspace.run(&format!("eval --adapter run/recipe.toml {more}"));
        printed
            .lines()
            .last()
            .unwrap()
            .replace(&format!("{}/", workspace.path("").canonicalize().unwrap().display()), "")
    };
    assert_eq!(last_line(""), "evaluated llama in int8, with no adapter");
    assert_eq!(last_line("--from run"), "evaluated the adapter in run, on llama in int8");
    assert_eq!(last_line("--from merged"), "evaluated merged unquantized, with no adapter");
    let found: Value = serde_json::from_str(&last_line("--from run --json")).unwrap();
    assert_eq!(
        (&found["evaluated"]["adapter"], &found["evaluated"]["quant"]),
        (&"run".into(), &"int8".into())
    );
    assert!(log_of(&mut workspace.command("eval --adapter run/recipe.toml")).contains("add --from run"));
}

#[test]
fn settings_that_describe_the_training_file_do_not_apply_to_another() {
    let workspace = Workspace::new();
    workspace.write("latin.csv", b"1,caf\xe9\n0,tea\n");
    let reading = r#"data.train=latin.csv data.columns=["label","text"] data.encoding=windows-1252"#;
    workspace.train(&format!("train.task=classify {reading}"));
    workspace.write("other.csv", "id,text\n7,caf\u{e9}\n8,tea\n");
    let predict = |file: &str| {
        let printed = workspace.run(&format!("predict --from run --input {file}"));
        let lines = printed.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        lines.map(|line| line["probabilities"].clone()).collect::<Vec<_>>()
    };
    let of_training_file = predict("latin.csv");
    assert_eq!(of_training_file.len(), 2);
    assert_ne!(of_training_file[0], of_training_file[1]);
    assert_eq!(predict("other.csv"), of_training_file);
}

#[test]
fn the_files_that_the_card_publishes_hold_no_row_or_path_and_give_the_evaluated_model() {
    let workspace = Workspace::new();
    let private = workspace.path("").file_name().unwrap().to_str().unwrap().to_owned();
    let base = workspace.path("llama").display().to_string();
    workspace.edit_json("llama/config.json", "_name_or_path", base.clone().into());
    workspace.edit_json("llama/tokenizer_config.json", "tokenizer_file", base.into());
    workspace.write("secret.jsonl", r#"{"prompt": "Who is PATIENT?", "completion": " PATIENT is well."}"#);
    workspace.train("data.eval=secret.jsonl model.quant=nf4");
    assert!(workspace.text("run/sample_answers.json").contains("PATIENT"));

    let card = workspace.text("run/README.md");
    let names = card.lines().filter_map(|line| line.trim().strip_prefix("--include "));
    for name in names.map(|name| name.trim_end_matches([' ', '\\'])) {
        let contents = workspace.read(&format!("run/{name}"));
        let text = String::from_utf8_lossy(&contents);
        assert!(!text.contains("PATIENT") && !text.contains(&private), "{name}");
        workspace.write(&format!("published/{name}"), contents);
    }
    let loss = workspace.eval_loss("--from run");
    assert_eq!(workspace.eval_loss("--from published"), loss);
    assert!(workspace.path("published").join(ADAPTER).exists());

    // The lines for transformers load this merge.
    let merge = card.lines().find(|line| line.starts_with("peft merge") && line.contains("f32")).unwrap();
    succeeds(workspace.command(&merge["peft ".len()..]).current_dir(workspace.path("run")));
    let exact = "model.compute_dtype=f32";
    let as_trained = workspace.eval_loss(&format!("--from run {exact}"));
    assert_close(workspace.eval_loss(&format!("--from run/merged {exact}")), as_trained, 1e-5);
    assert!(!workspace.text("run/merged/config.json").contains(&private));
}

#[test]
fn the_card_of_a_hub_model_pins_its_commit_and_its_quantization() {
    let workspace = stored();
    let pinned = format!(r#"from_pretrained("tiny/llama", revision="{}""#, "1".repeat(40));
    let card = |quant: &str| {
        workspace
            .train(&format!("model.name_or_path=tiny/llama model.quant={quant} train.output_dir={quant}"));
        workspace.text(&format!("{quant}/README.md"))
    };
    let (none, nf4, int8) = (card("none"), card("nf4"), card("int8"));
    assert!(
        none.contains(&pinned) && none.contains("--enable-lora") && !none.contains("quantization_config")
    );
    assert!(nf4.contains(&pinned) && nf4.contains(r#"bnb_4bit_quant_type="nf4""#) && !nf4.contains("--lora"));
    assert!(!int8.contains("PeftModel") && int8.contains(r#"from_pretrained("merged")"#));
}

#[test]
fn an_output_whose_name_promises_another_format_is_refused() {
    let workspace = Workspace::new();
    workspace.train("");
    for line in [
        "merge --output m.onnx",
        "merge --output m.PT",
        "merge --output m.tar.gz",
        "merge --output m.onnx --format gguf",
        "export --output m.safetensors",
    ] {
        assert!(workspace.refuses(&format!("{line} --from run")).contains("names a ."), "{line}");
    }
    workspace.run("merge --from run --output llama-3.2-0.5B");
    assert!(workspace.path("llama-3.2-0.5B/config.json").exists());
}

#[test]
fn a_config_that_leaves_out_a_block_or_a_bias_of_the_weights_is_refused() {
    let workspace = Workspace::new();
    for (key, value, tensor) in
        [("num_hidden_layers", Value::from(1), "layers.1."), ("mlp_bias", false.into(), "proj.bias")]
    {
        workspace.copy_fixture("llama", "llama");
        workspace.edit_json("llama/config.json", key, value);
        let message = workspace.refuses("train --adapter lora.toml");
        assert!(message.contains(tensor) && message.contains("has no place"), "{message}");
    }
}

#[test]
fn a_sweep_does_not_go_on_with_other_weights() {
    let workspace = Workspace::new();
    let sweep = "sweep --adapter lora.toml --ranks 2,4";
    workspace.run(sweep);
    fs::remove_dir_all(workspace.path("run/2-r_4")).unwrap();
    workspace.set_weight("llama", TENSOR, TWO);
    assert!(workspace.refuses(&format!("{sweep} --resume")).contains(TENSOR));
}

#[test]
fn an_old_runs_tokenizer_is_checked_against_its_checkpoints() {
    let workspace = stored();
    let mut tokenizer = workspace.json("run/tokenizer.json");
    let vocabulary = &mut tokenizer["model"]["vocab"];
    let [a, b] = ["q", "z"].map(|token| vocabulary[token].take());
    (vocabulary["q"], vocabulary["z"]) = (b, a);
    workspace.write("run/tokenizer.json", tokenizer.to_string());
    assert!(workspace.refuses("eval --adapter run.toml --from run").contains("another tokenizer"));
}

#[test]
fn a_run_is_evaluated_on_the_rows_that_it_held_out_and_never_on_trained_ones() {
    let workspace = Workspace::new();
    workspace
        .write("held.toml", workspace.text("lora.toml").replace("[data]", "[data]\neval_fraction = 0.25"));
    workspace.run("train --adapter held.toml train.seed=7");
    let found: Value =
        serde_json::from_str(&workspace.run("eval --adapter held.toml --from run --json")).unwrap();
    assert_eq!(found["eval_loss"], workspace.json("run/summary.json")["eval_loss"]);

    workspace.train("train.output_dir=all");
    for from in ["all", "run train.seed=8"] {
        let message = workspace.refuses(&format!("eval --adapter held.toml --from {from}"));
        assert!(message.contains("rows that the run has trained on"), "{message}");
    }
}

#[test]
fn a_runs_encoding_does_not_apply_to_another_evaluation_file() {
    let workspace = Workspace::new();
    workspace.write("latin.csv", b"text\ncaf\xe9 au lait\n");
    workspace.write("utf8.csv", "text\ncaf\u{e9} au lait\n");
    workspace.train("data.train=latin.csv data.eval=latin.csv data.encoding=windows-1252");
    let evaluate = |more: &str| workspace.run(&format!("eval --adapter run/recipe.toml --from run {more}"));
    assert_eq!(evaluate("data.eval=utf8.csv"), evaluate(""));
}
