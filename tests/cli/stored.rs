//! A run, a stopped run and a stopped sweep as release 8360634 wrote them, and where it took each of them.
//! `scripts/fixtures/make_release_fixtures.py` made them.

use std::collections::BTreeMap;
use std::fs;

use candle_core::Device;
use serde_json::Value;

use crate::workspace::{ADAPTER, Workspace, assert_close, fixture, log_of};

/// The commit at which the stored runs have their base, the Hub model `tiny/llama`.
const COMMIT: &str = "1111111111111111111111111111111111111111";
/// For metrics, relative. The runs are in f32, so another processor only adds in another order. The portable
/// back end does that too, and is off by under 1e-6 in both the metrics and the weights.
const METRIC_TOLERANCE: f64 = 1e-4;
/// For weights, as a share of how far the release moved them. Rounding can flip a few codes of the 8-bit
/// state, and each flip changes the updates of one weight in thousands by some percent.
const WEIGHT_TOLERANCE: f64 = 5e-3;

fn copy_tree(workspace: &Workspace, from: &str, to: &str) {
    for entry in fs::read_dir(fixture(from)).unwrap() {
        let entry = entry.unwrap();
        let name = entry.file_name().into_string().unwrap();
        if entry.path().is_dir() {
            copy_tree(workspace, &format!("{from}/{name}"), &format!("{to}/{name}"));
        } else {
            workspace.write(&format!("{to}/{name}"), fs::read(entry.path()).unwrap());
        }
    }
}

/// A copy of all that the release wrote, with the base in the Hub's cache.
pub fn stored() -> Workspace {
    let workspace = Workspace::new();
    copy_tree(&workspace, "release-8360634", ".");
    let cached = "hf/hub/models--tiny--llama";
    workspace.copy_fixture("llama", &format!("{cached}/snapshots/{COMMIT}"));
    workspace.write(&format!("{cached}/refs/main"), COMMIT);
    // A download leaves this mark, without which the file would have to be asked for.
    workspace.write(&format!("{cached}/.no_exist/{COMMIT}/special_tokens_map.json"), "");
    workspace
}

fn newest_checkpoint(workspace: &Workspace, run: &str) -> String {
    format!("{run}/checkpoint-{}", workspace.checkpoints(run).last().unwrap())
}

/// All weights of an adapter, in the order of their names.
fn weights(workspace: &Workspace, folder: &str) -> Vec<f32> {
    let path = workspace.path(&format!("{folder}/{ADAPTER}"));
    let tensors = BTreeMap::from_iter(candle_core::safetensors::load(path, &Device::Cpu).unwrap());
    tensors.values().flat_map(|tensor| tensor.flatten_all().unwrap().to_vec1::<f32>().unwrap()).collect()
}

fn distance(left: &[f32], right: &[f32]) -> f64 {
    assert_eq!(left.len(), right.len());
    left.iter().zip(right).map(|(left, right)| f64::from(left - right).powi(2)).sum::<f64>().sqrt()
}

/// How far `run` has ended from the release's, as a share of the release's way from the weights `before`.
fn weight_error(workspace: &Workspace, run: &str, before: &[f32]) -> f64 {
    let got = weights(workspace, run);
    let want = weights(workspace, &format!("expected/{run}"));
    distance(&got, &want) / distance(before, &want)
}

#[track_caller]
fn assert_same_numbers(got: &Value, want: &Value) {
    for (key, want) in want.as_object().unwrap() {
        let want = want.as_f64().unwrap();
        assert_close(got[key].as_f64().unwrap(), want, METRIC_TOLERANCE * want.abs());
    }
}

/// `run` has the weights and the steps of the release's unbroken run. `before` is what it was resumed from.
#[track_caller]
fn assert_ends_as_the_release(workspace: &Workspace, run: &str, before: &[f32]) {
    let error = weight_error(workspace, run, before);
    assert!(error <= WEIGHT_TOLERANCE, "{run}: {error}");
    let got = workspace.metrics(run);
    let want = workspace.metrics(&format!("expected/{run}"));
    assert_eq!(got.len(), want.len());
    for (got, want) in got.iter().zip(&want) {
        assert_same_numbers(got, want);
    }
}

/// The page that `peft report` writes. It must read every file, and warns of one that it cannot.
fn report(workspace: &Workspace, folder: &str) -> String {
    let log = log_of(&mut workspace.command(&format!("report {folder}")));
    assert!(!log.contains("warning"), "{log}");
    String::from_utf8(workspace.read(&format!("{folder}/report.html"))).unwrap()
}

#[test]
fn a_finished_pissa_run_goes_on_with_more_steps() {
    let workspace = stored();
    let before = weights(&workspace, "run");
    let log = log_of(&mut workspace.command("train --adapter run.toml --resume train.max_steps=8"));
    assert!(log.contains("resuming run/checkpoint-4"), "{log}");
    assert_ends_as_the_release(&workspace, "run", &before);
}

#[test]
fn a_stopped_run_ends_where_the_unbroken_one_did() {
    let workspace = stored();
    let checkpoint = newest_checkpoint(&workspace, "stopped");
    let before = weights(&workspace, &checkpoint);
    // The recipe is the one that the release saved, with every key spelt out.
    let log = log_of(&mut workspace.command("train --adapter stopped/recipe.toml --resume"));
    assert!(log.contains(&format!("resuming {checkpoint}")), "{log}");
    assert_ends_as_the_release(&workspace, "stopped", &before);
}

/// This shows that the test above depends on the stored optimizer state.
#[test]
fn a_stopped_run_ends_elsewhere_without_its_optimizer_state() {
    let workspace = stored();
    let checkpoint = newest_checkpoint(&workspace, "stopped");
    let before = weights(&workspace, &checkpoint);

    let state = format!("{checkpoint}/optimizer.safetensors");
    let mut bytes = workspace.read(&state);
    let header_len = 8 + usize::from_le_bytes(bytes[..8].try_into().unwrap());
    bytes[header_len..].fill(0);
    let checksum = format!("{:016x}", xxhash_rust::xxh3::xxh3_64(&bytes));
    workspace.write(&state, bytes);
    workspace.edit_json(&format!("{checkpoint}/checksums.json"), "optimizer.safetensors", checksum.into());

    workspace.run("train --adapter stopped/recipe.toml --resume");
    let error = weight_error(&workspace, "stopped", &before);
    assert!(error > 20.0 * WEIGHT_TOLERANCE, "{error}");
}

#[test]
fn a_stopped_sweep_ends_with_the_same_ranking_and_repeats_no_trial() {
    let workspace = stored();
    let want = workspace.json("expected/sweep/results.json");
    let want = want["trials"].as_array().unwrap();
    let folder_of = |trial: &Value| format!("sweep/{}", trial["name"].as_str().unwrap());
    let is_finished = |run: &str| workspace.path(&format!("{run}/summary.json")).exists();
    let finalist = want.iter().find(|trial| trial["status"] == "done" && !is_finished(&folder_of(trial)));
    let unfinished = folder_of(finalist.unwrap());
    let before = weights(&workspace, &newest_checkpoint(&workspace, &unfinished));
    // These files hold times, so they would differ for any step that was made again.
    let metrics = |run: &str| workspace.read(&format!("{run}/metrics.jsonl"));
    let logged: BTreeMap<_, _> = want.iter().map(folder_of).map(|run| (run.clone(), metrics(&run))).collect();

    workspace.run("sweep --adapter sweep.toml --resume");

    assert_ends_as_the_release(&workspace, &unfinished, &before);
    for (run, lines) in &logged {
        assert!(metrics(run).starts_with(lines), "{run}");
        assert_eq!(metrics(run).len() > lines.len(), *run == unfinished, "{run}");
    }
    let got = workspace.json("sweep/results.json");
    let got = got["trials"].as_array().unwrap();
    assert_eq!(got.len(), want.len());
    for (got, want) in got.iter().zip(want) {
        for key in ["name", "status", "steps", "values"] {
            assert_eq!(got[key], want[key], "{key}");
        }
        assert_same_numbers(&got["metrics"], &want["metrics"]);
    }

    let page = report(&workspace, "sweep");
    for trial in want {
        assert!(page.contains(trial["name"].as_str().unwrap()), "{trial}");
    }
    workspace.run("merge --from sweep/best --output merged --dtype f32");
    assert_merged_loss(&workspace, &want[0]["metrics"]["eval_loss"]);
}

#[track_caller]
fn assert_merged_loss(workspace: &Workspace, want: &Value) {
    let printed = workspace.run("eval --adapter run.toml --from merged --json");
    let got = serde_json::from_str::<Value>(&printed).unwrap()["eval_loss"].as_f64().unwrap();
    let want = want.as_f64().unwrap();
    assert_close(got, want, METRIC_TOLERANCE * want);
}

#[test]
fn a_run_and_a_checkpoint_merge_into_models_with_the_loss_of_the_releases_merges() {
    let workspace = stored();
    let losses = workspace.json("expected/merged-losses.json");
    for adapter in ["run".to_owned(), newest_checkpoint(&workspace, "stopped")] {
        workspace.run(&format!("merge --from {adapter} --output merged --dtype f32"));
        assert_merged_loss(&workspace, &losses[&adapter]);
        fs::remove_dir_all(workspace.path("merged")).unwrap();
    }
}

/// The points of each line in a page's charts.
fn curves(page: &str) -> Vec<&str> {
    page.split("points=\"").skip(1).map(|rest| rest.split_once('"').unwrap().0).collect()
}

#[test]
fn reports_have_the_stored_curves_and_figures() {
    let workspace = stored();
    let of_release = String::from_utf8(workspace.read("run/report.html")).unwrap();
    // A comment shows whether the release's page is recognized as a report, and replaced.
    workspace.write("run/report.html", format!("{of_release}<!-- old -->"));
    let page = report(&workspace, "run");
    assert!(!page.contains("<!-- old -->"));
    assert!(!curves(&page).is_empty());
    assert_eq!(curves(&page), curves(&of_release));
    let loss = workspace.json("run/summary.json")["eval_loss"].as_f64().unwrap();
    assert!(page.contains(&format!(">{loss:.3}<")), "{loss}");

    let steps = workspace.metrics("stopped").len();
    for folder in ["stopped".to_owned(), newest_checkpoint(&workspace, "stopped")] {
        let page = report(&workspace, &folder);
        assert_eq!(curves(&page)[0].split_whitespace().count(), steps, "{folder}");
    }
}

/// A checkpoint resumes only where these match, and they depend on the order in which weights are read.
#[test]
fn every_family_has_the_fingerprints_that_the_release_gave_it() {
    let workspace = stored();
    workspace.write("empty.toml", "");
    workspace.write("classes.jsonl", fs::read(fixture("classes.jsonl")).unwrap());
    workspace.copy_fixture("pages", "pages");
    for (model, fingerprints) in workspace.json("expected/fingerprints.json").as_object().unwrap() {
        let data = if model.starts_with("layoutlmv2") {
            "train.task=classify data.train=pages/rows.jsonl data.box_units=normalized"
        } else if model.contains("bert") {
            "train.task=classify data.train=classes.jsonl"
        } else {
            "data.train=rows.jsonl"
        };
        workspace.copy_fixture(model, model);
        let settings = format!("model.name_or_path={model} {data} train.max_steps=1 train.output_dir=family");
        workspace.run(&format!("train --adapter empty.toml --overwrite {settings}"));
        let state = workspace.json("family/checkpoint-1/state.json");
        for (key, want) in fingerprints.as_object().unwrap() {
            assert_eq!(&state[key], want, "{model}: {key}");
        }
    }
}
