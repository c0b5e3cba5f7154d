//! Only what `peft` wrote is ever removed or replaced.

use std::fs;

use crate::stored::stored;
use crate::workspace::{ADAPTER, Workspace, log_of, succeeds};

const SWEEP: &str = "sweep --adapter lora.toml --ranks 2,4 data.eval=rows.jsonl";
/// A NaN in bf16.
const NAN: u16 = 0x7fc0;

/// Adds a line to a file, and returns its new contents.
fn edit(workspace: &Workspace, name: &str) -> Vec<u8> {
    let edited = [workspace.read(name), b"\n".to_vec()].concat();
    workspace.write(name, &edited);
    edited
}

/// The folder `run` has four steps, of the first release or of this one.
fn with_finished_run(is_old: bool) -> Workspace {
    if is_old {
        return stored();
    }
    let workspace = Workspace::new();
    workspace.train("");
    workspace
}

#[test]
fn another_trainers_folder_is_refused_whole_under_every_flag() {
    for files in [
        &["checkpoint-500/trainer_state.json", "checkpoint-500/config.json", "README.md"][..],
        &["checkpoint-500/adapter_config.json", "checkpoint-500/optimizer.pt"],
        &["adapter_config.json", ADAPTER],
        &["checkpoint-4"],
    ] {
        let workspace = Workspace::new();
        for name in files {
            workspace.write(&format!("run/{name}"), "{}");
        }
        let before = workspace.tree("run");
        for flag in ["", "--resume", "--overwrite"] {
            let message = workspace.refuses(&format!("train --adapter lora.toml {flag}"));
            assert!(message.contains("which `peft` did not write"), "{message}");
            assert!(!message.contains("--overwrite") && !message.contains("damaged"), "{message}");
            assert_eq!(workspace.tree("run"), before);
        }
    }
}

#[test]
fn what_the_user_puts_into_a_checkpoint_outlives_pruning_and_overwriting() {
    let workspace = Workspace::new();
    let settings = "train.save_steps=2 train.save_total_limit=2 train.lr_scheduler_type=constant";
    workspace.train(settings);
    workspace.run("merge --from run/checkpoint-2 --output run/checkpoint-2/merged");
    let merged = workspace.tree("run/checkpoint-2/merged");
    let mine = ["checkpoint-4/notes.txt", ".partial-results/a", "README.md.partial"];
    for name in mine {
        workspace.write(&format!("run/{name}"), "mine");
    }

    workspace.train(&format!("{settings} --resume train.max_steps=8"));
    assert!(!workspace.path("run/checkpoint-2").join(ADAPTER).exists());
    // The merged model is now the base too.
    let on_merged = format!("{settings} model.name_or_path=run/checkpoint-2/merged");
    workspace.train(&format!("{on_merged} --overwrite"));
    assert_eq!(workspace.checkpoints("run"), [2, 4]);
    let log = log_of(
        &mut workspace.command(&format!("train --adapter lora.toml {on_merged} --resume train.max_steps=5")),
    );
    assert!(log.contains("resuming run/checkpoint-4") && !log.contains("damaged"), "{log}");

    assert_eq!(workspace.tree("run/checkpoint-2/merged"), merged);
    for name in mine {
        assert_eq!(workspace.read(&format!("run/{name}")), b"mine");
    }
}

#[test]
fn a_sweep_that_is_overwritten_keeps_the_users_files_and_nothing_else_of_its_trials() {
    let workspace = Workspace::new();
    workspace.run(SWEEP);
    workspace.run("merge --from run/best --output run/best/merged");
    let best = format!("run/{}", fs::read_link(workspace.path("run/best")).unwrap().display());
    let merged = workspace.tree(&format!("{best}/merged"));
    let table = edit(&workspace, "run/results.csv");

    workspace.run("sweep --adapter lora.toml --ranks 8,16 data.eval=rows.jsonl --overwrite");
    let left: Vec<_> =
        workspace.tree(&best).into_keys().filter(|name| !name.starts_with("merged/")).collect();
    assert_eq!(left, ["peft-files.json"]);
    assert_ne!(workspace.path("run/1-r_2").exists(), workspace.path("run/2-r_4").exists());
    assert_eq!(workspace.read("run/results.kept.csv"), table);
    // The folder that stayed serves a trial of its name again.
    workspace.run(&format!("{SWEEP} --overwrite"));
    assert_eq!(workspace.tree(&format!("{best}/merged")), merged);
}

#[test]
fn resuming_a_finished_run_changes_nothing_and_says_that_no_step_remains() {
    let workspace = Workspace::new();
    workspace.train("");
    edit(&workspace, "run/README.md");
    let before = workspace.tree("run");
    let output = workspace.command("train --adapter lora.toml --resume").output().unwrap();
    assert!(output.status.success() && output.stdout.is_empty());
    assert!(String::from_utf8(output.stderr).unwrap().contains("no step remains"));
    assert_eq!(workspace.tree("run"), before);

    let template = edit(&workspace, "run/chat_template.jinja");
    let printed = workspace.train("--resume data.eval=rows.jsonl");
    assert_eq!(workspace.read("run/chat_template.jinja"), template);
    assert!(printed.starts_with("No step remains") && printed.contains("eval_loss"), "{printed}");
    assert_eq!(workspace.read("run/README.md"), before["README.md"]);
}

#[test]
fn every_edited_file_is_kept_when_a_run_goes_on_or_is_replaced() {
    for (is_old, recipe) in [(false, "lora.toml"), (true, "run.toml")] {
        for flags in ["--overwrite", "--resume train.max_steps=6 train.save_total_limit=1"] {
            let workspace = with_finished_run(is_old);
            let names =
                ["README.md", "recipe.toml", "adapter_config.json", "checkpoint-4/chat_template.jinja"];
            let [card, settings, config, template] =
                names.map(|name| edit(&workspace, &format!("run/{name}")));
            workspace.run(&format!("train --adapter {recipe} {flags}"));
            let files = workspace.tree("run");
            assert_eq!(files["README.md"], card);
            assert_eq!(files["recipe.kept.toml"], settings);
            assert_eq!(files["adapter_config.kept.json"], config);
            assert_eq!(files["checkpoint-4/chat_template.kept.jinja"], template);
            assert_eq!(files.keys().filter(|name| name.contains(".kept.")).count(), 3, "{recipe} {flags}");
        }
    }
}

#[test]
fn a_run_and_a_sweep_of_the_release_are_replaced_and_keep_only_the_users_files() {
    let workspace = stored();
    workspace.write("run/checkpoint-4/merged/config.json", "mine");
    workspace.run("train --adapter run.toml --overwrite train.max_steps=2");
    let left: Vec<_> = workspace.tree("run/checkpoint-4").into_keys().collect();
    assert_eq!(left, ["merged/config.json", "peft-files.json"]);
    assert!(!workspace.tree("run").keys().any(|name| name.contains(".kept.")));

    let trial = "sweep/1-r_2-learning_rate_0.001";
    workspace.write(&format!("{trial}/notes.txt"), "mine");
    workspace.run("sweep --adapter sweep.toml --overwrite --ranks 8 train.max_steps=2");
    assert_eq!(workspace.read(&format!("{trial}/notes.txt")), b"mine");
    assert!(!workspace.tree(trial).keys().any(|name| name.ends_with(".safetensors")));
}

#[test]
fn a_runs_recipe_means_that_run_and_its_data_from_any_folder() {
    for (is_old, rows) in [(false, "rows.jsonl"), (true, "train.jsonl")] {
        let workspace = with_finished_run(is_old);
        workspace.copy_folder("run", "copy");
        let original = workspace.tree("run");
        // This file has the name that the recipe gave, and other rows.
        workspace.write(&format!("elsewhere/{rows}"), r#"{"text": "other rows"}"#);
        for (recipe, steps) in [("../copy/recipe.toml", 5), ("../copy/checkpoint-4/recipe.toml", 6)] {
            let line = format!("train --adapter {recipe} --resume train.max_steps={steps}");
            succeeds(workspace.command(&line).current_dir(workspace.path("elsewhere")));
            assert_eq!(workspace.json("copy/summary.json")["steps"], steps);
        }
        assert_eq!(workspace.tree("run"), original);
        assert_eq!(workspace.tree("elsewhere").len(), 1);
    }
}

#[test]
fn a_folder_that_the_user_writes_into_a_runs_recipe_is_honoured() {
    let workspace = stored();
    let redirect = |run: &str, to: &str| {
        let mut recipe: toml::Table = workspace.text(&format!("{run}/recipe.toml")).parse().unwrap();
        recipe["train"]["output_dir"] = to.into();
        workspace.write(&format!("{run}/recipe.toml"), recipe.to_string());
    };
    redirect("run", "second");
    workspace.run("train --adapter run/recipe.toml train.save_strategy=no");
    // A copy outside the run still names that run, and not the default folder.
    workspace.write("copied.toml", workspace.read("second/recipe.toml"));
    assert!(workspace.refuses("train --adapter copied.toml").contains("second, which holds a run already"));

    redirect("second", "third");
    let before = workspace.tree("second");
    workspace.run("train --adapter second/recipe.toml --overwrite");
    assert!(workspace.read(&format!("third/{ADAPTER}")) == before[ADAPTER]);
    assert!(workspace.refuses("train --adapter second/recipe.toml --overwrite").contains("names another"));
    assert_eq!(workspace.tree("second"), before);
}

#[test]
fn a_copy_of_an_old_run_at_another_depth_finds_the_originals_data() {
    let workspace = stored();
    workspace.copy_folder("run", "deep/er/copy");
    workspace.write("deep/er/train.jsonl", r#"{"text": "other rows"}"#);
    workspace.run("train --adapter deep/er/copy/recipe.toml --resume train.max_steps=5");
}

#[test]
fn the_same_edit_in_every_copy_of_an_old_run_is_kept_and_an_unedited_card_is_not() {
    let workspace = stored();
    for name in ["README.md", "chat_template.jinja"] {
        edit(&workspace, &format!("run/{name}"));
        edit(&workspace, &format!("run/checkpoint-4/{name}"));
    }
    let before = workspace.tree("run");
    workspace.run("train --adapter run.toml --overwrite train.max_steps=2");
    assert_eq!(workspace.read("run/README.md"), before["README.md"]);
    assert_eq!(workspace.read("run/chat_template.kept.jinja"), before["chat_template.jinja"]);

    workspace.run("train --adapter stopped.toml --resume train.save_total_limit=1");
    assert!(!workspace.path("stopped/checkpoint-5").exists());
}

#[test]
fn a_sweep_stays_if_its_successor_would_lose_an_input_or_has_no_room() {
    let workspace = Workspace::new();
    workspace.run(SWEEP);
    workspace.run("merge --from run/best --output run/best/merged");
    let before = workspace.tree("run");
    for input in ["model.name_or_path=run/best/merged", "data.chat_template=run/1-r_2/chat_template.jinja"] {
        assert!(workspace.refuses(&format!("{SWEEP} --overwrite {input}")).contains("replace"), "{input}");
    }
    assert!(workspace.refuses("train --adapter lora.toml --overwrite").contains("holds a sweep"));
    let limited = ["sh", "-c", r#"ulimit -f 64; exec "$@""#, "sh"];
    let mut larger = workspace.command_under(&limited, "sweep --adapter lora.toml --ranks 32,64 --overwrite");
    assert!(workspace.fails(1, &mut larger).contains("has no room"));
    assert_eq!(workspace.tree("run"), before);
}

#[test]
fn a_base_with_a_nan_is_named_and_costs_no_earlier_run_or_sweep() {
    for command in ["train --adapter lora.toml", SWEEP] {
        let workspace = Workspace::new();
        workspace.run(command);
        let before = workspace.tree("run");
        for tensor in ["model.layers.1.mlp.up_proj.weight", "model.norm.weight", "model.embed_tokens.weight"]
        {
            workspace.copy_fixture("llama", "llama");
            workspace.set_weight("llama", tensor, NAN);
            let message = workspace.refuses(&format!("{command} --overwrite"));
            assert!(message.split_once("hint: ").unwrap().1.contains(tensor), "{message}");
            assert!(!message.contains("learning_rate"), "{message}");
            assert_eq!(workspace.tree("run"), before);
        }
    }
}

#[test]
fn the_old_run_stays_if_the_new_one_has_no_finite_step() {
    let workspace = Workspace::new();
    workspace.train("");
    let before = workspace.tree("run");
    // The start evaluates well, since B is zero. Only the gradient overflows.
    let message = workspace
        .fails(1, &mut workspace.command("train --adapter lora.toml --overwrite lora.lora_alpha=1e38"));
    assert!(message.starts_with("error: step 1 ") && !message.contains("learning_rate"), "{message}");
    assert_eq!(workspace.tree("run"), before);
}

#[cfg(unix)]
#[test]
fn too_little_disk_for_the_adapter_is_found_before_step_one() {
    let workspace = Workspace::new();
    let limited = ["sh", "-c", r#"ulimit -f 64; exec "$@""#, "sh"];
    let line = "train --adapter lora.toml lora.r=64 train.optim=adamw_torch train.save_strategy=no";
    let output = workspace.command_under(&limited, line).output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1), "{log}");
    assert!(log.contains("run has no room for the adapter") && !log.contains("step 1/"), "{log}");
    assert!(!workspace.path("run").exists());
}
