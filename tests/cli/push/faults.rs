//! Bad input, and a Hub that refuses or fails.

use serde_json::json;

use super::mock::{Mock, error};
use super::{REPO, with_adapter};
use crate::server::{TOKEN, bare, with_header};
use crate::workspace::ADAPTER;

#[test]
fn bad_input_is_refused_before_any_request() {
    let mock = Mock::start();
    let workspace = with_adapter();
    workspace.copy_folder("theirs", "unfinished/checkpoint-3");
    workspace.copy_folder("theirs", "cut");
    let weights = workspace.read(&format!("cut/{ADAPTER}"));
    workspace.write(&format!("cut/{ADAPTER}"), &weights[..weights.len() - 1]);
    workspace.write("gguf/a.gguf", "");
    let refuses = |line: &str| workspace.fails(2, &mut mock.command(&workspace, &format!("push {line}")));
    for id in ["tuned", "a/b/c", "me/a--b", "me/a.git", "me/a.", "me/../x", "https://hf.co/a/b"] {
        assert!(refuses(&format!("--from theirs {id}")).contains("is not the id of a repository"), "{id}");
    }
    for (line, cause) in [
        ("--from nowhere me/tuned", "cannot read nowhere"),
        ("--from rows.jsonl me/tuned", "neither a folder nor a .gguf file"),
        ("--from unfinished me/tuned", "checkpoint-3"),
        ("--from cut me/tuned", "its header describes"),
        ("--from gguf me/tuned", "a folder of GGUF files"),
        ("--from theirs tiny/llama", "the adapter's own base model"),
    ] {
        assert!(refuses(line).contains(cause), "{line}");
    }
    let push = || mock.command(&workspace, "push --from theirs me/tuned");
    assert!(workspace.fails(2, push().env_remove("HF_TOKEN")).contains("needs a token"));
    assert!(workspace.fails(2, push().env("HF_HUB_OFFLINE", "1")).contains("unset HF_HUB_OFFLINE"));
    assert!(mock.push(&workspace, "theirs --dry-run").contains("would push the adapter"));
    assert!(mock.hub.requests.lock().unwrap().is_empty());
}

#[test]
fn each_refusal_has_its_remedy_and_no_token() {
    let mock = Mock::start();
    let workspace = with_adapter();
    let wrong_token =
        workspace.fails(2, mock.command(&workspace, "push --from theirs me/tuned").env("HF_TOKEN", "old"));
    assert!(wrong_token.contains("the Hub refuses your token"), "{wrong_token}");
    let busy = with_header(error(429, "Busy"), "Retry-After: 290");
    let down = with_header(error(503, "Down"), "Retry-After: 0");
    for (path, answers, status, remedy) in [
        (
            "/repos/create",
            vec![error(403, &format!("{TOKEN} may only read"))],
            2,
            "a token with write access",
        ),
        ("/preupload/", vec![error(403, "Forbidden")], 2, "a token with write access"),
        ("/preupload/", vec![busy], 1, "try again in 290 s"),
        ("/preupload/", vec![down; 8], 1, "status 503 (Down)"),
        ("/commit/", vec![error(413, "Too large")], 1, "too large for the Hub"),
        ("/commit/", vec![error(400, "Invalid metadata in README.md")], 1, "Invalid metadata"),
        ("/commit/", vec![error(412, "Moved on")], 1, "another commit meanwhile"),
    ] {
        mock.state().faults = answers.into_iter().map(|answer| (path, answer)).collect();
        let message = mock.push_fails(&workspace, status, "theirs");
        assert!(message.contains(remedy) && !message.contains(TOKEN), "{message}");
    }
    assert_eq!(mock.repository(REPO).commits.len(), 1);
}

#[test]
fn a_lost_connection_is_tried_again_and_gives_one_commit() {
    let mock = Mock::start();
    let workspace = with_adapter();
    mock.state().faults.push(("/commit/", bare("")));
    workspace.write("hf/token", format!("{TOKEN}\n"));
    let mut push = mock.command(&workspace, "push --from theirs me/tuned");
    assert!(crate::workspace::log_of(push.env_remove("HF_TOKEN")).contains("trying again"));
    assert_eq!(mock.repository(REPO).commits.len(), 2);
    let requests = mock.hub.requests.lock().unwrap();
    assert!(String::from_utf8_lossy(&requests.last().unwrap().body).contains("parentCommit"));
}

#[test]
fn without_xet_only_small_weights_are_sent() {
    let mock = Mock::start();
    let workspace = with_adapter();
    let mut disabled = mock.command(&workspace, "push --from theirs me/tuned");
    assert!(workspace.fails(2, disabled.env("HF_HUB_DISABLE_XET", "1")).contains("unset HF_HUB_DISABLE_XET"));
    assert!(mock.storage.requests.lock().unwrap().is_empty());

    mock.stored.lock().unwrap().is_refusing = true;
    assert!(mock.push_fails(&workspace, 1, "theirs").contains("Xet storage has failed"));

    mock.state().lacks_xet = true;
    mock.push(&workspace, "theirs");
    assert_eq!(mock.files(REPO)[ADAPTER], workspace.read(&format!("theirs/{ADAPTER}")));

    let size: u64 = (64 << 20) + 1;
    let header = json!({ "w": { "dtype": "U8", "shape": [size], "data_offsets": [0, size] } }).to_string();
    let name = format!("theirs/{ADAPTER}");
    workspace.write(&name, [&header.len().to_le_bytes(), header.as_bytes()].concat());
    let file = std::fs::File::options().write(true).open(workspace.path(&name)).unwrap();
    file.set_len(8 + header.len() as u64 + size).unwrap();
    assert!(mock.push_fails(&workspace, 1, "theirs").contains("offers no Xet storage"));
}
