//! Each guide is followed on tiny models, for a few steps.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::Value;

use super::markdown::pages;
use super::reader::Reader;

/// Like Qwen3's, this template has a place for reasoning.
const REASONING_TEMPLATE: &str = "\
    {% for message in messages %}<|im_start|>{{ message.role }}\n\
    {% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}\
    {{ message.content }}<|im_end|>\n{% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

/// Tests need no Python, so this grader stands in for the guide's.
const GRADER: &str = "#!/bin/sh\nwhile read -r line; do echo '{\"is_short\": true}'; done\n";

fn first_line(printed: &str) -> Value {
    serde_json::from_str(printed.lines().next().unwrap()).unwrap()
}

#[test]
fn every_guide_has_a_test() {
    let guides = pages("docs/guides/*.md");
    assert!(!guides.is_empty());
    for guide in guides {
        let call = format!("Reader::open({:?})", guide.file_name().unwrap());
        assert!(include_str!("commands.rs").contains(&call), "no test has {call}");
    }
}

#[test]
fn first_fine_tune() {
    let mut reader = Reader::open("first-fine-tune.md");
    reader.shorten_scored_answers();
    reader.follow();
    assert!(reader.printed_by("peft preview").contains("⟦2 small flat white (to go)"));
    assert!(reader.printed_by("peft train").contains("eval_exact_match"));
    assert_eq!(first_line(reader.printed_by("curl"))["model"], "lora");
}

#[test]
fn reasoning_and_tools() {
    let mut reader = Reader::open("reasoning-and-tools.md");
    reader.workspace.write("Qwen/Qwen3-0.6B/chat_template.jinja", REASONING_TEMPLATE);
    reader.shorten_scored_answers();
    reader.follow();
    assert!(reader.printed_by("peft preview").contains("⟦<think>20 - 6 = 14.</think>14 euros"));
    assert_eq!(first_line(reader.printed_by("curl"))["model"], "tides");
}

#[test]
fn preferences() {
    let mut reader = Reader::open("preferences.md");
    reader.workspace.write("grader", GRADER);
    fs::set_permissions(reader.workspace.path("grader"), fs::Permissions::from_mode(0o755)).unwrap();
    reader.replace("\"python3\"", "\"./grader\"");
    reader.replace("max_completion_length = 32", "max_completion_length = 2");
    reader.follow();
    assert!(reader.printed_by("peft train dpo.toml").contains("eval_rewards/accuracies"));
    assert_eq!(reader.workspace.metrics("runs/grpo-short")[0]["rewards/is_short/mean"], 1.0);
}

#[test]
fn classifiers() {
    let mut reader = Reader::open("classifiers.md");
    reader.follow();
    let labelled = first_line(reader.printed_by("peft predict --from runs/tickets"));
    assert_eq!(labelled["input"]["id"], "17");
    assert!(labelled["probabilities"]["delivery"].is_number(), "{labelled}");
    assert!(reader.printed_by("peft eval").contains("eval_recall_at_1"));
    assert!(first_line(reader.printed_by("peft predict --from runs/help"))["embedding"].is_array());
    assert!(reader.workspace.path("help-model/modules.json").exists());
}

#[test]
fn rank() {
    let mut reader = Reader::open("rank.md");
    // No trial is pruned during the warm-up, which would take most of the few steps.
    reader.replace("--prune", "--prune --set train.warmup_steps=0");
    reader.shorten_scored_answers();
    reader.follow();
    assert!(reader.workspace.text("runs/ranks/results.csv").contains("eval_exact_match"));
    assert!(reader.workspace.text("runs/rates/results.csv").contains("pruned"));
}

#[test]
fn several_gpus() {
    let mut reader = Reader::open("several-gpus.md");
    reader.choose_own_devices();
    reader.replace("cuda:", "cpu:");
    reader.replace("layers.0-16", "layers.0");
    reader.replace("layers.17-29", "layers.1");
    reader.shorten_scored_answers();
    reader.follow();
    assert!(reader.printed_by("peft plan --gpus").contains("2 such replicas"));
    assert_eq!(
        reader.workspace.json("runs/lora/summary.json")["tokens_by_rank"].as_array().unwrap().len(),
        2
    );
    assert!(reader.printed_by("peft plan --config").contains("cpu:1   layers.1, head"));
}

#[test]
fn deploying() {
    let mut reader = Reader::open("deploying.md");
    reader.shorten_scored_answers();
    reader.follow();
    assert_eq!(first_line(reader.printed_by("curl"))["model"], "lora");
    assert!(reader.workspace.path("gguf/Modelfile").exists());
    assert_eq!(reader.workspace.json("runs/both/adapter_config.json")["r"], 16);
    assert!(reader.printed_by("peft push").contains("adapter_model.safetensors"));
}

#[test]
fn switching() {
    let mut reader = Reader::open("switching.md");
    reader.follow();
    assert!(reader.printed_by("peft import axolotl.yml").contains("flash_attention"));
    assert!(reader.printed_by("peft preview").contains("### Response:\n⟦2 small flat white (to go)"));
    for run in ["axolotl", "factory"] {
        assert_eq!(reader.workspace.json(&format!("runs/{run}/adapter_config.json"))["r"], 8);
    }
    assert!(reader.workspace.text("trl.toml").contains("trl-lib/Capybara"));
}
