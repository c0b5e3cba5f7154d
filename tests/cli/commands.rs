//! Each command's ordinary use.

use serde_json::{Value, json};

use crate::workspace::{ADAPTER, Workspace, assert_close, succeeds};

#[test]
fn the_recipe_of_init_trains_and_shows_an_answer_before_and_after() {
    let workspace = Workspace::new();
    workspace.run("init fresh");
    let mut train =
        workspace.command("train --adapter lora.toml model.name_or_path=../llama train.max_steps=3");
    let printed = succeeds(train.current_dir(workspace.path("fresh")));
    assert!(printed.contains("Before, the base model:") && printed.contains("After, with the adapter:"));

    let (summary, metrics) =
        (workspace.json("fresh/runs/lora/summary.json"), workspace.metrics("fresh/runs/lora"));
    assert_eq!((&summary["steps"], &summary["tokens"]), (&json!(3), &metrics[2]["tokens"]));
    assert_eq!(summary["tokens_by_rank"], json!([summary["tokens"]]));
    assert_eq!(summary["eval_loss"].as_f64().unwrap(), metrics[3]["eval_loss"]);
    assert!(summary["peak_bytes_by_device"]["cpu:0"].as_u64().unwrap() > 0);
    for file in ["tokenizer.json", "chat_template.jinja"] {
        assert_eq!(
            workspace.read(&format!("fresh/runs/lora/{file}")),
            workspace.read(&format!("llama/{file}"))
        );
    }
}

#[test]
fn what_was_taught_is_answered_and_stops_before_and_after_a_merge() {
    let workspace = Workspace::new();
    // Without a chat template the default one stands in, and must travel with the results.
    std::fs::remove_file(workspace.path("llama/chat_template.jinja")).unwrap();
    let rows = [("Hi", "café"), ("No", "yes")]
        .map(|(asked, answer)| json!({ "instruction": asked, "output": answer }));
    workspace.write("taught.json", json!(rows).to_string());
    workspace.train("data.train=taught.json data.system=Obey lora.r=16 train.max_steps=120");
    workspace.run("merge --from run --output merged --base dequantized");
    for folder in ["run", "run/checkpoint-120", "merged"] {
        assert_eq!(workspace.run(&format!("generate --from {folder} --prompt Hi")), "café\n");
    }
    workspace.write("question", "No\n");
    let question = std::fs::File::open(workspace.path("question")).unwrap();
    assert_eq!(succeeds(workspace.command("generate --from run").stdin(question)), "yes\n");
}

#[test]
fn a_merged_model_has_the_loss_of_base_plus_adapter() {
    let workspace = Workspace::new();
    workspace.copy_fixture("mistral", "mistral");
    for family in ["llama", "mistral"] {
        workspace.train(&format!(
            "--overwrite model.name_or_path={family} model.quant=nf4 lora.target_modules=[\"v_proj\",\"down_proj\"]"
        ));
        let loss = |more: &str| workspace.eval_loss(&format!("model.compute_dtype=f32 {more}"));
        let (trained, unquantized) = (loss("--from run"), loss("--from run model.quant=none"));
        assert!(
            (trained - unquantized).abs() > 1e-3
                && trained < loss(&format!("model.name_or_path={family}")) - 0.01
        );
        for (base, want) in [("original", unquantized), ("dequantized", trained)] {
            workspace.run(&format!("merge --from run --output {family}-{base} --dtype f32 --base {base}"));
            assert_close(loss(&format!("--from {family}-{base}")), want, 1e-5);
        }
    }
    workspace.run("merge --from run --output default");
    assert_eq!(workspace.json("default/config.json")["dtype"], "float16");
}

#[test]
fn evaluation_is_the_loss_that_training_reports() {
    let workspace = Workspace::new();
    let exact = "model.compute_dtype=f32 data.eval=rows.jsonl";
    workspace.train(&format!(
        "{exact} train.per_device_train_batch_size=14 train.eval_steps=3 lora.lora_dropout=0.5"
    ));
    let metrics = workspace.metrics("run");
    let evaluations: Vec<_> = metrics.iter().filter(|line| line.get("eval_loss").is_some()).collect();
    assert_eq!(evaluations.iter().map(|line| &line["step"]).collect::<Vec<_>>(), [3, 4]);
    assert_close(workspace.eval_loss(exact), metrics[0]["loss"].as_f64().unwrap(), 1e-5);
    let last = evaluations[1]["eval_loss"].as_f64().unwrap();
    assert_close(workspace.eval_loss("--from run train.per_device_eval_batch_size=1"), last, 1e-5);
}

#[test]
fn batch_4_by_1_equals_1_by_4() {
    let workspace = Workspace::new();
    // Rows too long to be joined into one pass again, with answers of 1 to 250 tokens.
    let row = |(len, answer): (usize, usize)| {
        let tokens: Vec<i64> = (0..len).map(|at| (at * at + len) as i64 % 320).collect();
        json!({ "input_ids": tokens, "labels": ([&vec![-100; len - answer][..], &tokens[len - answer..]].concat()) })
    };
    workspace.write(
        "long.json",
        json!([(300, 1), (280, 250), (310, 50), (290, 9), (270, 20)].map(row)).to_string(),
    );
    for (run, size, accumulation) in [("whole", 4, 1), ("split", 1, 4)] {
        workspace.train(&format!(
            "data.train=long.json model.compute_dtype=f32 lora.lora_dropout=0.1 train.output_dir={run} \
             train.per_device_train_batch_size={size} train.gradient_accumulation_steps={accumulation}"
        ));
    }
    let (whole, split) = (workspace.metrics("whole"), workspace.metrics("split"));
    assert_eq!((whole.len(), &whole[1]["tokens"]), (4, &json!(1450)));
    for (whole, split) in whole.iter().zip(split) {
        for key in ["loss", "grad_norm", "tokens"] {
            assert_close(split[key].as_f64().unwrap() / whole[key].as_f64().unwrap(), 1.0, 1e-5);
        }
    }
}

#[test]
fn a_run_repeats_from_its_recipe_on_any_number_of_threads() {
    let workspace = Workspace::new();
    workspace.train("lora.lora_dropout=0.1 train.seed=7 train.warmup_steps=0.3");
    for threads in ["1", "5"] {
        let mut again =
            workspace.command("train --adapter run/recipe.toml train.output_dir=again --overwrite");
        succeeds(again.env("RAYON_NUM_THREADS", threads));
        assert!(workspace.read(&format!("run/{ADAPTER}")) == workspace.read(&format!("again/{ADAPTER}")));
    }
    workspace.run("train --adapter run/recipe.toml train.output_dir=other train.seed=8");
    assert!(workspace.read(&format!("run/{ADAPTER}")) != workspace.read(&format!("other/{ADAPTER}")));
}

#[test]
fn later_layers_win() {
    let workspace = Workspace::new();
    workspace.write(
        "configs/more.toml",
        "\u{feff}lora.r = 5\r\n[train]\r\nseed = 1\r\nmax_steps = 9\r\nlearning_rate = \"2e-4\"\r\n",
    );
    let mut command = workspace
        .command("train --adapter lora.toml --config more.toml train.max_steps=1 train.output_dir=2024");
    succeeds(command.env("PEFT_TRAIN__SEED", "2").env("PEFT_TRAIN__MAX_STEPS", "8"));
    let recipe = String::from_utf8(workspace.read("2024/recipe.toml")).unwrap();
    for line in ["r = 5", "seed = 2", "max_steps = 1", "learning_rate = 0.0002", "max_length = 2048"] {
        assert!(recipe.lines().any(|written| written == line), "{line} in {recipe}");
    }
}

#[test]
fn a_logged_loss_is_the_mean_since_the_last() {
    let workspace = Workspace::new();
    workspace.train("");
    workspace.train("train.logging_steps=3 train.output_dir=sparse");
    let losses =
        |run| workspace.metrics(run).iter().map(|line| line["loss"].as_f64().unwrap()).collect::<Vec<_>>();
    let each = losses("run");
    assert_eq!(losses("sparse"), [each[..3].iter().sum::<f64>() / 3.0, each[3]]);
}

#[test]
fn preview_marks_the_trained_tokens_and_its_json_can_be_trained_on() {
    let workspace = Workspace::new();
    workspace.write("data/a.jsonl", "\n{\"prompt\": \"Say\", \"completion\": \" hi\"}\n");
    workspace.write("data/b.jsonl", "{\"text\": \"hi\"}\n");
    let preview = |more: &str| workspace.run(&format!("preview --adapter lora.toml {more}"));
    insta::assert_snapshot!(preview("data.train=data/*.jsonl"));
    workspace.write("tokens.jsonl", preview("data.train=data/*.jsonl --json"));
    assert_eq!(preview("data.train=tokens.jsonl --json").as_bytes(), workspace.read("tokens.jsonl"));
    let first: Value = serde_json::from_str(&preview("--json --rows 1")).unwrap();
    assert_eq!(
        first,
        serde_json::from_slice::<Value>(
            workspace.read("rows.jsonl").split(|byte| *byte == b'\n').next().unwrap()
        )
        .unwrap()
    );
}

#[test]
fn rows_that_are_cut_or_dropped_are_counted() {
    let workspace = Workspace::new();
    let output =
        workspace.command("preview --adapter lora.toml --rows 0 data.max_length=14").output().unwrap();
    insta::assert_snapshot!(String::from_utf8(output.stderr).unwrap());
}

#[test]
fn what_is_ignored_or_stands_in_is_named() {
    let workspace = Workspace::new();
    std::fs::remove_file(workspace.path("llama/chat_template.jinja")).unwrap();
    workspace.write("other.jinja", "{% for message in messages %}{{ message.content }}[end]{% endfor %}");
    let alpaca =
        json!([{ "instruction": "a", "output": "b" }, { "instruction": "a", "inputs": "c", "output": "b" }]);
    let pair = json!({ "source": "a", "prompt": "b", "completion": "c" });
    let logs = [
        (&alpaca, "data.eval=rows.jsonl"),
        (&alpaca, "data.eval=rows.jsonl data.chat_template=other.jinja"),
        (&pair, ""),
        (&pair, "data.text={{row['prompt']}}{{sistem|default('')}}"),
    ]
    .map(|(rows, more)| {
        workspace.write("rows.jsonl", rows.to_string());
        format!("$ {more}\n{}", log(&mut workspace.command(&format!("preview --adapter lora.toml {more}"))))
    });
    insta::assert_snapshot!(logs.join("\n"));

    let mut preview = workspace.command("preview --adapter lora.toml");
    let log = log(preview.env("PEFT_TRAIN_MAX_STEPS", "1").env("PEFT_DEBUG_MODE", "1"));
    assert!(log.contains("did you mean PEFT_TRAIN__MAX_STEPS") && !log.contains("DEBUG"), "{log}");
}

fn log(command: &mut std::process::Command) -> String {
    let output = command.output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{log}");
    log
}

#[cfg(unix)]
#[test]
fn paths_may_start_at_home() {
    let workspace = Workspace::new();
    let mut train = workspace.command(
        "train --adapter lora.toml model.name_or_path=~/llama data.train=[\"~/rows.*\"] train.output_dir=~/out",
    );
    succeeds(train.env("HOME", workspace.path("")));
    assert!(workspace.path("out").join(ADAPTER).exists() && !workspace.path("~").exists());
}

#[cfg(unix)]
#[test]
fn merging_fills_an_empty_folder_and_does_not_replace_it() {
    use std::os::unix::fs::{MetadataExt, symlink};
    let workspace = Workspace::new();
    workspace.train("");
    symlink("linked", workspace.path("link")).unwrap();
    for (folder, output) in [("here", "."), ("linked", "../link")] {
        let folder = workspace.path(folder);
        std::fs::create_dir(&folder).unwrap();
        let inode = folder.metadata().unwrap().ino();
        succeeds(workspace.command(&format!("merge --from ../run --output {output}")).current_dir(&folder));
        assert_eq!(folder.metadata().unwrap().ino(), inode);
        assert!(folder.join("config.json").exists() && folder.join("model.safetensors").exists());
        assert!(folder.read_dir().unwrap().all(|entry| entry.unwrap().path().is_file()));
    }
}

#[test]
fn the_shipped_recipes_and_layers_are_valid() {
    let (workspace, root) = (Workspace::new(), std::path::Path::new(env!("CARGO_MANIFEST_DIR")));
    let files = |folder| {
        let names = std::fs::read_dir(root.join(folder)).unwrap().map(|entry| entry.unwrap().file_name());
        names.filter(|name| name.to_string_lossy().ends_with(".toml"))
    };
    // The other recipes are trained in the tests of their tasks.
    let recipes = ["--adapter lora.toml", "--adapter attention-only.toml"].map(String::from).into_iter();
    for recipe in
        recipes.chain(files("configs").map(|name| format!("--adapter lora.toml --config {}", name.display())))
    {
        let mut command = workspace.command(&format!("preview {recipe} --json --rows 2"));
        command.current_dir(root).env("PEFT_MODEL__NAME_OR_PATH", workspace.path("llama"));
        assert_eq!(succeeds(&mut command).lines().count(), 2, "{recipe}");
    }
}
