//! Pushing to a repository that exists.

use super::mock::Mock;
use super::{REPO, with_adapter};
use crate::workspace::log_of;

#[test]
fn visibility_must_be_what_the_command_says_and_is_never_changed() {
    let mock = Mock::start();
    let workspace = with_adapter();
    mock.create(REPO, false, &[]);
    assert!(mock.push_fails(&workspace, 2, "theirs").contains("me/tuned is public"));
    mock.create(REPO, true, &[]);
    assert!(mock.push_fails(&workspace, 2, "theirs --public").contains("me/tuned is private"));
    assert!(mock.hub.requests.lock().unwrap().iter().all(|request| request.method == "GET"));

    mock.state().repositories.clear();
    mock.state().creates_only_public = true;
    assert!(mock.push_fails(&workspace, 2, "theirs").contains("me/tuned is public"));
    assert_eq!(mock.names(), [".gitattributes"]);
    assert!(mock.storage.requests.lock().unwrap().is_empty());

    mock.state().repositories.clear();
    mock.state().creates_only_public = false;
    assert!(mock.push(&workspace, "theirs --public").contains("to the public repository"));
    assert!(!mock.repository(REPO).is_private);
}

#[test]
fn an_earlier_models_files_are_removed_and_the_users_own_stay() {
    let mock = Mock::start();
    let workspace = with_adapter();
    let stale = [
        "adapter_config.json",
        "base.json",
        "model-00001-of-00002.safetensors",
        "model.safetensors.index.json",
    ];
    let own = ["LICENSE", "README.md", "model-best.safetensors", "old/adapter_config.json", "q4.gguf"];
    mock.create(REPO, true, &[&stale[..], &own].concat());
    let printed = mock.push(&workspace, "llama");
    assert!(printed.contains(&format!("removed an earlier model's {};", stale.join(", "))), "{printed}");
    assert_eq!(mock.repository(REPO).commits.len(), 2);
    let files = mock.files(REPO);
    assert!(stale.iter().all(|name| !files.contains_key(*name)));
    assert!(own.iter().all(|name| files[*name] == b"theirs"));

    // This adapter has no tokenizer, so the repository's stays.
    mock.push(&workspace, "theirs");
    let files = mock.files(REPO);
    assert!(!files.contains_key("config.json") && !files.contains_key("model.safetensors"));
    assert!(files.contains_key("tokenizer.json") && files.contains_key("adapter_config.json"));
}

#[test]
fn a_card_that_was_edited_on_the_hub_stays() {
    let mock = Mock::start();
    let workspace = with_adapter();
    mock.push(&workspace, "theirs");
    let edited = [b"Mine. ", &mock.files(REPO)["README.md"][..]].concat();
    mock.state().repositories.get_mut(REPO).unwrap().commits[1].insert("README.md".into(), edited.clone());
    let log = log_of(&mut mock.command(&workspace, "push --from llama me/tuned"));
    assert!(log.contains("keeps its own README.md"), "{log}");
    assert_eq!(mock.files(REPO)["README.md"], edited);
}
