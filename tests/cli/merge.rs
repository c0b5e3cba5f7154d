//! A merge's check of itself, merges that fail, and the model card.

use std::fs;
use std::process::Stdio;

use serde_json::json;

use crate::workspace::{Workspace, fixture};

/// The divergence that a merge reports, and all that it says.
fn merge(workspace: &Workspace, more: &str) -> (f64, String) {
    fs::remove_dir_all(workspace.path("merged")).ok();
    let output = workspace.command(&format!("merge --output merged {more}")).output().unwrap();
    let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    let divergence =
        said.split_once("KL divergence ").and_then(|(_, rest)| rest.split_once(',')).expect(&said);
    (divergence.0.parse().unwrap(), said)
}

#[test]
fn every_family_merges_into_the_model_that_was_trained() {
    let workspace = Workspace::new();
    fs::copy(fixture("classes.jsonl"), workspace.path("classes.jsonl")).unwrap();
    let classify = "train.task=classify data.train=classes.jsonl";
    let decoders = ["gemma2", "gemma3_text", "gpt2", "phi3", "qwen2", "qwen3"].map(|family| (family, ""));
    let classifiers =
        ["bert", "distilbert", "roberta", "xlm-roberta", "qwen3"].map(|family| (family, classify));
    for (family, task) in decoders.into_iter().chain(classifiers) {
        workspace.copy_fixture(&format!("families/{family}"), family);
        workspace.train(&format!("--overwrite model.name_or_path={family} model.quant=nf4 {task}"));
        let (divergence, said) = merge(&workspace, "--from run --dtype f32");
        assert!(
            divergence.abs() < 1e-9 && said.contains("100.0%") && said.contains("the run's rows"),
            "{family}: {said}"
        );
        assert!(merge(&workspace, "--from run --dtype f32 --base original").0 > 1e-8, "{family}");
    }
}

#[test]
fn a_merge_that_is_far_from_training_is_warned_of_with_or_without_the_rows() {
    let workspace = Workspace::new();
    workspace.train("model.quant=fp4");
    for text in ["the run's rows", "a built-in text"] {
        let said = merge(&workspace, "--from run --base original").1;
        assert!(said.contains(text) && said.contains("--base dequantized comes closer"), "{said}");
        assert!(!merge(&workspace, "--from run --dtype f32").1.contains("warning"));
        fs::remove_file(workspace.path("rows.jsonl")).ok();
    }
    assert!(!workspace.run("merge --from run --output unchecked --no-verify").contains("KL"));
}

#[test]
fn other_programs_stop_where_the_chat_template_ends_a_turn() {
    let workspace = Workspace::new();
    workspace.write("a.csv", "question,answer\nTea?,Yes.\n");
    workspace.write("llama/generation_config.json", json!({ "eos_token_id": 1, "top_k": 7 }).to_string());
    workspace.train("data.train=a.csv");
    workspace.run("merge --from run --output merged");
    let tokens = workspace.json("llama/tokenizer.json")["added_tokens"].clone();
    let end = tokens.as_array().unwrap().iter().find(|token| token["content"] == "<|im_end|>").unwrap();
    assert_eq!(
        workspace.json("merged/generation_config.json"),
        json!({ "eos_token_id": [1, end["id"]], "top_k": 7 })
    );
}

#[test]
fn a_merge_that_fails_or_is_killed_leaves_nothing_that_looks_like_a_model() {
    let workspace = Workspace::new();
    workspace.train("");
    let left = || -> Vec<_> {
        fs::read_dir(workspace.path("out")).unwrap().map(|entry| entry.unwrap().path()).collect()
    };
    let line = "merge --from run --output out/merged --no-verify";
    // The system ends a process that writes past this limit, unless it ignores the signal.
    let under_limit = |trap: &str| {
        let script = format!("{trap} ulimit -c 0; ulimit -f 20; exec \"$@\"");
        workspace
            .command_under(&["sh", "-c", &script, "sh"], line)
            .stderr(Stdio::null())
            .status()
            .unwrap()
            .code()
    };
    assert_eq!((under_limit("trap '' XFSZ;"), left().len()), (Some(1), 0));
    assert_eq!((under_limit(""), left().len()), (None, 1));
    assert!(!workspace.path("out/merged").exists() && !left()[0].join("config.json").exists());
    workspace.run(line);
    assert_eq!(left(), [workspace.path("out/merged")]);
}

#[test]
fn the_card_has_the_lines_for_each_server_and_says_when_to_merge_first() {
    let workspace = Workspace::new();
    workspace.write("a.csv", "question,answer\nTea?,Yes.\n");
    let card = |settings: &str| {
        workspace
            .train(&format!("--overwrite data.train=a.csv train.max_steps=1 model.quant=none {settings}"));
        workspace.text("run/README.md")
    };
    insta::assert_snapshot!(card("lora.r=12"));
    insta::assert_snapshot!("card_of_a_run_in_nf4", card("model.quant=nf4"));
    assert!(card("lora.r=12 lora.init_lora_weights=pissa").contains("--max-lora-rank 32 "));
    for variant in ["lora.use_dora=true", r#"lora.modules_to_save=["lm_head"]"#] {
        let card = card(variant);
        assert!(card.contains("must be merged first") && !card.contains("--lora"), "{card}");
    }
}
