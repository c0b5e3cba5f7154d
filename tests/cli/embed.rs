//! Sentence embeddings, and the files by which sentence-transformers knows their pooling.

use serde_json::{Value, json};

use crate::outputs::{
    UNROUNDED, assert_all_close, assert_contains, copy_rows, list, number, predict, workspace_with_bert,
    write_rows,
};
use crate::workspace::{Workspace, assert_close};

const EMBED: &str = "model.name_or_path=base train.task=embed";
const POOLING: &str = "1_Pooling/config.json";

fn workspace() -> Workspace {
    let workspace = workspace_with_bert();
    copy_rows(&workspace, "matches.jsonl", "rows.jsonl");
    write_rows(&workspace, "new.jsonl", ["hot tea", "a large mocha"].map(|text| json!({ "text": text })));
    workspace
}

/// The contents of `modules.json`, for these kinds of modules after the transformer.
fn modules(kinds: &[&str]) -> Value {
    let mut modules = vec![
        json!({ "idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer" }),
    ];
    for kind in kinds {
        let index = modules.len();
        let class = format!("sentence_transformers.models.{kind}");
        let path = format!("{index}_{kind}");
        modules.push(json!({ "idx": index, "name": index.to_string(), "path": path, "type": class }));
    }
    Value::Array(modules)
}

/// Gives the base these kinds of modules, and the pooling that this `flag` turns on.
fn describe_base(workspace: &Workspace, kinds: &[&str], flag: &str) {
    workspace.write("base/modules.json", modules(kinds).to_string());
    let mut pooling = json!({ "word_embedding_dimension": 32, "pooling_mode_mean_tokens": false });
    pooling[flag] = json!(true);
    workspace.write(&format!("base/{POOLING}"), pooling.to_string());
}

fn embeddings(workspace: &Workspace, folder: &str) -> Vec<Vec<f64>> {
    let predicted = predict(workspace, folder, "new.jsonl");
    assert_eq!(predicted.len(), 2);
    predicted.iter().map(|row| list(&row["embedding"]).iter().map(number).collect()).collect()
}

fn dot(first: &[f64], second: &[f64]) -> f64 {
    first.iter().zip(second).map(|(a, b)| a * b).sum()
}

#[test]
fn the_pooling_and_the_normalization_of_the_base_are_followed() {
    // The adapter does not change, so that the embeddings differ only by their pooling.
    let gently = format!("{EMBED} {UNROUNDED} train.max_steps=1 train.learning_rate=1e-12");
    let plain = workspace();
    plain.train(&gently);
    assert_eq!(plain.json(&format!("run/{POOLING}"))["pooling_mode_mean_tokens"], true);
    let described = workspace();
    describe_base(&described, &["Pooling", "Normalize"], "pooling_mode_cls_token");
    described.train(&gently);

    for (first, mean) in embeddings(&described, "run").iter().zip(embeddings(&plain, "run")) {
        assert_eq!(first.len(), 32);
        assert_close(dot(first, first), 1.0, 1e-6);
        let mean_length = dot(&mean, &mean).sqrt();
        assert!((mean_length - 1.0).abs() > 0.01, "{mean_length}");
        let cosine = dot(first, &mean) / mean_length;
        assert!(cosine < 0.999, "{cosine}");
    }
}

#[test]
fn the_adapter_and_its_merge_have_the_pooling_of_the_base_and_embed_alike() {
    let workspace = workspace();
    describe_base(&workspace, &["Pooling", "Normalize"], "pooling_mode_cls_token");
    workspace.train(&format!("{EMBED} {UNROUNDED}"));
    workspace.run("merge --from run --output merged --dtype f32");
    for folder in ["run", "merged"] {
        assert_eq!(workspace.json(&format!("{folder}/modules.json")), modules(&["Pooling", "Normalize"]));
        let pooling = workspace.json(&format!("{folder}/{POOLING}"));
        assert_eq!(pooling["pooling_mode_cls_token"], true);
        assert_eq!(pooling["pooling_mode_mean_tokens"], false);
        assert_eq!(pooling["word_embedding_dimension"], 32);
    }
    assert_all_close(&embeddings(&workspace, "merged").concat(), &embeddings(&workspace, "run").concat());
}

#[test]
fn an_unsupported_module_or_pooling_is_refused() {
    let workspace = workspace();
    for (kinds, flag, named) in [
        (["Pooling", "Dense"], "pooling_mode_cls_token", "Dense"),
        (["Pooling", "Normalize"], "pooling_mode_max_tokens", "pooling_mode_max_tokens"),
    ] {
        describe_base(&workspace, &kinds, flag);
        let message = workspace.refuses(&format!("train --adapter lora.toml {EMBED}"));
        assert_contains(&message, named);
        assert_contains(&message, "is not supported");
    }
}

#[test]
fn overwriting_removes_the_folder_of_the_pooling_unless_it_holds_a_file_of_the_user() {
    for has_notes in [false, true] {
        let workspace = workspace();
        workspace.train(&format!("{EMBED} train.max_steps=2"));
        assert!(workspace.path(&format!("run/{POOLING}")).is_file());
        if has_notes {
            workspace.write("run/1_Pooling/notes.txt", "mine");
        }

        copy_rows(&workspace, "regress.jsonl", "rows.jsonl");
        workspace.train("--overwrite model.name_or_path=base train.task=regress train.max_steps=1");
        assert_eq!(workspace.checkpoints("run"), [1]);
        assert!(!workspace.path("run/modules.json").exists());
        if has_notes {
            assert_eq!(Vec::from_iter(workspace.tree("run/1_Pooling").into_keys()), ["notes.txt"]);
            assert_eq!(workspace.text("run/1_Pooling/notes.txt"), "mine");
        } else {
            assert!(!workspace.path("run/1_Pooling").exists());
        }
    }
}

#[test]
fn a_pruned_checkpoint_vanishes_unless_the_folder_of_its_pooling_holds_a_file_of_the_user() {
    let workspace = workspace();
    let settings = format!("{EMBED} train.save_steps=1 train.save_total_limit=1");
    workspace.train(&format!("{settings} train.max_steps=2"));
    assert_eq!(workspace.checkpoints("run"), [2]);
    assert!(workspace.path(&format!("run/checkpoint-2/{POOLING}")).is_file());

    workspace.write("run/checkpoint-2/1_Pooling/notes.txt", "mine");
    workspace.train(&format!("{settings} train.max_steps=4 --resume"));
    assert_eq!(workspace.checkpoints("run"), [2, 4]);
    let mut left = workspace.tree("run/checkpoint-2");
    left.remove("peft-files.json");
    assert_eq!(Vec::from_iter(left.into_keys()), ["1_Pooling/notes.txt"]);
    assert_eq!(workspace.text("run/checkpoint-2/1_Pooling/notes.txt"), "mine");
}
