//! Device maps and replicas in one process.

use crate::workspace::{Workspace, assert_close};

/// Adam magnifies the rounding of a gradient that is near its epsilon by `learning_rate / epsilon`.
pub const EXACT: &str = "model.compute_dtype=f32 train.optim=adamw_torch train.adam_epsilon=1e-5 data.eval=rows.jsonl train.save_steps=2";
pub const MAP: &str = r#"model.device_map={embed="cpu:0",layers.0="cpu:0",layers.1="cpu:1",head="cpu:1"}"#;

#[test]
fn a_checkpoint_resumes_under_another_map_and_another_number_of_replicas() {
    let workspace = Workspace::new();
    workspace.train(&format!("{EXACT} train.output_dir=plain"));
    workspace.train(&format!("{EXACT} {MAP} train.data_parallel=2 train.per_device_train_batch_size=2"));
    workspace.assert_same_run("run", "plain");
    let summary = workspace.json("run/summary.json");
    let devices = summary["peak_bytes_by_device"].as_object().unwrap();
    assert_eq!(devices.keys().collect::<Vec<_>>(), ["cpu:0", "cpu:1", "cpu:2", "cpu:3"]);
    let [first, second] = [0, 1].map(|rank| summary["tokens_by_rank"][rank].as_f64().unwrap());
    assert_eq!(first + second, summary["tokens"].as_f64().unwrap());
    assert_close(first / second, 1.0, 0.15);
    assert_close(
        workspace.eval_loss(&format!("--from run {MAP}")),
        summary["eval_loss"].as_f64().unwrap(),
        1e-5,
    );

    std::fs::remove_dir_all(workspace.path("run/checkpoint-4")).unwrap();
    let refusal =
        workspace.refuses(&format!("train --adapter lora.toml --resume {EXACT} train.data_parallel=2"));
    assert!(refusal.contains("the rows a step, from 4 to 8"), "{refusal}");
    workspace.train(&format!("--resume {EXACT} train.data_parallel=4 train.per_device_train_batch_size=1"));
    workspace.assert_same_run("run", "plain");
}

#[test]
fn the_map_and_the_total_batch_are_printed() {
    let workspace = Workspace::new();
    let mut command = workspace
        .command(&format!("train --adapter lora.toml {MAP} train.data_parallel=2 model.kernels=portable"));
    let log = String::from_utf8(command.env("RAYON_NUM_THREADS", "8").output().unwrap().stderr).unwrap();
    let lines = log.lines().filter(|line| line.starts_with("  ") || line.starts_with("total batch"));
    insta::assert_snapshot!(lines.collect::<Vec<_>>().join("\n"));
}

#[test]
fn one_replicas_failure_ends_the_others() {
    let workspace = Workspace::new();
    let line = r#"train --adapter lora.toml train.data_parallel=2 model.max_memory={"cpu:1"="130KiB"}"#;
    let message = workspace.fails(1, &mut workspace.command(line));
    assert!(message.starts_with("error: cpu:1 has 130.00 KiB, and the row at"), "{message}");
}

#[test]
#[cfg(not(feature = "mpi"))]
fn a_build_without_mpi_refuses_a_launcher() {
    let workspace = Workspace::new();
    let message =
        workspace.fails(2, workspace.command("train --adapter lora.toml").env("OMPI_COMM_WORLD_SIZE", "4"));
    assert!(message.contains("mpirun started 4 processes") && !workspace.path("run").exists(), "{message}");
}
