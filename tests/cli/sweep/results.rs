//! What a sweep prints and leaves.

use serde_json::{Value, json};

use super::*;
use crate::workspace::{fixture, log_of, succeeds};

const DIVERGING: &str = "--grid=train.learning_rate=1e30";

#[test]
fn trials_are_ranked_in_the_table_the_files_and_the_json() {
    let workspace = Workspace::new();
    let line = format!("{EVAL} --ranks 1,16,4");
    let printed = succeeds(&mut sweep(&workspace, &line));
    let rows = rows(&workspace);
    let losses: Vec<f64> = column(&rows, "eval_loss").iter().map(|loss| loss.parse().unwrap()).collect();
    assert!(losses[0] < losses[1] && losses[1] < losses[2], "{losses:?}");
    for ((row, loss), line) in rows.iter().zip(&losses).zip(printed.lines().skip(1)) {
        let (run, rank) = (&row["run_dir"], &row["lora.r"]);
        assert_eq!(workspace.json(&format!("{run}/summary.json"))["eval_loss"], *loss);
        let adapter = workspace.read(&format!("{run}/{ADAPTER}"));
        let tensors = safetensors::SafeTensors::deserialize(&adapter).unwrap().tensors();
        let weights: usize = tensors.iter().map(|(_, tensor)| tensor.shape().iter().product::<usize>()).sum();
        assert_eq!(
            [&row["trained_parameters"], &row["adapter_bytes"]],
            [&weights.to_string(), &adapter.len().to_string()]
        );
        let cells: Vec<_> = line.split_whitespace().collect();
        assert_eq!(cells[1..5], [rank, "done", "4", &format!("{loss:.4}")]);
    }
    assert_eq!(
        workspace.path("run/best").canonicalize().unwrap(),
        workspace.path(&rows[0]["run_dir"]).canonicalize().unwrap()
    );
    workspace.run("merge --from run/best --output merged");

    let winner: Value =
        serde_json::from_str(&succeeds(&mut sweep(&workspace, &format!("{line} --resume --json")))).unwrap();
    assert_eq!(
        (&winner["run_dir"], &winner["metrics"]["eval_loss"]),
        (&json!(rows[0]["run_dir"]), &json!(losses[0]))
    );
    assert_eq!(winner["values"]["lora.r"].to_string(), rows[0]["lora.r"]);

    // With the losses put in by hand, on either side of 1%.
    for (loss, smallest) in [(2.019, 1), (2.021, 4)] {
        for (trial, loss) in [("1-r_1", loss), ("2-r_16", 2.0), ("3-r_4", 2.01)] {
            workspace.edit_json(&format!("run/{trial}/summary.json"), "eval_loss", json!(loss));
        }
        let printed = succeeds(&mut sweep(&workspace, &format!("{line} --resume")));
        assert!(printed.contains("The best is run/2-r_16, with eval_loss 2.0000"), "{printed}");
        assert!(printed.contains(&format!("The smallest rank within 1% of it is {smallest}\n")), "{printed}");
        assert_eq!(workspace.json("run/results.json")["smallest_good_rank"], smallest);
    }
}

#[test]
fn the_recipes_metric_ranks_and_a_key_that_changes_its_meaning_is_named_once() {
    let workspace = Workspace::new();
    fs::copy(fixture("pairs.jsonl"), workspace.path("pairs.jsonl")).unwrap();
    let pairs = "train.task=dpo data.train=pairs.jsonl data.eval=pairs.jsonl";
    let grid = "train.metric_for_best_model=rewards/margins --grid=train.beta=0.01,0.5 --ranks 2,4";
    let log = log_of(&mut sweep(&workspace, &format!("{pairs} {grid}")));
    assert!(log.contains("varying `train.beta` changes what eval_rewards/margins means"), "{log}");
    assert_eq!(log.matches("may mislead").count(), 1, "{log}");
    let margins =
        rows(&workspace).iter().map(|row| row["eval_rewards/margins"].parse().unwrap()).collect::<Vec<f64>>();
    assert!(margins.is_sorted_by(|a, b| a > b), "{margins:?}");

    let grid = "--grid=train.seed=1,2 --grid=train.weight_decay=0,0.1 train.warmup_steps=9 --overwrite";
    let log = log_of(&mut sweep(&workspace, grid));
    assert!(log.contains("varying `train.seed` changes what eval_loss means"), "{log}");
    assert_eq!([log.matches("may mislead").count(), log.matches("never reached").count()], [1, 1], "{log}");
}

#[test]
fn a_diverging_trial_is_recorded_and_the_rest_go_on() {
    let workspace = Workspace::new();
    for prune in ["", "--prune"] {
        let line = format!("{EVAL} {DIVERGING},5e-3 {prune}");
        let log = log_of(&mut sweep(&workspace, &format!("{line} --overwrite")));
        let rows = rows(&workspace);
        assert_eq!(column(&rows, "status"), ["done", "failed"]);
        assert!(
            rows[0]["error"].is_empty() && log.contains(&format!("has failed: {}", rows[1]["error"])),
            "{log}"
        );
        assert!(rows[1]["error"].contains("NaN") || rows[1]["error"].contains("not finite"), "{rows:?}");
        assert_equals_lone_run(&workspace, "run/best", EVAL);

        let resume = || log_of(&mut sweep(&workspace, &format!("{line} --resume")));
        assert!(!resume().contains("training to"));
        fs::remove_file(workspace.path(&rows[1]["run_dir"]).join("error.txt")).unwrap();
        assert_eq!(resume().matches("has failed").count(), 1);
    }
}

#[test]
fn the_status_is_1_if_no_trial_finishes() {
    let workspace = Workspace::new();
    let message = workspace.fails(1, &mut sweep(&workspace, &format!("{EVAL} {DIVERGING},1e31 --json")));
    assert_eq!(message, "error: no trial has finished\nhint: run/results.csv has each one's error\n");
    assert_eq!(column(&rows(&workspace), "status"), ["failed", "failed"]);
    assert!(workspace.path("run/best").symlink_metadata().is_err());
}

#[test]
fn text_stays_text_in_the_csv_and_out_of_folder_names() {
    let workspace = Workspace::new();
    workspace.write("qa.jsonl", "{\"q\": \"a\", \"a\": \"b\"}\n".repeat(4));
    workspace.write(
        "configs/prompts.toml",
        r#"[data]
train = "qa.jsonl"
hold_out_by = "row"
completion = "{{ a }}"

[sweep.grid]
data.prompt = ['=1+1 {{ q }}', '@A1 {{ q }}/../..', "a, \"b\"\n{{ q }}"]
"train.max_steps" = [1]
"#,
    );
    let printed = succeeds(&mut sweep(&workspace, "--config prompts.toml"));
    assert_eq!(printed.lines().take_while(|line| !line.is_empty()).count(), 4, "{printed}");
    let mut rows = rows(&workspace);
    rows.sort_by_key(|row| row["run_dir"].clone());
    assert_eq!(column(&rows, "data.prompt"), ["'=1+1 {{ q }}", "'@A1 {{ q }}/../..", "a, \"b\"\n{{ q }}"]);
    assert_eq!(
        column(&rows, "run_dir"),
        ["run/1-prompt_1_1_q-max_steps_1", "run/2-prompt_..-max_steps_1", "run/3-prompt_a_b_q-max_steps_1"]
    );
}

#[test]
fn flags_replace_the_lists_of_the_shipped_file_which_other_commands_pass_over() {
    let workspace = Workspace::new();
    workspace.write("sweep.toml", include_str!("../../../configs/sweep.toml"));
    let settings = "--config sweep.toml train.output_dir=run train.max_steps=3";
    log_of(&mut sweep(&workspace, &format!("{settings} --ranks 2")));
    let rows = rows(&workspace);
    assert_eq!(
        (column(&rows, "lora.r"), column(&rows, "status")),
        (vec!["2"; 3], vec!["done", "pruned", "pruned"])
    );
    let log = log_of(&mut workspace.command(&format!("preview --adapter lora.toml {settings}")));
    assert!(log.contains("[sweep] has no effect here"), "{log}");
}

#[test]
fn each_trial_has_a_name_of_its_own_in_the_trackers() {
    let workspace = Workspace::new();
    log_of(&mut sweep(&workspace, "--ranks 2,4 train.report_to=tensorboard train.run_name=cafe"));
    for trial in &BY_RANK[..2] {
        let recipe = String::from_utf8(workspace.read(&format!("run/{trial}/recipe.toml"))).unwrap();
        assert!(recipe.contains(&format!("run_name = \"cafe-{trial}\"")), "{recipe}");
    }
}
