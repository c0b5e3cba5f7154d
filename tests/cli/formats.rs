//! Runs that earlier and later releases wrote.

use std::fs;

use crate::workspace::{Workspace, assert_close, fixture};

/// Of the stored checkpoints. One matrix has 8-bit state, and the other 32-bit.
const SETTINGS: &str = "lora.r=48 lora.target_modules=[\"model.layers.0.mlp.up_proj\"] lora.lora_dropout=0.1 \
                        model.quant=nf4 model.compute_dtype=f32 train.max_steps=6 train.save_steps=3 train.logging_steps=2";

/// Edits a checkpoint's file as though it had been written so.
pub fn rewrite(workspace: &Workspace, checkpoint: &str, name: &str, edit: impl Fn(&str) -> String) {
    let path = format!("{checkpoint}/{name}");
    let text = edit(&String::from_utf8(workspace.read(&path)).unwrap());
    let checksum = format!("{:016x}", xxhash_rust::xxh3::xxh3_64(text.as_bytes()));
    workspace.write(&path, text);
    workspace.edit_json(&format!("{checkpoint}/checksums.json"), name, checksum.into());
}

fn current_format(workspace: &Workspace, run: &str) -> u64 {
    workspace.json(&format!("{run}/checkpoint-3/state.json"))["format_version"].as_u64().unwrap()
}

#[test]
fn a_stored_checkpoint_of_every_format_resumes() {
    let workspace = Workspace::new();
    workspace.train(&format!("{SETTINGS} train.output_dir=unbroken"));
    let unbroken = workspace.metrics("unbroken");
    for run in (1..=current_format(&workspace, "unbroken")).map(|version| format!("format-{version}")) {
        workspace.copy_fixture(&format!("checkpoints/{run}"), &format!("{run}/checkpoint-3"));
        workspace.train(&format!("{SETTINGS} train.output_dir={run} --resume"));
        let resumed = workspace.metrics(&run);
        assert_eq!(resumed.len(), 2);
        // The fixture may come from another kind of processor, which rounds differently.
        for (resumed, unbroken) in resumed.iter().zip(&unbroken[1..]) {
            assert_close(resumed["loss"].as_f64().unwrap(), unbroken["loss"].as_f64().unwrap(), 1e-4);
            assert_eq!(resumed["tokens"], unbroken["tokens"]);
        }
    }
}

#[test]
#[ignore = "writes tests/fixtures/checkpoints; run it once for a new format"]
fn store_a_checkpoint_of_the_current_format() {
    let (workspace, checkpoint) = (Workspace::new(), "run/checkpoint-3");
    workspace.train(SETTINGS);
    let folder = format!("{}/", workspace.path("").canonicalize().unwrap().display());
    rewrite(&workspace, checkpoint, "recipe.toml", |text| text.replace(&folder, ""));
    let stored = fixture(&format!("checkpoints/format-{}", current_format(&workspace, "run")));
    fs::create_dir_all(&stored).unwrap();
    let checksums = workspace.json(&format!("{checkpoint}/checksums.json"));
    for name in checksums.as_object().unwrap().keys().map(String::as_str).chain(["checksums.json"]) {
        fs::write(stored.join(name), workspace.read(&format!("{checkpoint}/{name}"))).unwrap();
    }
}

#[test]
fn a_recipe_from_before_some_keys_were_added_is_recognised_and_resumed() {
    let workspace = Workspace::new();
    let older = |text: &str| {
        let is_older = |line: &&str| !["use_dora", "l1_coef"].iter().any(|key| line.starts_with(key));
        assert_eq!(text.lines().filter(|line| !is_older(line)).count(), 2);
        text.lines().filter(is_older).collect::<Vec<_>>().join("\n")
    };
    workspace.train("");
    rewrite(&workspace, "run/checkpoint-4", "recipe.toml", older);
    assert!(
        workspace.refuses("train --adapter lora.toml --resume train.l1_coef=0.1").contains("from 0.0 to 0.1")
    );
    workspace.train("--resume train.max_steps=5");
    assert_eq!(workspace.checkpoints("run"), [4, 5]);

    // As a run leaves its folder when it is killed before any checkpoint.
    workspace
        .write("early/recipe.toml", older(&String::from_utf8(workspace.read("run/recipe.toml")).unwrap()));
    workspace.write("early/metrics.jsonl", workspace.read("run/metrics.jsonl"));
    workspace.train("--resume train.output_dir=early");
    assert_eq!(workspace.metrics("early").len(), 4);
}

#[test]
fn what_a_later_release_wrote_is_refused_and_not_taken_for_damage() {
    let workspace = Workspace::new();
    workspace.train("train.save_steps=2");
    for (name, from, to, words) in [
        ("recipe.toml", "[train]", "[train]\ninvented_later = 1", "unknown key `train.invented_later`"),
        ("state.json", "\"format_version\": ", "\"format_version\": 9", "has the format 9"),
    ] {
        rewrite(&workspace, "run/checkpoint-4", name, |text| text.replace(from, to));
        let message = workspace.refuses("train --adapter lora.toml --resume");
        assert!(message.contains(words) && message.contains("newer"), "{message}");
    }
}
