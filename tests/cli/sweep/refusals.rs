//! Bad input is found before any trial starts, and costs nothing.

use serde_json::json;

use super::*;
use crate::workspace::log_of;

fn messages(workspace: &Workspace, lines: &[&str]) -> String {
    lines
        .iter()
        .map(|line| format!("$ {line}\n{}\n", workspace.refuses(&format!("{SWEEP} {line}"))))
        .collect()
}

#[test]
fn grids() {
    let workspace = Workspace::new();
    workspace.write("twice.toml", "[sweep]\nranks = [2]\ngrid = { lora.r = [4] }\n");
    let eleven = "1,2,3,4,5,6,7,8,9,10,11";
    insta::assert_snapshot!(messages(
        &workspace,
        &[
            "",
            "--ranks 4,0",
            "--ranks 4,4",
            "--ranks 4 --grid=lora.r=8",
            "--config twice.toml",
            "--grid=train.seed",
            "--grid=train.seed=1,,2",
            "--grid=train.lr=1e-4,1e-3",
            "--grid=train.learning_rate=1e-4,fast",
            "--grid=train.output_dir=a,b",
            "--grid=data.train=rows.jsonl,absent.jsonl",
            r#"--grid=lora.target_modules=["q_proj","v_proj"],["w_proj"]"#,
            "--grid=train.seed=1,2 --alpha fixed",
            "--ranks 2,4 --grid=lora.lora_alpha=8,16 --alpha ratio",
            &format!("--ranks {eleven} --grid=train.seed={eleven} --grid=train.max_steps={eleven}"),
            "sweep.ranks=4",
            "sweep.rank=[4]",
            "--ranks 2,4 sweep.prune=often",
            "--ranks 2,4 train.eval_strategy=no",
            "--ranks 2,4 train.metric_for_best_model=f1",
            "--ranks 2,4 --devices tpu",
            "--ranks 2,4 --devices cpu,cpu:0",
            "--ranks 2,4 --devices cpu:0,cpu:1 train.data_parallel=2",
        ]
    ));
    assert!(!workspace.path("run").exists());
}

#[test]
fn an_absent_gpu_is_blamed_on_the_key_that_names_it() {
    let message = Workspace::new().refuses(&format!("{SWEEP} --ranks 2,4 --devices cuda:99"));
    assert!(message.starts_with("error: `sweep.devices` has cuda:99, but "), "{message}");
}

#[test]
fn folders() {
    let workspace = Workspace::new();
    log_of(&mut sweep(&workspace, "--ranks 2,4"));
    workspace.write("run/notes.txt", "mine");
    workspace.write("mine/results.csv", "mine");
    workspace.write("more.jsonl", workspace.read("rows.jsonl").repeat(2));
    let results = workspace.read("run/results.csv");
    let mut all = messages(
        &workspace,
        &[
            "--ranks 2,4",
            "--ranks 2,8 --resume",
            "--ranks 2,4 --resume --prune train.seed=1",
            "--ranks 2,4 --resume data.train=more.jsonl",
            "--ranks 2,0 --overwrite",
            "--grid=train.seed=1,2 --overwrite lora.init_from=run/2-r_4",
            "--ranks 2,4 --overwrite train.output_dir=mine",
            "--ranks 2,4 --overwrite train.output_dir=run/1-r_2",
            "--ranks 2,4 --overwrite train.output_dir=llama",
            "--ranks 2,4 train.output_dir=rows.jsonl/run",
        ],
    );
    let charter = workspace.read("run/sweep.json");
    let mut trials = workspace.json("run/sweep.json")["trials"].take();
    trials[0]["name"] = json!("../mine");
    for (key, value) in [("format_version", json!(3)), ("trials", trials)] {
        workspace.edit_json("run/sweep.json", key, value);
        all += &messages(&workspace, &["--ranks 2,4 --overwrite"]);
        workspace.write("run/sweep.json", &charter);
    }
    insta::assert_snapshot!(all);
    assert_eq!(workspace.read("run/results.csv"), results);

    log_of(&mut sweep(&workspace, "--ranks 8 --overwrite"));
    assert_eq!([workspace.read("run/notes.txt"), workspace.read("mine/results.csv")], [b"mine"; 2]);
}
