//! `train.report_to`, against imitations. `scripts/check_trackers.py` has the real programs.

mod mlflow;
mod tensorboard;
#[cfg(unix)]
mod wandb;

use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::workspace::{ADAPTER, Workspace, log_of};

const EVALUATED: &str = "data.eval=rows.jsonl train.eval_steps=2 train.save_steps=2";
const DIVERGING: &str = "train.learning_rate=1e30 train.max_grad_norm=0";

/// A step, a name and a value.
type Point = (i64, String, f64);

/// It sees none of the user's trackers, and no Python but the workspace's.
fn train(workspace: &Workspace, more: &str) -> Command {
    let mut command = workspace.command(&format!("train --adapter lora.toml {more}"));
    for name in std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
        if ["MLFLOW_", "WANDB_", "TENSORBOARD_"].iter().any(|prefix| name.starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command.env("PATH", workspace.path("bin"));
    command
}

/// What a tracker must show of the run, in order.
fn expected(workspace: &Workspace) -> Vec<Point> {
    let mut points = Vec::new();
    for line in String::from_utf8(workspace.read("run/metrics.jsonl")).unwrap().lines() {
        let line: Value = serde_json::from_str(line).unwrap();
        let of = |key: &str| line[key].as_f64().unwrap();
        let values = match line.get("eval_loss") {
            Some(_) => vec![("eval/loss", of("eval_loss")), ("eval/perplexity", of("eval_perplexity"))],
            None => vec![
                ("train/loss", of("loss")),
                ("train/grad_norm", of("grad_norm")),
                ("train/learning_rate", of("learning_rate")),
                ("train/epoch", of("epoch")),
                ("train/num_input_tokens_seen", of("tokens")),
                ("train/train_runtime", of("seconds")),
                ("train/train_tokens_per_second", of("tokens") / of("seconds")),
            ],
        };
        points.extend(values.into_iter().map(|(name, value)| (of("step") as i64, name.to_owned(), value)));
    }
    assert!(!points.is_empty());
    points
}

/// Leaves a finished run as if it had been killed before its last checkpoint.
fn lose_checkpoint(workspace: &Workspace, step: usize) {
    fs::remove_dir_all(workspace.path(&format!("run/checkpoint-{step}"))).unwrap();
}

fn warnings(log: &str) -> Vec<&str> {
    log.lines().filter_map(|line| line.strip_prefix("warning: ")).collect()
}

#[track_caller]
fn assert_warns_once(log: &str, about: &str) {
    assert!(matches!(warnings(log)[..], [only] if only.contains(about)), "{about}: {log}");
}

#[test]
fn missing_trackers_warn_once_each_unless_all_is_asked_for_and_change_no_weight() {
    let workspace = Workspace::new();
    log_of(&mut train(&workspace, "train.report_to=none"));
    assert!(!workspace.path("run/trackers.json").exists());
    let adapter = workspace.read(&format!("run/{ADAPTER}"));

    let log = log_of(&mut train(&workspace, "--overwrite train.report_to=wandb,mlflow"));
    let mut said = warnings(&log);
    said.sort_unstable();
    assert_eq!(said.len(), 2, "{log}");
    assert!(said[0].starts_with("mlflow: MLFLOW_TRACKING_URI is not set"), "{log}");
    assert!(said[1].starts_with("wandb: its client needs Python"), "{log}");

    let log = log_of(&mut train(&workspace, "--overwrite train.report_to=all"));
    assert!(warnings(&log).is_empty() && workspace.path("run/tensorboard").is_dir(), "{log}");
    assert!(adapter == workspace.read(&format!("run/{ADAPTER}")));
}

#[test]
fn settings_that_are_wrong_or_idle_are_named() {
    let workspace = Workspace::new();
    let refusal = |more| workspace.fails(2, &mut train(&workspace, more));
    assert_eq!(
        refusal("train.report_to=comet_ml"),
        "error: --set: `train.report_to` cannot be \"comet_ml\"\n\
         hint: give \"none\", \"all\", or any of \"tensorboard\", \"mlflow\" and \"wandb\"\n"
    );
    assert!(refusal("train.run_name=").contains("give a name"));
    assert!(refusal("train.logging_dir=").contains("give a folder"));
    for key in ["train.run_name", "train.logging_dir"] {
        let log = log_of(&mut train(&workspace, &format!("--overwrite {key}=x")));
        assert_warns_once(&log, &format!("`{key}` has no effect"));
    }
    let log = log_of(train(&workspace, "--overwrite train.report_to=all").env("PEFT_TRACKER_WAIT", "soon"));
    assert_warns_once(&log, "PEFT_TRACKER_WAIT is \"soon\"");
}

#[test]
fn an_overwritten_run_loses_its_id_but_a_foreign_file_stays() {
    let workspace = Workspace::new();
    log_of(&mut train(&workspace, "train.report_to=tensorboard"));
    assert_eq!(workspace.json("run/trackers.json")["format_version"], 1);
    log_of(&mut train(&workspace, "--overwrite"));
    assert!(!workspace.path("run/trackers.json").exists());

    workspace.write("run/trackers.json", "mine");
    let log = log_of(&mut train(&workspace, "--overwrite train.report_to=tensorboard"));
    assert_warns_once(&log, "trackers.json holds no run's id");
    assert_eq!(workspace.read("run/trackers.json"), b"mine");
}
