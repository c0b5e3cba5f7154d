//! `[score]`: in `eval`, in training, in sweeps and in the report; and the user's own grader.

use serde_json::{Value, json};

use crate::workspace::{ADAPTER, Workspace, assert_close};

/// It logs its starts and its input. An answer passes if it has a 7.
const GRADER: &str = r#"echo start >> starts
while read -r line; do
  printf '%s\n' "$line" >> graded
  case "$line" in *'"completion":"'*7*'","references"'*) echo '{"passed": true}';; *) echo '{"passed": 0}';; esac
done"#;

/// The model learns two answers. Of the held-out prompts, it then gets one exactly, and one in part.
fn workspace() -> Workspace {
    let workspace = Workspace::new();
    let rows = |rows: &[[&str; 2]]| {
        let line = |[question, answer]: &[&str; 2]| {
            format!("{}\n", json!({ "question": question, "answer": answer, "id": 1.5 }))
        };
        rows.iter().map(line).collect::<String>()
    };
    let [tea, ale] = [r#"{"a":"tea","n":7}"#, r#"{"a":"ale","n":3}"#];
    workspace.write("train.jsonl", rows(&[["Tea", tea], ["<b>", ale]]));
    workspace.write(
        "eval.jsonl",
        rows(&[["Tea", r#"{"a":"no","n":1}"#], ["<b>", r#"{"n":4,"a":"ale"}"#], ["Tea", tea]]),
    );
    workspace.write("grade.sh", GRADER);
    let recipe = "[model]\nname_or_path = 'llama'\n[data]\ntrain = 'train.jsonl'\neval = 'eval.jsonl'\n\
        [train]\noutput_dir = 'run'\nmax_steps = 120\nlearning_rate = 5e-3\n\
        [score]\nmetrics = ['exact_match', 'number', 'json', 'bleu', 'rouge_l']\nmax_new_tokens = 24\n";
    workspace.write("lora.toml", recipe);
    workspace
}

fn eval(workspace: &Workspace, more: &str) -> Value {
    serde_json::from_str(&workspace.run(&format!("eval --adapter lora.toml --json {more}"))).unwrap()
}

const WITH_GRADER: &str = r#"score.command=["sh","grade.sh"]"#;

#[test]
fn a_run_eval_and_the_report_show_the_base_beside_the_adapter() {
    let workspace = workspace();
    let printed = workspace.train(&format!("{WITH_GRADER} train.eval_steps=60"));
    assert!(
        printed.contains("On 2 held-out prompts") && printed.contains("1 got better and 0 worse"),
        "{printed}"
    );
    assert_eq!(workspace.text("starts"), "start\n");
    // The base's answers, and those of two evaluations.
    let graded = Vec::from_iter(
        workspace.text("graded").lines().map(|line| serde_json::from_str::<Value>(line).unwrap()),
    );
    assert_eq!(graded.len(), 6);
    let references = [r#"{"a":"no","n":1}"#, r#"{"a":"tea","n":7}"#];
    let want = json!({ "question": "Tea", "answer": references[0], "id": 1.5, "prompt": "Tea", "completion": references[1], "references": references });
    assert_eq!(graded[4], want);

    let summary = workspace.json("run/summary.json");
    let evaluated = eval(&workspace, &format!("--from run {WITH_GRADER}"));
    for (name, want) in [
        ("exact_match", 0.5),
        ("number", 0.5),
        ("json", 0.5),
        ("json_valid", 1.0),
        ("json_fields", 0.75),
        ("json_fields/a", 1.0),
        ("json_fields/n", 0.5),
        // "a ale n 3" and "n 4 a ale" have two words in order.
        ("rouge_l", 0.75),
        ("passed", 0.5),
    ] {
        for found in [&summary, &evaluated] {
            assert_close(found[format!("eval_{name}")].as_f64().unwrap(), want, 1e-12);
        }
    }
    let comparison = &evaluated["comparison"];
    assert_eq!(comparison["scores"], workspace.json("run/scores.json")["scores"]);
    let base = eval(&workspace, WITH_GRADER);
    for score in comparison["scores"].as_array().unwrap() {
        assert_eq!(score["base"], base[score["name"].as_str().unwrap()]);
    }
    assert_eq!(comparison["better"]["rows"][0]["location"], "eval.jsonl:1");

    let by_template = eval(&workspace, r#"--from run score.metrics=["number"] score.reference={{id*2}}"#);
    assert_eq!(by_template["comparison"]["better"]["rows"][0]["prompt"], "<b>");

    workspace.train("--resume train.metric_for_best_model=json_valid");
    let page = workspace.text("run/report.html");
    assert!(
        page.contains("Better by eval_json_valid: 2") && page.contains(r#"<pre dir="auto">&lt;b&gt;</pre>"#)
    );
}

#[test]
fn scores_choose_the_best_checkpoint_and_rank_a_sweep_on_any_replicas() {
    let workspace = workspace();
    let settings = "train.eval_steps=2 train.max_steps=40 train.metric_for_best_model=exact_match train.load_best_model_at_end=true";
    workspace.train(&format!("{settings} train.greater_is_better=false"));
    let summary = workspace.json("run/summary.json");
    assert_eq!([&summary["best_step"], &summary["eval_exact_match"]], [&json!(2), &json!(0.0)]);
    assert_eq!(workspace.json("run/scores.json")["scores"][0]["adapter"], 0.0);

    workspace.train("train.output_dir=two train.data_parallel=2 train.per_device_train_batch_size=1");
    assert_eq!(workspace.json("two/summary.json")["eval_json_fields"], 0.75);

    let grid = "--grid=train.learning_rate=1e-6,5e-3 --prune train.metric_for_best_model=rouge_l";
    workspace.run(&format!("sweep --adapter lora.toml train.output_dir=sweep {grid}"));
    assert_eq!(workspace.json("sweep/best/summary.json")["eval_rouge_l"], 0.75);
}

#[test]
fn a_grader_that_fails_stops_the_command_and_loses_no_step() {
    let workspace = workspace();
    let failure = |script: &str| {
        workspace.write("bad.sh", script);
        let timeout = if script.contains("sleep") { 1 } else { 60 };
        let line = format!(
            r#"eval --adapter lora.toml score.command=["sh","bad.sh"] score.timeout={timeout} score.stop=["e"] score.max_new_tokens=1"#
        );
        format!("$ {script}\n{}", workspace.fails(1, &mut workspace.command(&line)))
    };
    let each = |reply: &str| format!("while read -r line; do {reply}; done");
    let scripts = [
        "read -r line; echo 'no such module' >&2; exit 3".to_owned(),
        "echo thinking >&2; exec sleep 60".to_owned(),
        each("echo 0.5"),
        each("echo {}"),
        each(r#"echo '{"passed": null}'"#),
        each(r#"echo '{"loss": 1}'"#),
        each(r#"echo '{"a b": 1}'"#),
        r#"read -r a; echo '{"a": 1}'; read -r b; echo '{"b": 1}'"#.to_owned(),
        each(r#"printf '{"a": 1}\n{"a": 1}\n'"#),
        each(r#"echo '{"a": 1}'"#) + "; exit 4",
    ];
    insta::assert_snapshot!(scripts.map(|script| failure(&script)).join("\n"));

    // It grades the base, and dies at the run's only evaluation.
    workspace.write("grade.sh", r#"read -r a; echo '{"passed": 1}'; read -r b; echo '{"passed": 1}'"#);
    let train = format!("train --adapter lora.toml {WITH_GRADER} train.max_steps=3 train.save_strategy=no");
    assert!(workspace.fails(1, &mut workspace.command(&train)).contains("--resume then carries on"));
    assert!(workspace.metrics("run").iter().all(|line| line.get("eval_passed").is_none()));
    workspace.write("grade.sh", GRADER);
    workspace.run(&format!("{train} --resume"));
    assert_eq!(workspace.json("run/summary.json")["eval_passed"], 0.0);
    workspace.train("train.max_steps=3 train.output_dir=plain score.metrics=[]");
    assert_eq!(workspace.read(&format!("run/{ADAPTER}")), workspace.read(&format!("plain/{ADAPTER}")));
}

#[test]
fn a_signal_while_answers_are_scored_saves_the_step_and_owes_the_evaluation() {
    let workspace = workspace();
    // It grades the base. Then it gives the run a signal, and dies as Ctrl-C would have it.
    workspace.write(
        "grade.sh",
        r#"for row in 1 2; do read -r a; echo '{"passed": 1}'; done; read -r a; kill $PPID; sleep 0.1"#,
    );
    let train = format!("train --adapter lora.toml {WITH_GRADER} train.max_steps=3 train.save_strategy=no");
    assert_eq!(workspace.command(&train).output().unwrap().status.code(), Some(130));
    assert_eq!(workspace.json("run/checkpoint-3/state.json")["step"], 3);
    workspace.write("grade.sh", GRADER);
    workspace.run(&format!("{train} --resume"));
    assert_eq!(workspace.json("run/summary.json")["eval_passed"], 0.0);

    // The run's own recipe finds its grader from any folder.
    let mut elsewhere = workspace.command("eval --adapter recipe.toml --from .");
    assert!(elsewhere.current_dir(workspace.path("run")).output().unwrap().status.success());

    workspace.train("--resume train.max_steps=4 score.metrics=[]");
    assert!(!workspace.path("run/scores.json").exists());
}

#[test]
fn a_trial_whose_grader_failed_at_a_rung_carries_on() {
    let workspace = workspace();
    workspace.write("grade.sh", r#"for row in 1 2; do read -r a; echo '{"passed": 1}'; done"#);
    let sweep = format!("sweep --adapter lora.toml --ranks=1,2 --prune train.max_steps=6 {WITH_GRADER}");
    assert_eq!(workspace.command(&sweep).output().unwrap().status.code(), Some(1));
    workspace.write("grade.sh", GRADER);
    for trial in workspace.json("run/sweep.json")["trials"].as_array().unwrap() {
        std::fs::remove_file(workspace.path(&format!("run/{}/error.txt", trial["name"].as_str().unwrap())))
            .unwrap();
    }
    workspace.run(&format!("{sweep} --resume"));
    assert_eq!(workspace.json("run/best/summary.json")["steps"], 6);
}

#[test]
fn other_scores_leave_a_best_checkpoint_that_the_loss_has_chosen() {
    let workspace = workspace();
    let settings = "train.eval_steps=1 train.load_best_model_at_end=true train.greater_is_better=true";
    workspace.train(&format!("{settings} train.max_steps=2"));
    workspace.train(&format!(r#"{settings} train.max_steps=4 score.metrics=["bleu"] --resume"#));
    let summary = workspace.json("run/summary.json");
    assert_eq!([&summary["best_step"], &summary["eval_exact_match"]], [&json!(1), &Value::Null]);
}

#[test]
fn every_layout_is_asked_with_its_last_prompt_and_has_its_last_answer_as_the_reference() {
    let workspace = workspace();
    let turn = |role: &str, content: &str| json!({ "role": role, "content": content });
    let earlier = [turn("user", "Hi"), turn("assistant", "Yes?"), turn("user", "Tea")];
    let chat = |last: Value| [&earlier[..], &[last]].concat();
    let call = json!({ "name": "brew", "arguments": { "cups": 2 } });
    let tools = json!([{ "type": "function", "function": { "name": "brew", "parameters": {} } }]);
    let calling = json!({ "role": "assistant", "tool_calls": [{ "type": "function", "function": call }] });
    for (row, settings, prompt, reference) in [
        (
            json!({ "messages": chat(turn("assistant", "Here")) }),
            "data.train_on=all",
            json!(earlier),
            "Here".to_owned(),
        ),
        (json!({ "messages": chat(calling), "tools": tools }), "", json!(earlier), call.to_string()),
        (json!({ "prompt": "Tea: ", "completion": "hot" }), "", json!("Tea: "), "hot".to_owned()),
        (
            json!({ "prompt": "Tea:", "chosen": " hot", "rejected": " no" }),
            "train.task=orpo",
            json!("Tea:"),
            " hot".to_owned(),
        ),
    ] {
        workspace.write("eval.jsonl", row.to_string());
        workspace.write("graded", "");
        eval(&workspace, &format!("score.metrics=[] {WITH_GRADER} {settings}"));
        let graded = workspace.json("graded");
        assert_eq!([&graded["prompt"], &graded["references"]], [&prompt, &json!([reference])]);
    }
    workspace.write("graded", "");
    eval(&workspace, &format!("{WITH_GRADER} data.eval=[] data.eval_fraction=0.5"));
    assert_eq!(workspace.text("graded").lines().count(), 1);
}

#[test]
fn refusals() {
    let workspace = workspace();
    workspace.write("words.jsonl", json!({ "question": "Tea", "answer": "чай" }).to_string());
    let settings = [
        r#"score.metrics=["f1"]"#,
        r#"score.metrics=["bleu","bleu"]"#,
        r#"score.metrics=["number"] data.eval=words.jsonl"#,
        r#"score.metrics=["json"] data.eval=words.jsonl"#,
        r#"score.metrics=["rouge_l"] data.eval=words.jsonl"#,
        "score.reference={{gold}}",
        "score.max_new_tokens=0",
        "score.command=grade.sh",
        r#"score.command=["./none"]"#,
        "train.metric_for_best_model=passed",
        &format!("{WITH_GRADER} train.metric_for_best_model=pased"),
    ];
    let refusal =
        |more: &str| format!("$ {more}\n{}", workspace.refuses(&format!("train --adapter lora.toml {more}")));
    insta::assert_snapshot!(settings.map(refusal).join("\n"));
}
