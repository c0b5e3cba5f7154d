//! Distillation, KTO and reward models, and what they share with GRPO, the labelling tasks and embeddings.

use serde_json::{Value, json};

use crate::grpo::LENGTH_GRADER;
use crate::outputs::{
    UNROUNDED, assert_all_close, assert_contains, copy_rows, json_lines, number, predict, scores, write_rows,
};
use crate::parallel::MAP;
use crate::workspace::{ADAPTER, Workspace, assert_close, log_of};

struct Case {
    task: &'static str,
    /// The folder of the model among the fixtures.
    base: &'static str,
    /// The file of the rows among the tasks' fixtures.
    rows: &'static str,
    settings: &'static str,
    /// A part of what `preview` prints of the first row.
    previewed: &'static str,
}

const BERT: &str = "families/bert";
const GRPO: Case = Case {
    task: "grpo",
    base: "llama",
    rows: "prompts.jsonl",
    settings: r#"score.command=["sh","grade.sh"] train.num_generations=2 train.num_iterations=2 train.beta=0.05
                 data.max_completion_length=6"#,
    previewed: "which the model answers",
};
const DISTILL: Case = Case {
    task: "distill",
    base: "llama",
    rows: "prompts.jsonl",
    settings: "train.teacher=teacher train.lmbda=0.5 data.max_completion_length=16",
    previewed: "⟦go drink",
};
const KTO: Case = Case { task: "kto", base: "llama", rows: "kto.jsonl", settings: "", previewed: ", good" };
const REWARD: Case =
    Case { task: "reward", base: "llama", rows: "reward.jsonl", settings: "", previewed: ", rejected" };
const TOKEN_CLASSIFY: Case = Case {
    task: "token_classify",
    base: BERT,
    rows: "words.jsonl",
    settings: "",
    previewed: "⟦B-size⟧mocha",
};
const REGRESS: Case =
    Case { task: "regress", base: BERT, rows: "regress.jsonl", settings: "", previewed: "label 0.25" };
const MULTI_LABEL: Case = Case {
    task: "multi_label",
    base: BERT,
    rows: "topics.jsonl",
    settings: "",
    previewed: r#"labels ["hot"]"#,
};
const EMBED: Case =
    Case { task: "embed", base: BERT, rows: "triples.jsonl", settings: "", previewed: ", negative" };
const CASES: [Case; 8] = [GRPO, DISTILL, KTO, REWARD, TOKEN_CLASSIFY, REGRESS, MULTI_LABEL, EMBED];

impl Case {
    /// A workspace with the case's files, and the settings that train on them.
    fn prepare(&self) -> (Workspace, String) {
        // The test's output is shown only if it fails, and then ends with the task that has failed.
        println!("the task is {}", self.task);
        let workspace = Workspace::new();
        workspace.copy_fixture(self.base, "base");
        copy_rows(&workspace, self.rows, "rows.jsonl");
        match self.task {
            "grpo" => workspace.write("grade.sh", LENGTH_GRADER),
            "distill" => {
                workspace.copy_fixture("mistral", "teacher");
                // The prompts' references serve as the given answers.
                let rows = workspace.text("rows.jsonl").replace("\"answer\"", "\"completion\"");
                workspace.write("rows.jsonl", rows);
            }
            _ => {}
        }
        let settings = format!(
            "model.name_or_path=base train.task={} train.per_device_train_batch_size=4 {}",
            self.task, self.settings
        );
        (workspace, settings)
    }
}

#[test]
fn every_task_resumes_to_the_same_bytes() {
    for case in CASES {
        let (workspace, settings) = case.prepare();
        let settings = format!("{settings} train.max_steps=6 train.save_steps=1 train.warmup_steps=0");
        workspace.train(&format!("{settings} train.output_dir=unbroken"));
        // Under GRPO, this checkpoint lies between the two iterations on one set of answers.
        workspace.copy_folder("unbroken/checkpoint-1", "run/checkpoint-1");
        let log = log_of(&mut workspace.command(&format!("train --adapter lora.toml --resume {settings}")));
        assert_contains(&log, "resuming run/checkpoint-1");

        let adapter = |folder: &str| workspace.read(&format!("{folder}/{ADAPTER}"));
        assert!(adapter("run") == adapter("unbroken"));
        assert!(adapter("run") != adapter("unbroken/checkpoint-1"));
        assert_eq!(workspace.metrics("run"), workspace.metrics("unbroken")[1..]);
    }
}

#[test]
fn every_task_has_the_same_losses_on_two_replicas_of_two_devices() {
    let exact = "model.quant=nf4 model.compute_dtype=f32 train.optim=adamw_torch train.adam_epsilon=1e-4 \
                 train.max_steps=3 train.warmup_steps=0";
    let spread = format!("{MAP} train.data_parallel=2 train.per_device_train_batch_size=2");
    for case in CASES {
        let (workspace, settings) = case.prepare();
        workspace.train(&format!("{settings} {exact} train.output_dir=plain"));
        workspace.train(&format!("{settings} {exact} {spread}"));
        let summary = workspace.json("run/summary.json");
        assert_eq!(summary["peak_bytes_by_device"].as_object().unwrap().len(), 4);

        let logged = |run: &str, name: &str| {
            Vec::from_iter(workspace.metrics(run).iter().map(|line| number(&line[name])))
        };
        assert!(logged("plain", "grad_norm").iter().any(|norm| *norm > 0.0));
        for name in ["loss", "grad_norm"] {
            assert_all_close(&logged("run", name), &logged("plain", name));
        }
    }
}

#[test]
fn every_task_is_planned_previewed_and_evaluated_as_it_is_trained() {
    for case in CASES {
        let (workspace, settings) = case.prepare();
        let settings = format!("{settings} {UNROUNDED} train.max_steps=2 data.eval=rows.jsonl");
        assert_contains(&workspace.run(&format!("preview --adapter lora.toml {settings}")), case.previewed);
        let printed = workspace.run(&format!("plan --adapter lora.toml --json {settings}"));
        let plan: Value = serde_json::from_str(&printed).unwrap();
        assert_eq!(plan["fits"], true);

        workspace.train(&settings);
        let summary = workspace.json("run/summary.json");
        assert_eq!(number(&plan["steps"]), number(&summary["steps"]));
        let evaluated = workspace.eval_loss(&format!("--from run {settings}"));
        assert_all_close(&[evaluated], &[number(&summary["eval_loss"])]);
    }
}

#[test]
fn data_of_another_task_gets_an_error_that_names_that_task() {
    for (case, rows, named) in [
        (GRPO, "matches.jsonl", "embed"),
        (DISTILL, "words.jsonl", "token_classify"),
        (DISTILL, "kto.jsonl", "kto"),
        (KTO, "matches.jsonl", "embed"),
        (REWARD, "kto.jsonl", "kto"),
        (TOKEN_CLASSIFY, "regress.jsonl", "regress"),
        (REGRESS, "topics.jsonl", "multi_label"),
        (MULTI_LABEL, "reward.jsonl", "reward"),
        (EMBED, "distill-prompts.jsonl", "grpo"),
    ] {
        let (workspace, settings) = case.prepare();
        copy_rows(&workspace, rows, "rows.jsonl");
        let message = workspace.refuses(&format!("train --adapter lora.toml {settings}"));
        assert_contains(&message, &format!("\"{named}\""));
    }
}

#[test]
fn a_sweep_of_a_regression_prefers_the_lower_error() {
    let (workspace, settings) = REGRESS.prepare();
    let grid = "--grid=train.learning_rate=1e-6,5e-3 data.eval=rows.jsonl train.metric_for_best_model=mse";
    workspace.run(&format!("sweep --adapter lora.toml {settings} {grid}"));
    let error_of = |trial: &str| number(&workspace.json(&format!("run/{trial}/summary.json"))["eval_mse"]);
    let sweep = workspace.json("run/sweep.json");
    let [first, second] = [0, 1].map(|index| error_of(sweep["trials"][index]["name"].as_str().unwrap()));
    assert_ne!(first, second);
    assert_eq!(error_of("best"), first.min(second));
}

#[test]
fn a_teacher_with_another_tokenizer_is_refused() {
    let (workspace, settings) = DISTILL.prepare();
    // The vocabulary keeps its size, and two of its tokens change places.
    let mut tokenizer = workspace.json("teacher/tokenizer.json");
    let vocabulary = &mut tokenizer["model"]["vocab"];
    let [first, second] = ["!", "#"].map(|token| vocabulary[token].clone());
    vocabulary["!"] = second;
    vocabulary["#"] = first;
    workspace.write("teacher/tokenizer.json", tokenizer.to_string());
    let message = workspace.refuses(&format!("train --adapter lora.toml {settings}"));
    assert_contains(&message, "has another tokenizer than the student");
}

#[test]
fn a_student_does_not_diverge_from_a_teacher_that_equals_it() {
    let (workspace, settings) = DISTILL.prepare();
    let first_loss = |teacher: &str| {
        workspace
            .train(&format!("--overwrite {settings} {UNROUNDED} train.max_steps=1 train.teacher={teacher}"));
        number(&workspace.metrics("run")[0]["loss"])
    };
    assert_close(first_loss("llama"), 0.0, 1e-5);
    assert!(first_loss("teacher") > 0.01);
}

#[test]
fn a_run_does_not_resume_with_a_changed_teacher() {
    let (workspace, settings) = DISTILL.prepare();
    workspace.copy_fixture("llama", "copy");
    let settings = format!("{settings} train.teacher=copy");
    workspace.train(&format!("{settings} train.max_steps=1"));

    let resume = format!("train --adapter lora.toml --resume {settings} train.max_steps=2");
    workspace.set_weight("copy", "model.layers.0.mlp.up_proj.weight", 0x4000);
    assert_contains(&workspace.refuses(&resume), "the teacher's weights or config.json");
    workspace.copy_fixture("llama", "copy");
    workspace.run(&resume);
    assert_eq!(workspace.checkpoints("run"), [1, 2]);
}

#[test]
fn kto_refuses_a_missing_or_unreadable_label_with_its_line() {
    let (workspace, settings) = KTO.prepare();
    let good = json!({ "prompt": "tea", "completion": " hot", "label": true });
    for (row, cause) in [
        (json!({ "prompt": "tea", "completion": " large" }), "there is no label `label`"),
        (json!({ "prompt": "tea", "completion": " large", "label": "maybe" }), "true for a good answer"),
    ] {
        write_rows(&workspace, "rows.jsonl", [good.clone(), row]);
        let message = workspace.refuses(&format!("train --adapter lora.toml {settings}"));
        assert_contains(&message, "rows.jsonl:2");
        assert_contains(&message, cause);
    }
}

#[test]
fn kto_averages_a_metric_over_the_steps_that_have_its_kind_of_answer() {
    let (workspace, settings) = KTO.prepare();
    // Of the first three steps only the second has a bad answer, and none of the last three has a good one.
    let labels = [true, true, true, false, true, true, false, false, false, false, false, false];
    let row = |(index, label): (usize, bool)| json!({ "prompt": format!("tea {index}"), "completion": " hot", "label": label });
    write_rows(&workspace, "rows.jsonl", labels.into_iter().enumerate().map(row));
    let settings =
        format!("{settings} train.shuffle=false train.per_device_train_batch_size=2 train.max_steps=6");
    workspace.train(&format!("{settings} train.output_dir=each"));
    workspace.train(&format!("{settings} train.logging_steps=3"));

    let each = workspace.metrics("each");
    let logged = workspace.metrics("run");
    let mean = |steps: &[Value], name: &str| {
        steps.iter().map(|step| number(&step[name])).sum::<f64>() / steps.len() as f64
    };
    assert_eq!(logged.len(), 2);
    assert_eq!(each[0].get("logps/rejected"), None);
    assert_close(number(&logged[0]["logps/rejected"]), number(&each[1]["logps/rejected"]), 1e-9);
    assert_close(number(&logged[0]["logps/chosen"]), mean(&each[..3], "logps/chosen"), 1e-9);
    assert_close(number(&logged[1]["logps/rejected"]), mean(&each[3..], "logps/rejected"), 1e-9);
    assert_eq!(logged[1].get("logps/chosen"), None);
}

#[test]
fn a_reward_model_and_its_merge_predict_the_scores_that_it_was_evaluated_by() {
    let (workspace, settings) = REWARD.prepare();
    workspace.train(&format!("{settings} {UNROUNDED} data.eval=rows.jsonl"));
    let pairs = json_lines(&workspace.text("rows.jsonl"));
    let sides = pairs.iter().flat_map(|pair| {
        ["chosen", "rejected"].map(|side| json!({ "prompt": pair["prompt"], "completion": pair[side] }))
    });
    write_rows(&workspace, "new.jsonl", sides);

    let predicted = scores(&predict(&workspace, "run", "new.jsonl"));
    assert_eq!(predicted.len(), 2 * pairs.len());
    let total: f64 = predicted.chunks(2).map(|pair| (pair[1] - pair[0]).exp().ln_1p()).sum();
    assert_close(total / pairs.len() as f64, number(&workspace.json("run/summary.json")["eval_loss"]), 1e-4);

    workspace.run("merge --from run --output merged --dtype f32");
    assert_all_close(&scores(&predict(&workspace, "merged", "new.jsonl")), &predicted);
}
