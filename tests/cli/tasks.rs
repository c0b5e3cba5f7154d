//! The shipped recipes, classifiers from training to prediction, and the best checkpoint.

use std::path::Path;

use serde_json::{Value, json};

use crate::server::Hub;
use crate::workspace::{ADAPTER, Workspace, assert_close, fixture, succeeds};

fn lines(printed: &str) -> Vec<Value> {
    printed.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn the_shipped_recipes_run_with_a_tiny_model_and_tiny_data() {
    let (workspace, root) = (Workspace::new(), Path::new(env!("CARGO_MANIFEST_DIR")));
    let first_lines = |name: &str, count| {
        std::fs::read_to_string(root.join("data").join(name))
            .unwrap()
            .lines()
            .take(count)
            .collect::<Vec<_>>()
            .join("\n")
    };
    workspace.write(
        "data/sample-tasks.json",
        first_lines("sample-tasks.json", 6).trim_end_matches(',').to_owned() + "]",
    );
    workspace.write("data/sample-pairs.jsonl", first_lines("sample-pairs.jsonl", 6));
    workspace.write(
        "data/sample-texts.jsonl",
        ["tea", "hot tea", "the lemonade"].map(|text| json!({ "text": text }).to_string()).join("\n"),
    );
    let hub = Hub::start(|request| {
        let rows = "{\"sentence\": \"The tea is hot.\", \"label\": 1, \"idx\": 0}\n{\"sentence\": \"Tea the is.\", \"label\": 0, \"idx\": 1}";
        let card = json!({ "configs": [{ "config_name": "cola", "data_dir": "cola" }] });
        request
            .data_set("nyu-mll/glue", &card, &[("cola/train.jsonl", rows), ("cola/validation.jsonl", rows)])
            .unwrap()
    });
    for (name, family, steps, checkpoints, metric) in [
        ("tinyllama-sft", "llama", 10, 1, "tokens"),
        ("phi3-orpo", "families/phi3", 1, 1, "eval_rewards/accuracies"),
        ("roberta-cola", "families/roberta", 3, 1, "eval_matthews_correlation"),
        ("qlora", "families/qwen3", 100, 4, "eval_perplexity"),
    ] {
        workspace.write("recipe.toml", std::fs::read(root.join(format!("adapters/{name}.toml"))).unwrap());
        // The tiny encoder has fewer positions than the recipe asks for.
        let length = if family.ends_with("roberta") { "data.max_length=64" } else { "" };
        let mut command = hub.command(&workspace, &format!("train --adapter recipe.toml {length}"));
        succeeds(command.env("PEFT_MODEL__NAME_OR_PATH", fixture(family)));
        let summary = workspace.json(&format!("runs/{name}/summary.json"));
        assert_eq!(
            (&summary["steps"], workspace.checkpoints(&format!("runs/{name}")).len()),
            (&json!(steps), checkpoints)
        );
        assert!(summary[metric].is_number(), "{summary}");
    }
}

#[test]
fn the_other_shipped_recipes_run_with_a_tiny_model_on_their_own_data() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let workspace = Workspace::new();
    for entry in
        std::fs::read_dir(root.join("data")).unwrap().flatten().filter(|entry| entry.path().is_file())
    {
        workspace
            .write(&format!("data/{}", entry.file_name().display()), std::fs::read(entry.path()).unwrap());
    }
    workspace.copy_fixture("llama", "decoder");
    workspace.copy_fixture("families/bert", "encoder");
    for (name, model, settings, metric) in [
        ("grpo-sums", "decoder", "data.max_completion_length=2", "eval_reward"),
        ("distill", "decoder", "train.teacher=decoder", "eval_entropy"),
        ("kto", "decoder", "", "eval_kl"),
        ("reward", "decoder", "", "eval_accuracy"),
        ("token-classify", "encoder", "", "eval_f1"),
        ("regress", "encoder", "", "eval_spearman"),
        ("multi-label", "encoder", "", "eval_f1"),
        ("embed", "encoder", "", "eval_mrr"),
    ] {
        workspace.write("recipe.toml", std::fs::read(root.join(format!("adapters/{name}.toml"))).unwrap());
        workspace.run(&format!(
            "train --adapter recipe.toml model.name_or_path={model} train.max_steps=1 {settings}"
        ));
        let summary = workspace.json(&format!("runs/{name}/summary.json"));
        assert!(summary[metric].is_number(), "{summary}");
    }
    // Its grader needs Python, which a preview does not start.
    workspace.write("recipe.toml", std::fs::read(root.join("adapters/grpo-brief.toml")).unwrap());
    assert!(
        workspace
            .run("preview --adapter recipe.toml model.name_or_path=decoder")
            .contains("the model answers")
    );
}

#[test]
fn a_classifier_learns_named_labels_and_predicts_them_in_a_new_process() {
    let rows = [
        ("hot tea", "tea"),
        ("the lemonade", "cold"),
        ("two lattes", "coffee"),
        ("tea for here", "tea"),
        ("one mocha", "coffee"),
    ];
    for family in ["families/distilbert", "families/bert", "families/gpt2"] {
        let workspace = Workspace::new();
        workspace.copy_fixture(family, "base");
        workspace.write(
            "rows.jsonl",
            rows.map(|(text, label)| json!({ "text": text, "label": label }).to_string()).join("\n"),
        );
        workspace.write("new.jsonl", rows.map(|(text, _)| json!({ "text": text }).to_string()).join("\n"));
        let task = "model.name_or_path=base train.task=classify model.compute_dtype=f32";
        let more = "data.eval=rows.jsonl train.max_steps=100 train.learning_rate=3e-3 train.per_device_train_batch_size=5 model.dropout=0";
        workspace.train(&format!("{task} {more}"));
        let summary = workspace.json("run/summary.json");
        assert_eq!(summary["eval_confusion_matrix"], json!([[2, 0, 0], [0, 1, 0], [0, 0, 2]]), "{family}");

        let predicted = lines(&workspace.run("predict --from run --input new.jsonl"));
        assert_eq!(
            predicted.iter().map(|line| line["label"].as_str().unwrap()).collect::<Vec<_>>(),
            rows.map(|(_, label)| label)
        );
        let losses = predicted
            .iter()
            .zip(rows)
            .map(|(line, (_, label))| -line["probabilities"][label].as_f64().unwrap().ln());
        let logged = summary["eval_loss"].as_f64().unwrap();
        assert_close(losses.sum::<f64>() / 5.0, logged, 1e-4 * logged);
        assert_close(workspace.eval_loss(&format!("--from run {task}")), logged, 1e-4 * logged);
        assert!(workspace.refuses("generate --from run --prompt hi").contains("peft predict"));
    }
}

#[test]
fn a_run_stops_early_and_ends_with_its_best_adapter() {
    let workspace = Workspace::new();
    let rows = String::from_utf8(workspace.read("rows.jsonl")).unwrap();
    // Random rows: learning some makes the others less likely in the end.
    workspace.write("few.jsonl", rows.lines().take(4).collect::<Vec<_>>().join("\n"));
    workspace.write("others.jsonl", rows.lines().skip(4).collect::<Vec<_>>().join("\n"));
    let more = "data.train=few.jsonl data.eval=others.jsonl train.max_steps=200 train.learning_rate=2e-2 train.eval_steps=2 \
                train.load_best_model_at_end=true train.early_stopping_patience=3 train.save_steps=1 train.save_total_limit=1";
    for again in ["", "--resume"] {
        workspace.train(&format!("{more} {again}"));
        let evaluations = workspace
            .metrics("run")
            .into_iter()
            .filter_map(|line| Some((line["eval_loss"].as_f64()?, line["step"].as_u64()?)));
        let (loss, best) = evaluations.min_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
        let summary = workspace.json("run/summary.json");
        assert_eq!(
            [&summary["best_step"], &summary["steps"], &summary["eval_loss"]],
            [&json!(best), &json!(best + 6), &json!(loss)]
        );
        assert_eq!(workspace.checkpoints("run"), [best as usize, best as usize + 6]);
        assert!(
            workspace.read(&format!("run/{ADAPTER}"))
                == workspace.read(&format!("run/checkpoint-{best}/{ADAPTER}"))
        );
    }
}

#[test]
fn settings_that_do_not_suit_the_task_or_the_model_are_refused() {
    let workspace = Workspace::new();
    workspace.copy_fixture("families/bert", "bert");
    workspace.write("classes.jsonl", std::fs::read(fixture("classes.jsonl")).unwrap());
    let messages = [
        "model.name_or_path=bert",
        "train.beta=0.2",
        "train.class_weights=balanced",
        "train.task=classify data.train=classes.jsonl train.class_weights=[1,2]",
        "train.early_stopping_patience=2",
        "train.metric_for_best_model=accuracy",
    ];
    let refusal =
        |more| format!("$ {more}\n{}", workspace.refuses(&format!("train --adapter lora.toml {more}")));
    insta::assert_snapshot!(messages.map(refusal).join("\n"));
}
