//! GRPO: its rewards, its warning, its report, and what stops it.

use serde_json::{Value, json};

use crate::outputs::{assert_contains, number, write_rows};
use crate::resume::assert_same_bytes;
use crate::workspace::{Workspace, assert_close, log_of};

/// Its score is the length of the line that it reads, which differs between the answers to one prompt.
pub const LENGTH_GRADER: &str = r#"while read -r line; do echo "{\"length\": ${#line}}"; done"#;

const PROMPTS: usize = 4;
const ANSWERS_A_STEP: usize = 8;

fn workspace(grader: &str) -> Workspace {
    let workspace = Workspace::new();
    let rows = (0..PROMPTS).map(|index| json!({ "prompt": format!("<b>tea {index}") }));
    write_rows(&workspace, "train.jsonl", rows);
    workspace.write("grade.sh", grader);
    let recipe = format!(
        "[model]\nname_or_path = 'llama'\n[lora]\nr = 4\n\
         [data]\ntrain = 'train.jsonl'\nmax_completion_length = 6\n\
         [train]\ntask = 'grpo'\noutput_dir = 'run'\nmax_steps = 4\nlearning_rate = 5e-3\n\
         num_generations = 4\nper_device_train_batch_size = {ANSWERS_A_STEP}\n\
         [score]\ncommand = ['sh', 'grade.sh']\n"
    );
    workspace.write("lora.toml", recipe);
    workspace
}

#[test]
fn a_grader_that_fails_leaves_a_checkpoint_that_resumes_to_the_same_bytes() {
    let workspace = workspace(LENGTH_GRADER);
    workspace.train("train.save_strategy=no train.output_dir=unbroken");

    // It grades an answer to each prompt at the start, then two steps, and dies within the third.
    let graded = PROMPTS + 2 * ANSWERS_A_STEP + 3;
    let failing = format!("left={graded}\n")
        + r#"while read -r line; do
  if [ "$left" -eq 0 ]; then echo 'out of credit' >&2; exit 3; fi
  left=$((left - 1))
  echo "{\"length\": ${#line}}"
done"#;
    workspace.write("grade.sh", failing);
    let train = "train --adapter lora.toml train.save_strategy=no";
    let message = workspace.fails(1, &mut workspace.command(train));
    assert_contains(&message, "out of credit");
    assert_contains(&message, "--resume then carries on");
    assert_eq!(workspace.checkpoints("run"), [2]);

    workspace.write("grade.sh", LENGTH_GRADER);
    let log = log_of(&mut workspace.command(&format!("{train} --resume")));
    assert_contains(&log, "resuming run/checkpoint-2");
    assert_same_bytes(&workspace, "run", "unbroken");
}

#[test]
fn a_program_may_name_its_score_reward() {
    let workspace = workspace(&LENGTH_GRADER.replace("length", "reward"));
    workspace.train("train.max_steps=1 data.eval=train.jsonl");
    let step = &workspace.metrics("run")[0];
    assert!(number(&step["reward"]) > 0.0, "{step}");
    assert_close(number(&step["rewards/reward/mean"]), number(&step["reward"]), 1e-9);

    // The evaluation's reward is that of its sampled answers, as it is under any other name.
    let summary = workspace.json("run/summary.json");
    assert_close(number(&summary["eval_reward"]), -number(&summary["eval_loss"]), 1e-9);
}

#[test]
fn the_reward_is_the_weighted_sum_of_the_scores() {
    let workspace =
        workspace(r#"while read -r line; do echo "{\"length\": ${#line}, \"one\": 1, \"ten\": 10}"; done"#);
    workspace.train("train.max_steps=1 train.output_dir=plain");
    let plain = &workspace.metrics("plain")[0];
    let length = number(&plain["rewards/length/mean"]);
    assert_close(number(&plain["reward"]), length + 11.0, 1e-9);

    // A score that has no weight does not count.
    workspace.train("train.max_steps=1 score.weights={length=0.5,one=-2.0}");
    assert_close(number(&workspace.metrics("run")[0]["reward"]), 0.5 * length - 2.0, 1e-9);
}

#[test]
fn a_weight_for_an_unknown_score_is_refused_with_the_known_ones() {
    let workspace = workspace(LENGTH_GRADER);
    let message = workspace.refuses("train --adapter lora.toml score.weights={size=1.0}");
    assert_contains(&message, "names `size`, which no grader gives");
    assert_contains(&message, "the scores are `length`");
    assert!(!workspace.path("run/metrics.jsonl").exists());
}

#[test]
fn equal_rewards_give_a_warning_and_train_no_token() {
    let warning = "all answers have the same reward";
    let train =
        "train --adapter lora.toml --overwrite train.max_steps=3 train.per_device_train_batch_size=16";
    let workspace = workspace(LENGTH_GRADER);
    let log = log_of(&mut workspace.command(train));
    assert!(!log.contains(warning), "{log}");
    assert!(number(&workspace.json("run/summary.json")["tokens"]) > 0.0);

    workspace.write("grade.sh", r#"while read -r line; do echo '{"passed": 0.1}'; done"#);
    let log = log_of(&mut workspace.command(train));
    assert_eq!(log.matches(warning).count(), 1, "{log}");
    assert_contains(&log, "in 12 of the first 12 groups");
    assert_contains(&log, "give partial credit");
    assert_eq!(workspace.json("run/summary.json")["tokens"], 0);
    let steps = workspace.metrics("run");
    assert_eq!(steps.len(), 3);
    for step in steps {
        assert_eq!(number(&step["frac_reward_zero_std"]), 1.0);
        assert_eq!(number(&step["grad_norm"]), 0.0);
    }
}

#[test]
fn the_report_shows_each_reward_the_length_and_escaped_answers_from_start_to_end() {
    let workspace = workspace(r#"while read -r line; do echo "{\"length\": ${#line}, \"one\": 1}"; done"#);
    workspace.train("");
    let page = workspace.text("run/report.html").replace("&#x2f;", "/");
    for shown in [
        "rewards/length/mean",
        "rewards/one/mean",
        "Length of the answers",
        "Sampled answers",
        r#"<h3>Step 1</h3><pre dir="auto">&lt;b&gt;tea"#,
        r#"<h3>Step 4</h3><pre dir="auto">&lt;b&gt;tea"#,
        "Best, with a reward of",
        "Worst, with a reward of",
    ] {
        assert!(page.contains(shown), "the report lacks {shown}");
    }
    assert!(!page.contains("<b>tea"));
}

const BUILT_IN: &str = r#"score.command=[] score.metrics=["exact_match"]"#;

#[test]
fn a_built_in_metric_needs_a_reference_in_every_row() {
    let workspace = workspace(LENGTH_GRADER);
    let rows = [json!({ "prompt": "tea", "answer": "hot" }), json!({ "prompt": "mocha" })];
    write_rows(&workspace, "train.jsonl", rows);
    let message = workspace.refuses(&format!("train --adapter lora.toml {BUILT_IN}"));
    assert_contains(&message, "train.jsonl:2");
    assert_contains(&message, "compares each answer with a reference, but this row has none");
}

#[test]
fn a_run_does_not_resume_with_other_references() {
    let rows = |answer: &str| -> [Value; 2] {
        [json!({ "prompt": "tea", "answer": "hot" }), json!({ "prompt": "mocha", "answer": answer })]
    };
    let workspace = workspace(LENGTH_GRADER);
    write_rows(&workspace, "train.jsonl", rows("large"));
    workspace.train(&format!("{BUILT_IN} train.max_steps=1"));

    let resume = format!("train --adapter lora.toml --resume {BUILT_IN} train.max_steps=2");
    write_rows(&workspace, "train.jsonl", rows("small"));
    assert_contains(&workspace.refuses(&resume), "training rows");
    write_rows(&workspace, "train.jsonl", rows("large"));
    assert_contains(
        &workspace.refuses(&format!("{resume} score.reference={{{{prompt}}}}")),
        "score.reference",
    );
    workspace.run(&resume);
    assert_eq!(workspace.checkpoints("run"), [1, 2]);
}
