//! A base that is a classifier already.

use std::collections::BTreeMap;

use candle_core::{DType, Device::Cpu, Tensor, safetensors};
use serde_json::{Value, json};

use crate::workspace::{Workspace, assert_close, log_of};

const WIDTH: usize = 32;
const TASK: &str = "model.name_or_path=base train.task=classify model.quant=none model.compute_dtype=f32";

/// The base is BERT with a head of these labels. Its weights are 0, so each label's logit is its bias.
fn workspace_with_head(labels: &[(&str, f32)]) -> Workspace {
    let workspace = Workspace::new();
    workspace.copy_fixture("families/bert", "base");
    let names: BTreeMap<_, _> = labels.iter().map(|(name, _)| name).enumerate().collect();
    workspace.edit_json("base/config.json", "id2label", json!(names));
    workspace.edit_json("base/config.json", "architectures", json!(["BertForSequenceClassification"]));
    let weight = Tensor::zeros((labels.len(), WIDTH), DType::F32, &Cpu).unwrap();
    replace_tensor(&workspace, "classifier.weight", weight);
    replace_tensor(
        &workspace,
        "classifier.bias",
        Tensor::from_iter(labels.iter().map(|one| one.1), &Cpu).unwrap(),
    );
    workspace
}

fn replace_tensor(workspace: &Workspace, name: &str, tensor: Tensor) {
    let path = workspace.path("base/model.safetensors");
    let mut tensors = safetensors::load(&path, &Cpu).unwrap();
    tensors.insert(name.to_owned(), tensor);
    safetensors::save(&tensors, &path).unwrap();
}

/// Trains on a row of each class, too gently to change the head, and returns the log.
fn train(workspace: &Workspace, classes: &[&str]) -> String {
    let rows: Vec<_> = classes
        .iter()
        .map(|label| json!({ "text": format!("tea {label}"), "label": label }).to_string())
        .collect();
    workspace.write("rows.jsonl", rows.join("\n"));
    let gently = "train.max_steps=1 train.warmup_steps=0 train.learning_rate=1e-12";
    log_of(&mut workspace.command(&format!("train --adapter lora.toml --overwrite {TASK} {gently}")))
}

/// The log of the odds of the class `first` against `second`, by the model in `folder`.
fn log_odds(workspace: &Workspace, folder: &str, first: &str, second: &str) -> f64 {
    workspace.write("new.jsonl", json!({ "text": "hot tea" }).to_string());
    let line: Value =
        serde_json::from_str(&workspace.run(&format!("predict --from {folder} --input new.jsonl"))).unwrap();
    let probability = |class: &str| line["probabilities"][class].as_f64().unwrap();
    (probability(first) / probability(second)).ln()
}

#[test]
fn one_logit_serves_two_classes_also_after_a_merge() {
    let workspace = workspace_with_head(&[("LABEL_0", 1.5)]);
    // With no weights, the pooler gives the tanh of its bias in every channel.
    let zeros = Tensor::zeros((WIDTH, WIDTH), DType::F32, &Cpu).unwrap();
    replace_tensor(&workspace, "bert.pooler.dense.weight", zeros);
    replace_tensor(&workspace, "bert.pooler.dense.bias", Tensor::full(0.5_f32, WIDTH, &Cpu).unwrap());
    replace_tensor(&workspace, "classifier.weight", Tensor::full(0.125_f32, (1, WIDTH), &Cpu).unwrap());
    let logit = 1.5 + WIDTH as f64 * 0.125 * 0.5_f64.tanh();

    let log = train(&workspace, &["0", "1"]);
    assert!(log.contains("the base's trained head is kept: a high score means `1`"), "{log}");
    assert_close(log_odds(&workspace, "run", "1", "0"), logit, 1e-4);
    workspace.run("merge --from run --output merged --dtype f32");
    assert_close(log_odds(&workspace, "merged", "1", "0"), logit, 1e-4);
    let of_base = crate::outputs::predict(&workspace, "base", "new.jsonl");
    assert_close(crate::outputs::scores(&of_base)[0], logit, 1e-4);
}

#[test]
fn each_named_class_keeps_its_own_row() {
    let workspace = workspace_with_head(&[("POSITIVE", 1.0), ("NEUTRAL", 0.25), ("NEGATIVE", -2.0)]);
    for classes in [&["negative", "neutral", "positive"][..], &["negative", "positive"]] {
        let log = train(&workspace, classes);
        assert!(log.contains("head is kept: `negative` is its `NEGATIVE`"), "{log}");
        assert_close(log_odds(&workspace, "run", "positive", "negative"), 3.0, 1e-4);
    }
    let log = train(&workspace, &["mixed", "negative", "positive"]);
    assert!(
        log.contains(
            "warning: the base's trained head is kept only in part: it starts at random for `mixed`"
        )
    );
    assert_close(log_odds(&workspace, "run", "positive", "negative"), 3.0, 1e-4);
}

#[test]
fn a_head_for_other_labels_is_dropped_with_the_reason() {
    let workspace = workspace_with_head(&[("NEGATIVE", -4.0), ("POSITIVE", 4.0)]);
    let log = train(&workspace, &["ham", "spam"]);
    let reason = "its 2 labels are `NEGATIVE`, `POSITIVE`, and the 2 classes are `ham`, `spam`";
    assert!(log.contains("warning: the base's trained head is dropped") && log.contains(reason), "{log}");
    let dropped = log_odds(&workspace, "run", "spam", "ham");

    workspace.copy_fixture("families/bert", "base");
    assert!(!train(&workspace, &["ham", "spam"]).contains("trained head"));
    assert_close(dropped, log_odds(&workspace, "run", "spam", "ham"), 1e-6);
}
