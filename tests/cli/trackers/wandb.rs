//! Shell scripts in the place of Python and wandb's client.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::Value;

use super::{DIVERGING, EVALUATED, Point, assert_warns_once, expected, train, warnings};
use crate::workspace::{Workspace, log_of};

const LISTENING: &str = r#"echo 'a greeting'; : > heard
while read -r line; do printf '%s\n' "$line" >> heard; echo '{}'; done"#;

fn with_client(workspace: &Workspace, script: &str, more: &str) -> Command {
    workspace.write("bin/python3", format!("#!/bin/sh\n{script}\n"));
    fs::set_permissions(workspace.path("bin/python3"), fs::Permissions::from_mode(0o755)).unwrap();
    train(workspace, &format!("train.report_to=wandb {more}"))
}

/// The opening, the values and the ending.
fn heard(workspace: &Workspace) -> (Value, Vec<Point>, Value) {
    let text = String::from_utf8(workspace.read("heard")).unwrap();
    let lines: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let [opening, batches @ .., last] = &lines[..] else { panic!("{text}") };
    let mut points = Vec::new();
    for row in batches.iter().flat_map(|batch| batch["rows"].as_array().unwrap()) {
        let (step, values) = (row["step"].as_i64().unwrap(), row["values"].as_object().unwrap());
        points.extend(values.iter().map(|(name, value)| (step, name.clone(), value.as_f64().unwrap())));
    }
    (opening.clone(), points, last["ending"].clone())
}

#[test]
fn the_client_hears_the_recipe_the_values_and_the_ending_under_one_id_for_each_run() {
    let workspace = Workspace::new();
    log_of(with_client(&workspace, LISTENING, EVALUATED).env("WANDB_PROJECT", "cafe"));
    let (first, points, ending) = heard(&workspace);
    assert_eq!((points, ending), (expected(&workspace), "finished".into()));
    assert_eq!([&first["project"], &first["name"], &first["dir"]], ["cafe", "run", "run"]);
    assert_eq!(first["config"]["lora.r"], 4);

    let more = format!("{EVALUATED} --resume train.max_steps=6 train.run_name=longer");
    log_of(with_client(&workspace, LISTENING, &more).env("WANDB_NAME", "other"));
    let (resumed, points, _) = heard(&workspace);
    assert_eq!(
        (&resumed["id"], &resumed["name"], points),
        (&first["id"], &"longer".into(), expected(&workspace))
    );

    workspace.fails(1, &mut with_client(&workspace, LISTENING, &format!("--overwrite {DIVERGING}")));
    let (other, _, ending) = heard(&workspace);
    assert!(other["id"] != first["id"] && ending == "failed");
}

#[test]
fn a_client_that_is_missing_refuses_or_dies_warns_once_without_the_key() {
    let workspace = Workspace::new();
    let absent = r#"echo '{"fault": "absent"}'"#;
    for (script, cause) in [
        (absent, "wandb: its client is not installed: run `pip install wandb`"),
        (r#"echo "{\"fault\": \"lasting\", \"cause\": \"bad key $WANDB_API_KEY\"}""#, "wandb: bad key ***;"),
        (r#"echo '{"fault": "passing", "cause": "no network"}'"#, "wandb: no network;"),
        ("echo $WANDB_API_KEY >&2; read -r line; echo '{}'; exit 1", "wandb: its client has ended"),
    ] {
        let log =
            log_of(with_client(&workspace, script, "--overwrite").env("WANDB_API_KEY", "not-a-real-key"));
        assert_warns_once(&log, cause);
        assert!(!log.contains("not-a-real-key"), "{log}");
    }
    let log = log_of(&mut with_client(&workspace, absent, "--overwrite train.report_to=all"));
    assert!(warnings(&log).is_empty(), "{log}");
}

#[test]
fn a_client_that_hangs_is_ended() {
    let workspace = Workspace::new();
    let mut command = with_client(&workspace, "echo $$ > pid; PATH=/usr/bin:/bin exec sleep 600", "");
    assert_warns_once(&log_of(command.env("PEFT_TRACKER_WAIT", "2")), "wandb: not done 2 s after the run");
    let is_alive = format!("kill -0 {}", String::from_utf8(workspace.read("pid")).unwrap());
    assert!(!Command::new("sh").args(["-c", &is_alive]).output().unwrap().status.success());
}
