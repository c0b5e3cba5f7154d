//! A trial is the run that its recipe gives alone, though it shares the base and the data.

use std::fs;

use super::*;
use crate::workspace::log_of;

#[test]
fn each_trial_is_its_lone_run_and_alpha_follows_the_rank_only_on_request() {
    let workspace = Workspace::new();
    let settings = format!("{EVAL} lora.lora_dropout=0.1");
    let log = log_of(&mut sweep(
        &workspace,
        &format!("{settings} --ranks 2,8 --alpha ratio --grid=train.seed=1,2"),
    ));
    assert!(log.contains("alpha is 8 times the rank") && !log.contains("may mislead"), "{log}");
    for (name, own) in [
        ("1-r_2-seed_1", "lora.r=2 lora.lora_alpha=16 train.seed=1"),
        ("2-r_2-seed_2", "lora.r=2 lora.lora_alpha=16 train.seed=2"),
        ("3-r_8-seed_1", "lora.r=8 lora.lora_alpha=64 train.seed=1"),
        ("4-r_8-seed_2", "lora.r=8 lora.lora_alpha=64 train.seed=2"),
    ] {
        assert_equals_lone_run(&workspace, &format!("run/{name}"), &format!("{settings} {own}"));
        assert_eq!(workspace.metrics(&format!("run/{name}")), workspace.metrics("alone"));
    }

    let log = log_of(&mut sweep(&workspace, &format!("{EVAL} --ranks 2,8 --overwrite")));
    assert!(log.contains("alpha stays 32") && !workspace.path("run/1-r_2-seed_1").exists(), "{log}");
    assert_equals_lone_run(&workspace, "run/2-r_8", &format!("{EVAL} lora.r=8"));
}

#[test]
fn survivors_of_pruning_go_on_from_where_they_were_and_are_their_lone_runs() {
    let workspace = Workspace::new();
    let settings = "train.max_steps=9 lora.lora_dropout=0.1 train.save_total_limit=1";
    let grid = "--ranks 2,4,64 --alpha ratio --grid=train.learning_rate=1e-4,1e-3,5e-3 --prune";
    let log = log_of(&mut sweep(&workspace, &format!("{settings} {grid}")));
    assert!(log.contains("10% of the rows are held out"), "{log}");
    assert_no_step_is_repeated(&workspace, &[&log]);
    let rows = rows(&workspace);
    assert_eq!(column(&rows, "steps"), ["9", "3", "3", "1", "1", "1", "1", "1", "1"]);
    assert_eq!(column(&rows, "status")[..2], ["done", "pruned"]);
    let mut rates = column(&rows[..3], "train.learning_rate");
    rates.sort_unstable();
    assert_eq!(rates, ["0.0001", "0.001", "0.005"]);

    let lone = |row: &Row| {
        let (rank, rate) = (row["lora.r"].parse::<usize>().unwrap(), &row["train.learning_rate"]);
        let own = format!("lora.r={rank} lora.lora_alpha={} train.learning_rate={rate}", 8 * rank);
        format!("{settings} data.eval_fraction=0.1 {own}")
    };
    assert_equals_lone_run(&workspace, "run/best", &lone(&rows[0]));
    // A pruned trial is an ordinary run that was stopped.
    workspace.run(&format!("train --adapter {}/recipe.toml --resume", rows[1]["run_dir"]));
    assert_equals_lone_run(&workspace, &rows[1]["run_dir"], &lone(&rows[1]));
}

#[test]
fn a_rungs_evaluation_counts_for_neither_the_patience_nor_the_best_adapter() {
    let workspace = Workspace::new();
    // No gain reaches the threshold, so the second evaluation that counts ends the run.
    let settings = format!(
        "{EVAL} train.max_steps=9 train.eval_steps=4 train.load_best_model_at_end=true \
         train.early_stopping_patience=1 train.early_stopping_threshold=100"
    );
    log_of(&mut sweep(&workspace, &format!("{settings} --grid=train.learning_rate=0,5e-3 --prune")));
    assert_eq!(column(&rows(&workspace), "steps"), ["8", "3"]);
    assert_equals_lone_run(&workspace, "run/best", &settings);
}

#[test]
fn the_base_and_the_data_are_read_once() {
    let workspace = Workspace::new();
    let held = hold(&workspace, BY_RANK[1]);
    let running =
        Running::start(&mut sweep(&workspace, &format!("{EVAL} --ranks 2,4,8 --prune"))).until("waiting");
    // One trial has not begun, and none has finished.
    for file in ["rows.jsonl", "llama/model.safetensors"] {
        fs::remove_file(workspace.path(file)).unwrap();
    }
    drop(held);
    let (_, log) = running.ends_with(Some(0));
    assert_eq!(column(&rows(&workspace), "status"), ["done", "pruned", "pruned"], "{log}");
    assert_eq!(log.matches("loading ").count(), 1, "{log}");
}

#[test]
fn trials_share_only_a_base_and_data_that_they_agree_on() {
    let workspace = Workspace::new();
    let grid = "--grid=data.max_length=30,1024 --grid=model.quant=nf4,int8";
    let log = log_of(&mut sweep(&workspace, &format!("{EVAL} {grid}")));
    assert_eq!(log.matches("loading ").count(), 2, "{log}");
    for row in rows(&workspace) {
        let own = format!("data.max_length={} model.quant={}", row["data.max_length"], row["model.quant"]);
        assert_equals_lone_run(&workspace, &row["run_dir"], &format!("{EVAL} {own}"));
    }

    // PiSSA takes its start out of the base, and the seed chooses the rows that are held out.
    for (settings, key) in [("lora.init_lora_weights=pissa", "lora.r"), ("", "train.seed")] {
        log_of(&mut sweep(&workspace, &format!("{settings} --grid={key}=2,8 --overwrite")));
        for row in rows(&workspace) {
            let own = format!("{settings} {key}={} data.eval_fraction=0.1", row[key]);
            assert_equals_lone_run(&workspace, &row["run_dir"], &own);
        }
    }
}
