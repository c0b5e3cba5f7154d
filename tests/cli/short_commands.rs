//! The commands that people type first.

use std::fs::{self, File};

use serde_json::{Value, json};

use crate::workspace::{ADAPTER, Workspace, log_of, succeeds};

fn loss(workspace: &Workspace, line: &str) -> f64 {
    let printed = workspace.run(&format!("{line} --json"));
    serde_json::from_str::<Value>(&printed).unwrap()["eval_loss"].as_f64().unwrap()
}

#[test]
fn every_way_to_name_a_recipe_trains_the_same_adapter() {
    let workspace = Workspace::new();
    workspace.train("");
    let same_settings = "lora.r=4 train.max_steps=4 train.learning_rate=5e-3";
    for line in
        ["train", "train lora.toml", &format!("train --model llama --data rows.jsonl {same_settings}")]
    {
        workspace.run(&format!("{line} --output again --overwrite"));
        assert_eq!(workspace.read(&format!("again/{ADAPTER}")), workspace.read(&format!("run/{ADAPTER}")));
    }
}

#[test]
fn a_model_with_data_reads_no_recipe_unless_it_is_named() {
    let workspace = Workspace::new();
    workspace.write("lora.toml", "[data]\nsystem = 'Be brief.'\n[model]\nrevision = 'other'\n");
    workspace.write("faq.csv", "question,answer\nwhy,so\n");
    let flags = "--model llama --data faq.csv";
    assert!(!workspace.run(&format!("preview {flags}")).contains("Be brief."));
    assert!(log_of(&mut workspace.command(&format!("preview {flags}"))).contains("lora.toml is not read"));
    assert!(workspace.run(&format!("preview lora.toml {flags}")).contains("Be brief."));
}

#[test]
fn a_run_is_all_that_eval_and_merge_need() {
    let workspace = Workspace::new();
    workspace.train("data.eval_fraction=0.25");
    let on_all_rows = workspace.eval_loss("--from run");
    let of_base = workspace.eval_loss("");
    fs::remove_file(workspace.path("lora.toml")).unwrap();

    let held_out = workspace.json("run/summary.json")["eval_loss"].as_f64().unwrap();
    for line in ["eval --from run", "eval run", "eval --from run/checkpoint-4"] {
        assert_eq!(loss(&workspace, line), held_out, "{line}");
    }
    assert_eq!(loss(&workspace, "eval --from run --data rows.jsonl"), on_all_rows);
    assert_eq!(loss(&workspace, "eval --from run data.eval=rows.jsonl"), on_all_rows);
    assert_eq!(loss(&workspace, "eval --model llama --data rows.jsonl"), of_base);

    workspace.run("merge --from run");
    assert!(workspace.path("merged/config.json").is_file());
    crate::workspace::assert_close(
        loss(&workspace, "eval --from merged --data rows.jsonl"),
        on_all_rows,
        0.01,
    );
    assert!(workspace.refuses("eval --from merged").contains("--data PATH"));
}

#[cfg(unix)]
#[test]
fn a_runs_grader_starts_only_when_its_recipe_is_named() {
    let workspace = Workspace::new();
    workspace.write("grade.sh", "touch started; while read line; do echo '{\"good\": 1}'; done");
    workspace.train(
        r#"data.eval_fraction=0.1 score.command=["sh","grade.sh"] score.max_new_tokens=1 train.metric_for_best_model=good"#,
    );
    fs::remove_file(workspace.path("started")).unwrap();
    let log = log_of(&mut workspace.command("eval --from run"));
    assert!(log.contains("peft eval run/recipe.toml --from run"), "{log}");
    assert!(!workspace.path("started").exists());
    assert!(workspace.run("eval run/recipe.toml --from run").contains("eval_good 1.0000"));
}

#[test]
fn a_sweep_stands_for_its_winner() {
    let workspace = Workspace::new();
    let winner: Value =
        serde_json::from_str(&workspace.run("sweep --ranks 2,4 --json data.eval_fraction=0.25")).unwrap();
    assert_eq!(json!(loss(&workspace, "eval --from run")), winner["metrics"]["eval_loss"]);
}

#[test]
fn a_sweeps_table_shows_the_recipes_scores() {
    let workspace = Workspace::new();
    let table = workspace.run(
        r#"sweep --ranks 2,4 data.eval_fraction=0.1 score.metrics=["exact_match"] score.max_new_tokens=1"#,
    );
    assert!(table.contains("eval_loss  eval_exact_match  parameters"), "{table}");
}

#[test]
fn predict_reads_standard_input() {
    let workspace = Workspace::new();
    workspace.write("moods.csv", "text,label\nfine,good\nawful,bad\n");
    workspace.run("train --data moods.csv train.task=classify train.learning_rate=1e-5");
    workspace.write("texts.txt", "fine\nawful\n");
    let mut piped = workspace.command("predict --from run");
    piped.stdin(File::open(workspace.path("texts.txt")).unwrap());
    assert_eq!(succeeds(&mut piped), workspace.run("predict --from run --input texts.txt"));
    assert!(workspace.refuses("predict --from run").contains("standard input has no rows"));
}

#[test]
fn a_wrong_first_command_says_what_to_type() {
    let workspace = Workspace::new();
    workspace.train("");
    fs::remove_file(workspace.path("lora.toml")).unwrap();
    workspace.write("axolotl.yml", "base_model: llama\n");
    workspace
        .write("pasted.toml", "sequence_len = 512\nlora_rank = 8\nadapter = 'qlora'\nrelora_steps = 5\n");
    let mut messages = String::new();
    for line in [
        "train",
        "train --data rows.jsonl",
        "train axolotl.yml",
        "train rows.jsonl",
        "train pasted.toml",
        "train run",
        "train llama",
        "eval --from run",
        "eval --from nowhere",
    ] {
        messages += &format!("peft {line}\n{}\n", workspace.refuses(line));
    }
    insta::assert_snapshot!(messages);
}

#[test]
fn each_shell_gets_completions() {
    let workspace = Workspace::new();
    for shell in ["bash", "zsh", "fish", "powershell", "elvish"] {
        let script = workspace.run(&format!("completions {shell}"));
        assert!(script.contains("sweep") && script.contains("ranks"), "{shell}");
    }
}

#[test]
fn the_schema_describes_each_key_of_a_run() {
    let workspace = Workspace::new();
    workspace.train("");
    let schema: Value = serde_json::from_str(&workspace.run("schema")).unwrap();
    let sections = &schema["properties"];
    for (section, keys) in workspace.text("run/recipe.toml").parse::<toml::Table>().unwrap() {
        assert_eq!(sections[&section]["additionalProperties"], false);
        for name in keys.as_table().unwrap().keys() {
            assert!(sections[&section]["properties"][name]["description"].is_string(), "{section}.{name}");
        }
    }
    let rank = &sections["lora"]["properties"]["r"];
    assert_eq!(
        (&rank["type"], &rank["description"]),
        (&json!("integer"), &json!("The rank. Default: `16`."))
    );
    let names = &sections["model"]["properties"]["quant"]["enum"];
    assert_eq!(names, &json!(["nf4", "fp4", "int8", "none", "auto"]));
}

#[test]
fn a_combination_is_evaluated_on_the_rows_that_its_runs_held_out() {
    let workspace = Workspace::new();
    workspace.train("data.eval_fraction=0.25");
    workspace.run("combine --from run run --output twice");
    crate::workspace::assert_close(
        loss(&workspace, "eval --from twice"),
        loss(&workspace, "eval --from run"),
        1e-3,
    );
}

#[test]
fn an_adapter_that_names_no_base_loads_on_an_unquantized_one() {
    let workspace = Workspace::new();
    workspace.copy_fixture("foreign/pattern", "theirs");
    workspace.edit_json("theirs/adapter_config.json", "base_model_name_or_path", Value::Null);
    let printed = workspace.run("eval --from theirs --model llama --data rows.jsonl");
    assert!(printed.contains("unquantized"), "{printed}");
}

#[test]
fn a_run_whose_data_has_grown_is_not_evaluated_on_other_rows_of_it() {
    let workspace = Workspace::new();
    workspace.train("data.eval_fraction=0.25");
    workspace.write("rows.jsonl", workspace.text("rows.jsonl") + "{\"input_ids\": [0, 5, 6, 1]}\n");
    assert!(workspace.refuses("eval --from run").contains("its data gave 14 rows, and now gives 15"));
}

#[test]
fn a_runs_own_file_is_read_as_the_run_read_it() {
    let workspace = Workspace::new();
    workspace.write("held.txt", "one line\nand the next\n\nanother paragraph\n");
    workspace.train("data.eval=held.txt data.sample_by=paragraph");
    assert_eq!(loss(&workspace, "eval --from run --data held.txt"), loss(&workspace, "eval --from run"));
}

#[test]
fn a_typed_question_is_put_as_the_plain_prompts_of_training_were() {
    let workspace = Workspace::new();
    workspace.write("sums.csv", "instruction,input,output\nadd,1 2,3\ncount,,1\n");
    let prompt = "Task: {{ instruction }}{% if input %} of {{ input }}{% endif %}\\nDone:";
    let data =
        format!("[data]\ntrain = 'sums.csv'\nprompt = \"{prompt}\"\ncompletion = ' {{{{ output }}}}'\n");
    workspace.write("plain.toml", data);
    workspace.run("train plain.toml --model llama --output run train.max_steps=1");
    assert_eq!(
        workspace.json("run/prompting.json")["frame"],
        json!({ "before": "Task: ", "after": "\nDone:" })
    );

    let answer = |from: &str, question: &str| {
        let mut command = workspace.command(&format!("generate --from {from} --max-new-tokens 12"));
        succeeds(command.args(["--prompt", question]))
    };
    workspace.copy_folder("run", "unframed");
    workspace.edit_json("unframed/prompting.json", "frame", Value::Null);
    let as_trained = answer("unframed", "Task: sing\nDone:");
    assert_ne!(answer("unframed", "sing"), as_trained);
    assert_eq!(answer("run", "sing"), as_trained);
    assert_eq!(answer("run", "Task: sing\nDone:"), as_trained);
}
