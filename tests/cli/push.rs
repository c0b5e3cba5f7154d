//! `peft push`, against a mock of the Hub.

mod contents;
mod faults;
mod fetching;
mod mock;
mod repositories;
mod xet;

use self::mock::Mock;
use crate::workspace::{Workspace, succeeds};

const REPO: &str = "me/tuned";

/// A workspace with an adapter of PEFT's in `theirs`, which needs no training.
fn with_adapter() -> Workspace {
    let workspace = Workspace::new();
    workspace.copy_fixture("foreign/pattern", "theirs");
    workspace.edit_json("theirs/adapter_config.json", "base_model_name_or_path", "tiny/llama".into());
    workspace
}

impl Mock {
    /// `arguments` start with the value of `--from`.
    fn push(&self, workspace: &Workspace, arguments: &str) -> String {
        succeeds(&mut self.command(workspace, &format!("push {REPO} --from {arguments}")))
    }

    fn push_fails(&self, workspace: &Workspace, status: i32, arguments: &str) -> String {
        workspace.fails(status, &mut self.command(workspace, &format!("push {REPO} --from {arguments}")))
    }

    fn names(&self) -> Vec<String> {
        self.files(REPO).into_keys().collect()
    }

    fn download(&self, workspace: &Workspace, folder: &str) {
        for (name, contents) in self.files(REPO) {
            workspace.write(&format!("{folder}/{name}"), contents);
        }
    }
}

#[test]
#[ignore = "needs Python with huggingface_hub and PEFT"]
fn python_uploads_to_the_mock_and_loads_what_was_pushed() {
    let mock = Mock::start();
    let workspace = Workspace::new();
    let scripts = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts");
    let script = [&*format!("{scripts}/cpu-python"), &*format!("{scripts}/check_push.py")];
    let mut python = workspace.command_under(&script, "");
    let settings = mock.command(&workspace, "");
    for (name, value) in settings.get_envs() {
        match value {
            Some(value) => python.env(name, value),
            None => python.env_remove(name),
        };
    }
    let status = python.status().unwrap();
    for request in mock.hub.requests.lock().unwrap().iter().filter(|request| request.method == "POST") {
        println!("POST {}", request.path);
    }
    assert!(status.success());
}
