//! Checkpoints, and what `--resume` and `--overwrite` do with a folder.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use crate::workspace::{ADAPTER, Workspace, assert_close};

/// Shuffling, dropout and a warm-up, at a rank at which most tensors have 8-bit state.
const DEMANDING: &str = "lora.r=64 lora.lora_dropout=0.1 train.warmup_steps=3 train.logging_steps=2 \
                         data.eval_fraction=0.1 train.eval_steps=4";

fn assert_same_run(workspace: &Workspace, one: &str, other: &str) {
    assert!(workspace.read(&format!("{one}/{ADAPTER}")) == workspace.read(&format!("{other}/{ADAPTER}")));
    assert_eq!(workspace.metrics(one), workspace.metrics(other));
}

/// The exit status of a run that gets `signal` after its first logged step.
#[cfg(unix)]
fn resume_and_signal(workspace: &Workspace, settings: &str, signal: &str) -> Option<i32> {
    let mut command = workspace.command(&format!("train --adapter lora.toml {settings} --resume"));
    let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(child.stderr.take().unwrap()).lines();
    log.find(|line| line.as_ref().unwrap().starts_with("step ")).unwrap().unwrap();
    let kill = format!("kill {signal} {}", child.id());
    assert!(std::process::Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    child.wait().unwrap().code()
}

#[cfg(unix)]
#[test]
fn a_stopped_and_resumed_run_equals_an_unbroken_one() {
    let workspace = Workspace::new();
    let settings = format!("{DEMANDING} train.max_steps=120");
    workspace.train(&format!("{settings} train.output_dir=unbroken"));
    for signal in ["-INT", "-TERM"] {
        assert_eq!(resume_and_signal(&workspace, &settings, signal), Some(130));
        assert!(!workspace.path("run").join(ADAPTER).exists());
    }
    assert_eq!(workspace.checkpoints("run").len(), 2);
    workspace.train(&format!("{settings} --resume"));
    assert_same_run(&workspace, "run", "unbroken");
}

#[cfg(unix)]
#[test]
fn a_run_killed_before_a_checkpoint_resumes_and_an_extended_one_has_no_old_summary() {
    let (workspace, long) = (Workspace::new(), "train.max_steps=100000 train.save_steps=100000");
    assert_eq!(resume_and_signal(&workspace, long, "-KILL"), None);
    assert!(workspace.refuses("train --adapter lora.toml").contains("holds a run already"));
    workspace.train("--resume");
    assert_eq!(
        (workspace.metrics("run").len(), &workspace.json("run/summary.json")["steps"]),
        (4, &4.into())
    );
    assert_eq!(resume_and_signal(&workspace, long, "-INT"), Some(130));
    assert!(!workspace.path("run/summary.json").exists() && workspace.path("run").join(ADAPTER).exists());
}

#[test]
fn files_that_only_have_the_names_of_a_runs_are_not_replaced() {
    let workspace = Workspace::new();
    let (metrics, recipe) = (b"{\"step\": 1, \"loss\": 2}\n".to_vec(), workspace.read("lora.toml"));
    for (name, contents) in
        [("metrics.jsonl", metrics), ("recipe.toml", recipe), ("README.md", b"mine".to_vec())]
    {
        workspace.write(&format!("run/{name}"), contents);
        for flag in ["--resume", "--overwrite"] {
            let message = workspace.refuses(&format!("train --adapter lora.toml {flag}"));
            assert!(message.contains("where a run would replace"), "{message}");
        }
    }
}

#[test]
fn resuming_passes_over_a_damaged_checkpoint_and_logs_each_step_once() {
    let workspace = Workspace::new();
    let settings = format!("{DEMANDING} train.max_steps=11 train.save_steps=5");
    for run in ["run", "unbroken"] {
        workspace.train(&format!("{settings} train.output_dir={run}"));
    }
    fs::remove_file(workspace.path("run/checkpoint-11/state.json")).unwrap();
    let mut state = workspace.read("run/checkpoint-10/optimizer.safetensors");
    *state.last_mut().unwrap() ^= 1;
    workspace.write("run/checkpoint-10/optimizer.safetensors", state);
    fs::remove_file(workspace.path("run").join(ADAPTER)).unwrap();
    workspace.train(&format!("{settings} --resume train.gradient_checkpointing=false"));
    assert_same_run(&workspace, "run", "unbroken");
    // A finished run has nothing left to do.
    workspace.train(&format!("{settings} --resume"));
    assert_same_run(&workspace, "run", "unbroken");
}

#[test]
fn a_checkpoint_of_format_1_resumes() {
    let workspace = Workspace::new();
    let settings = "lora.r=48 lora.target_modules=[\"model.layers.0.mlp.up_proj\"] lora.lora_dropout=0.1 \
                    model.compute_dtype=f32 train.max_steps=6 train.save_steps=3";
    workspace.train(&format!("{settings} train.output_dir=unbroken"));
    workspace.copy_fixture("checkpoints/format-1", "run/checkpoint-3");
    workspace.train(&format!("{settings} --resume"));
    let (resumed, unbroken) = (workspace.metrics("run"), workspace.metrics("unbroken"));
    assert_eq!(resumed.len(), 3);
    // The fixture may come from another kind of processor, which rounds differently.
    for (resumed, unbroken) in resumed.iter().zip(&unbroken[3..]) {
        assert_close(resumed["loss"].as_f64().unwrap(), unbroken["loss"].as_f64().unwrap(), 1e-4);
        assert_eq!(resumed["tokens"], unbroken["tokens"]);
    }
}

#[test]
fn only_the_newest_checkpoints_are_kept() {
    let workspace = Workspace::new();
    workspace.train("train.max_steps=11 train.save_steps=2 train.save_total_limit=3");
    assert_eq!(workspace.checkpoints("run"), [8, 10, 11]);
    workspace.train("train.max_steps=9 train.save_strategy=epoch --overwrite");
    assert_eq!(workspace.checkpoints("run"), [4, 8, 9]);
}

#[test]
fn a_folder_is_changed_only_when_asked_and_then_only_its_run() {
    let workspace = Workspace::new();
    workspace.train("");
    workspace.write("run/notes.txt", "mine");
    workspace.write("docs/README.md", "mine");
    let before = (workspace.read("run/checkpoint-4/state.json"), workspace.metrics("run"));
    let refusal =
        |more: &str| format!("$ {more}\n{}", workspace.refuses(&format!("train --adapter lora.toml {more}")));
    let mut messages = [
        "",
        "--overwrite lora.target_modules=[\"nothing\"]",
        "--overwrite lora.init_from=run/checkpoint-4",
        "--overwrite train.output_dir=docs",
        "--overwrite train.output_dir=llama",
        "--resume train.learning_rate=1e-3 data.max_length=40 train.gradient_accumulation_steps=2",
        "--resume train.max_steps=3",
    ]
    .map(refusal)
    .to_vec();
    workspace.edit_json("llama/config.json", "rms_norm_eps", 1e-3.into());
    messages.push(refusal("--resume"));
    assert_eq!((workspace.read("run/checkpoint-4/state.json"), workspace.metrics("run")), before);
    workspace.edit_json("run/checkpoint-4/state.json", "format_version", 99.into());
    messages.push(refusal("--resume"));
    let lock = fs::File::open(workspace.path("run/metrics.jsonl")).unwrap();
    lock.lock().unwrap();
    messages.push(refusal("--overwrite"));
    lock.unlock().unwrap();
    insta::assert_snapshot!(messages.join("\n"));

    workspace.train("train.overwrite_output_dir=true train.max_steps=2");
    assert_eq!((workspace.checkpoints("run"), workspace.metrics("run").len()), (vec![2], 2));
    assert_eq!(workspace.read("run/notes.txt"), b"mine");
}

#[test]
fn divergence_stops_the_run_and_keeps_the_last_good_checkpoint() {
    let workspace = Workspace::new();
    let mut command = workspace.command(
        "train --adapter lora.toml train.learning_rate=1e30 train.warmup_steps=1 train.save_steps=1",
    );
    let message = workspace.fails(1, &mut command);
    assert!(
        message.starts_with("error: step 3 has the loss NaN") && message.contains("rows.jsonl:"),
        "{message}"
    );
    assert_eq!(workspace.checkpoints("run"), [1, 2]);
    assert!(!workspace.path("run").join(ADAPTER).exists());
}
