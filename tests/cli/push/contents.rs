//! Which files are sent, and what is taken out of them.

use std::collections::HashMap;

use safetensors::SafeTensors;
use serde_json::json;

use super::mock::Mock;
use super::{REPO, with_adapter};
use crate::server::TOKEN;
use crate::stored::stored;
use crate::workspace::{ADAPTER, Workspace, fixture};

#[track_caller]
fn assert_nowhere(mock: &Mock, secrets: &[&str]) {
    for (name, contents) in mock.files(REPO) {
        for secret in secrets {
            assert!(!String::from_utf8_lossy(&contents).contains(secret), "{name} has {secret}");
        }
    }
}

#[test]
fn a_run_and_its_merges_go_without_rows_or_paths_and_answer_as_before() {
    let mock = Mock::start();
    let workspace = Workspace::new();
    let private = workspace.path("").file_name().unwrap().to_str().unwrap().to_owned();
    let base = workspace.path("llama").display().to_string();
    workspace.edit_json("llama/config.json", "notes", json!({ "_name_or_path": base }));
    let turn = |role, content| json!({ "role": role, "content": content });
    let messages =
        [turn("system", "Be brief."), turn("user", "Who is PATIENT?"), turn("assistant", "PATIENT.")];
    workspace.write("rows.jsonl", json!({ "messages": messages }).to_string());
    workspace.train("data.eval=rows.jsonl model.quant=nf4 train.max_steps=1");
    assert!(workspace.text("run/sample_answers.json").contains("PATIENT"));
    workspace
        .write("run/README.md", workspace.text("run/README.md") + &format!("\n## Notes\n\nOn {base}.\n"));
    let before = workspace.tree("run");

    let printed = mock.push(&workspace, "run");
    let names = mock.names();
    assert_eq!(
        names.join(" "),
        ".gitattributes README.md adapter_config.json adapter_model.safetensors base.json chat_template.jinja \
         generation_config.json prompting.json tokenizer.json tokenizer_config.json"
    );
    assert!(names[1..].iter().all(|name| printed.contains(name)));
    assert!(printed.ends_with(&format!("to the private repository {}/{REPO}\n", mock.hub.endpoint)));
    let repository = mock.repository(REPO);
    assert!(repository.is_private);
    assert_eq!(repository.commits.len(), 2);
    assert_eq!(workspace.tree("run"), before);
    assert_nowhere(&mock, &["PATIENT", &private, "## Publishing"]);

    mock.download(&workspace, "got");
    assert_eq!(workspace.read(&format!("got/{ADAPTER}")), before[ADAPTER]);
    assert!(workspace.text("got/README.md").contains("## Notes\n\nOn llama.\n"));
    assert_eq!(workspace.json("got/prompting.json")["system"], "Be brief.");
    assert_eq!(workspace.eval_loss("--from got"), workspace.eval_loss("--from run"));

    // The weights have gone through Xet, which has not seen the user's token.
    assert_eq!(mock.stored.lock().unwrap().files.len(), 1);
    assert!(!format!("{:?}", mock.storage.requests.lock().unwrap()).contains(TOKEN));

    let checkpoint = workspace.run("push --from run/checkpoint-1 me/other --dry-run");
    let listed = Vec::from_iter(checkpoint.lines().map(|line| line.split(' ').next().unwrap()));
    assert_eq!(listed[..listed.len() - 1], names[1..]);

    workspace.run("merge --from run --output merged --no-verify");
    workspace.run("merge --from run --output gguf/a.gguf --no-verify");
    mock.push(&workspace, "merged");
    mock.push(&workspace, "gguf/a.gguf");
    assert_nowhere(&mock, &["PATIENT", &private]);
    mock.download(&workspace, "whole");
    assert_eq!(workspace.eval_loss("--from whole"), workspace.eval_loss("--from merged"));
    assert_eq!(workspace.read("whole/a.gguf"), workspace.read("gguf/a.gguf"));
    assert_eq!(workspace.read("whole/a.Modelfile"), workspace.read("gguf/Modelfile"));
    assert!(workspace.text("whole/README.md").contains("# A merged model"));
}

#[test]
fn a_run_of_the_first_release_keeps_its_quantization() {
    let mock = Mock::start();
    let workspace = stored();
    mock.push(&workspace, "run");
    mock.download(&workspace, "got");
    assert_eq!(workspace.json("got/base.json")["quant"], "nf4");
    let loss = |from: &str| workspace.eval_loss(&format!("--from {from} model.compute_dtype=f32"));
    assert_eq!(loss("got"), loss("run"));
}

#[test]
fn another_trainers_folder_loses_its_paths_its_notes_and_its_card() {
    let mock = Mock::start();
    let workspace = with_adapter();
    let commit = "1".repeat(40);
    let snapshot = format!("/home/SECRET/hub/models--tiny--llama/snapshots/{commit}/");
    workspace.edit_json("theirs/adapter_config.json", "base_model_name_or_path", snapshot.into());
    workspace.write("theirs/README.md", "datasets: SECRET.jsonl");
    workspace.write("theirs/training_args.bin", "SECRET");
    let kept = json!({ "sep_token": "/sep", "added_tokens_decoder": { "5": { "content": "/think" } } });
    workspace.write("theirs/tokenizer_config.json", kept.to_string());
    for (key, value) in
        [("vocab_file", "SECRET/vocab"), ("token", "hf_SECRET"), ("origin", r"C:\Users\SECRET")]
    {
        workspace.edit_json("theirs/tokenizer_config.json", key, value.into());
    }
    let original = workspace.read(&format!("theirs/{ADAPTER}"));
    let tensors = SafeTensors::deserialize(&original).unwrap();
    let notes = HashMap::from([("format".into(), "pt".into()), ("data".into(), "SECRET rows".into())]);
    workspace
        .write(&format!("theirs/{ADAPTER}"), safetensors::serialize(tensors.iter(), Some(notes)).unwrap());

    mock.push(&workspace, "theirs");
    assert_nowhere(&mock, &["SECRET"]);
    mock.download(&workspace, "got");
    assert_eq!(workspace.json("got/tokenizer_config.json"), kept);
    let mut config = workspace.json("theirs/adapter_config.json");
    config["base_model_name_or_path"] = "tiny/llama".into();
    config["revision"] = commit.into();
    assert_eq!(workspace.json("got/adapter_config.json"), config);
    assert!(workspace.text("got/README.md").starts_with("---\nbase_model: \"tiny/llama\"\n"));
    let sent = workspace.read(&format!("got/{ADAPTER}"));
    let (_, header) = SafeTensors::read_metadata(&sent).unwrap();
    assert_eq!(header.metadata(), &Some(HashMap::from([("format".into(), "pt".into())])));
    let sent = SafeTensors::deserialize(&sent).unwrap();
    assert!(tensors.iter().all(|(name, tensor)| sent.tensor(name).unwrap() == tensor));

    workspace.edit_json("theirs/adapter_config.json", "base_model_name_or_path", "../SECRET/llama/".into());
    mock.push(&workspace, "theirs");
    assert_nowhere(&mock, &["SECRET", "base_model:"]);
    mock.download(&workspace, "got");
    assert_eq!(workspace.json("got/adapter_config.json")["base_model_name_or_path"], "llama");
}

#[test]
fn a_gguf_file_loses_its_paths_and_goes_with_all_its_parts() {
    let mock = Mock::start();
    let workspace = Workspace::new();
    let file_with = |path: &str| {
        let text = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
        let counts = [0u64.to_le_bytes(), 1u64.to_le_bytes()].concat();
        let string_type = 8u32.to_le_bytes();
        [&b"GGUF\x03\0\0\0"[..], &counts, &text("quantize.imatrix.dataset"), &string_type, &text(path)]
            .concat()
    };
    workspace.write("a.gguf", file_with("SECRET/wiki.txt"));
    workspace.write("Modelfile", "FROM \"./other.gguf\"\n");
    mock.push(&workspace, "a.gguf");
    assert_eq!(mock.files(REPO)["a.gguf"], file_with("wiki.txt       "));

    workspace.copy_fixture("gguf", "split");
    mock.push(&workspace, "split/llama-00002-of-00002.gguf");
    let parts = ["llama-00001-of-00002.gguf", "llama-00002-of-00002.gguf"];
    assert_eq!(mock.names(), [".gitattributes", "README.md", "a.gguf", parts[0], parts[1]]);
    assert_eq!(mock.files(REPO)[parts[1]], std::fs::read(fixture("gguf").join(parts[1])).unwrap());
}

#[test]
fn a_model_goes_with_the_shards_that_its_index_names() {
    let workspace = Workspace::new();
    let listed = || workspace.run("push --from llama me/other --dry-run");
    std::fs::rename(workspace.path("llama/model.safetensors"), workspace.path("llama/a.safetensors"))
        .unwrap();
    workspace.write("llama/optimizer.safetensors", workspace.read("llama/a.safetensors"));
    let index = |shard: &str| {
        workspace
            .write("llama/model.safetensors.index.json", json!({ "weight_map": { "w": shard } }).to_string());
    };
    index("a.safetensors");
    assert!(listed().contains("\na.safetensors ") && listed().contains("index.json"));
    assert!(!listed().contains("optimizer"));
    for (shard, cause) in [("../rows.jsonl", "not a file beside it"), ("tokenizer.json", "not a safetensors")]
    {
        index(shard);
        assert!(workspace.refuses("push --from llama me/other --dry-run").contains(cause));
    }
}

#[cfg(unix)]
#[test]
fn links_are_followed_only_into_the_hubs_cache() {
    use std::os::unix::fs::symlink;

    let workspace = with_adapter();
    let snapshot = "hub/models--a--b/snapshots/1";
    workspace.copy_folder("theirs", snapshot);
    workspace.write("hub/models--a--b/blobs/2", "{}");
    symlink("../../blobs/2", workspace.path(&format!("{snapshot}/tokenizer.json"))).unwrap();
    assert!(workspace.run(&format!("push --from {snapshot} me/other --dry-run")).contains("tokenizer.json"));

    symlink("../rows.jsonl", workspace.path("theirs/tokenizer.json")).unwrap();
    let message = workspace.refuses("push --from theirs me/other --dry-run");
    assert!(message.contains("theirs/tokenizer.json is a link to rows.jsonl"), "{message}");
}

#[test]
fn a_sweep_stands_for_its_winner() {
    let workspace = with_adapter();
    workspace.copy_folder("theirs", "sweep/best");
    workspace.write("sweep/results.json", "{}");
    let listed = |from: &str| workspace.run(&format!("push --from {from} me/other --dry-run"));
    assert_eq!(listed("sweep"), listed("theirs"));
}
