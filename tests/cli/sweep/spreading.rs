//! Trials over devices, over the tasks of a Slurm array, and over a launcher's ranks.

use super::*;
use crate::workspace::log_of;

const PRUNED: &str =
    "data.eval=rows.jsonl --ranks 2,4,8 --grid=train.learning_rate=1e-4,1e-3,5e-3 train.max_steps=9 --prune";

fn rank(workspace: &Workspace, line: &str, rank: &str) -> Command {
    let mut command = sweep(workspace, line);
    command.envs(["OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"].map(|name| (name, "2")));
    command.envs(["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"].map(|name| (name, rank)));
    command
}

fn task(workspace: &Workspace, line: &str, id: &str) -> Command {
    let mut command = sweep(workspace, line);
    command.env("SLURM_ARRAY_TASK_ID", id).env("SLURM_ARRAY_TASK_COUNT", "2");
    command
}

#[test]
fn each_device_loads_the_base_once_and_the_outcome_is_that_of_one() {
    let workspace = Workspace::new();
    log_of(&mut sweep(&workspace, &format!("{PRUNED} train.output_dir=reference")));
    let found = r#"model.device_map=auto model.max_memory={"cpu:0"="1GiB","cpu:1"="1GiB"}"#;
    for devices in ["--devices cpu:0,cpu:1", found] {
        let log = log_of(&mut sweep(&workspace, &format!("{PRUNED} {devices} --overwrite")));
        let mut loads: Vec<_> =
            log.lines().filter_map(|line| line.strip_prefix("loading ")?.rsplit(' ').next()).collect();
        loads.sort_unstable();
        assert_eq!(loads, ["cpu:0", "cpu:1"], "{log}");
        assert_no_step_is_repeated(&workspace, &[&log]);
        assert_same_sweep(&workspace, "reference");
    }
}

#[test]
fn a_trial_may_have_replicas_of_its_own() {
    let workspace = Workspace::new();
    let settings = format!("{EVAL} train.data_parallel=2");
    log_of(&mut sweep(&workspace, &format!("{settings} --grid=train.learning_rate=0,5e-3 --prune")));
    assert_equals_lone_run(&workspace, "run/best", &settings);
}

#[test]
fn an_arrays_tasks_come_at_any_time_and_the_last_prints_the_results() {
    let (workspace, line) = (Workspace::new(), format!("{EVAL} --ranks 2,4,8"));
    let held = hold(&workspace, BY_RANK[1]);
    let (printed, first) = Running::start(&mut task(&workspace, &line, "7")).ends_with(Some(0));
    assert!(printed.is_empty() && !workspace.path("run/results.csv").exists(), "{printed}");
    drop(held);
    let (printed, second) = Running::start(&mut task(&workspace, &line, "8")).ends_with(Some(0));
    assert!(printed.contains("The best is run/"), "{printed}");
    assert_eq!([&first, &second].map(|log| steps_in(log).len()), [8, 4]);
    assert_no_step_is_repeated(&workspace, &[&first, &second]);
    let message = workspace.fails(2, &mut task(&workspace, &format!("{line} --overwrite"), "9"));
    assert!(message.contains("cannot overwrite") && workspace.path("run/best").exists(), "{message}");
}

#[test]
fn ranks_train_trials_of_their_own_and_rank_0_waits_to_print() {
    let (workspace, line) = (Workspace::new(), format!("{EVAL} --ranks 2,4,8"));
    let held = BY_RANK.map(|trial| hold(&workspace, trial));
    let leader = Running::start(&mut rank(&workspace, &line, "0")).until("waiting");
    let [first, second, third] = held;
    // Rank 0 is free to take these, so only the sum of the two ranks' work is certain.
    drop((first, second));
    let (printed, other) = Running::start(&mut rank(&workspace, &line, "1")).ends_with(Some(0));
    assert!(printed.is_empty() && !other.contains("3 trials"), "{printed}{other}");
    drop(third);
    let (printed, log) = leader.ends_with(Some(0));
    assert!(printed.contains("The best is run/"), "{printed}");
    assert_no_step_is_repeated(&workspace, &[&log, &other]);

    fs::remove_dir_all(workspace.path("run/2-r_4")).unwrap();
    assert_eq!(steps_in(&log_of(&mut rank(&workspace, &line, "1"))).len(), 4);
    assert_equals_lone_run(&workspace, "run/2-r_4", EVAL);
}

#[test]
fn processes_that_start_together_prune_as_one_does() {
    let workspace = Workspace::new();
    log_of(&mut sweep(&workspace, &format!("{PRUNED} train.output_dir=reference")));
    for process in [rank, task] {
        let both = ["0", "1"].map(|number| Running::start(&mut process(&workspace, PRUNED, number)));
        let [(printed, log), (other_printed, other)] = both.map(|running| running.ends_with(Some(0)));
        assert!((printed + &other_printed).contains("The best is run/"));
        assert_no_step_is_repeated(&workspace, &[&log, &other]);
        assert_same_sweep(&workspace, "reference");
        fs::remove_dir_all(workspace.path("run")).unwrap();
    }
}
