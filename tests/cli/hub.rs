//! Downloads, against a server on the loopback address that answers as the Hub does.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, Mutex};

use crate::workspace::{ADAPTER, Workspace, fixture, succeeds};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const TOKEN: &str = "hf_not_a_real_token";
/// A transfer breaks off after this many bytes, which is less than a shard.
const BYTES_A_TRANSFER: usize = 40_000;

/// Serves the mistral fixture as `owner/model`, to holders of the token.
struct Hub {
    endpoint: String,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Hub {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub =
            Self { endpoint: format!("http://{}", listener.local_addr().unwrap()), requests: Arc::default() };
        let requests = hub.requests.clone();
        std::thread::spawn(move || listener.incoming().for_each(|stream| answer(stream.unwrap(), &requests)));
        hub
    }

    fn train(&self, workspace: &Workspace, more: &str) -> Command {
        let mut command = workspace.command(&format!("train --adapter lora.toml --overwrite {more}"));
        command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &self.endpoint).env("HF_TOKEN", TOKEN);
        command
    }
}

fn answer(mut stream: TcpStream, requests: &Mutex<Vec<String>>) {
    let lines: Vec<String> =
        BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    requests.lock().unwrap().push(lines[0].clone());
    let (method, path) = lines[0].trim_end_matches(" HTTP/1.1").split_once(' ').unwrap();
    let name = path.rsplit('/').next().unwrap();
    let start =
        lines.iter().find_map(|line| line.strip_prefix("Range: bytes=")?.trim_end_matches('-').parse().ok());
    let mut body = Vec::new();
    let head = match std::fs::read(fixture("mistral").join(name)) {
        _ if path.starts_with("/silent/") => return,
        _ if path.starts_with("/owner/renamed/") => {
            format!("307 Moved\r\nLocation: {}", path.replace("renamed", "model"))
        }
        _ if path.starts_with("/owner/busy/") => "429 Busy".to_owned(),
        _ if !path.starts_with("/owner/model/") => "404 No\r\nX-Error-Code: RepoNotFound".to_owned(),
        _ if !lines.contains(&format!("Authorization: Bearer {TOKEN}")) => {
            "401 No\r\nX-Error-Code: GatedRepo".to_owned()
        }
        _ if !path.contains("/main/") && !path.contains(COMMIT) => {
            "404 No\r\nX-Error-Code: RevisionNotFound".to_owned()
        }
        Err(_) => "404 No\r\nX-Error-Code: EntryNotFound".to_owned(),
        Ok(file) => {
            let rest = &file[start.unwrap_or(0)..];
            body.extend(rest.iter().take(if method == "GET" { BYTES_A_TRANSFER } else { 0 }));
            let (status, etag) = (if start.is_some() { 206 } else { 200 }, name.replace(['.', '_'], "-"));
            format!(
                "{status} OK\r\nETag: \"{etag}\"\r\nX-Repo-Commit: {COMMIT}\r\nContent-Length: {}",
                rest.len()
            )
        }
    };
    stream
        .write_all(&[format!("HTTP/1.1 {head}\r\nConnection: close\r\n\r\n").as_bytes(), &body].concat())
        .ok();
}

#[test]
fn a_model_is_downloaded_once_into_the_cache_that_python_uses() {
    let (workspace, hub) = (Workspace::new(), Hub::start());
    succeeds(&mut hub.train(&workspace, "model.name_or_path=owner/model"));
    assert_eq!(workspace.read("hf/hub/models--owner--model/refs/main"), COMMIT.as_bytes());
    let shard = "model-00001-of-00002.safetensors";
    let cached = workspace.read(&format!("hf/hub/models--owner--model/snapshots/{COMMIT}/{shard}"));
    assert!(
        cached.len() > BYTES_A_TRANSFER && cached == std::fs::read(fixture("mistral").join(shard)).unwrap()
    );
    assert_eq!(workspace.json("run/adapter_config.json")["revision"], COMMIT);

    hub.requests.lock().unwrap().clear();
    succeeds(&mut hub.train(&workspace, "model.name_or_path=owner/model"));
    assert_eq!(*hub.requests.lock().unwrap(), [""; 0]);

    // Offline, a file that Python never looked for counts as absent.
    std::fs::remove_dir_all(workspace.path("hf/hub/models--owner--model/.no_exist")).unwrap();
    workspace.train("model.name_or_path=owner/model train.output_dir=offline");
    workspace.copy_fixture("mistral", "mistral");
    workspace.train("model.name_or_path=mistral train.output_dir=local");
    assert!(workspace.read(&format!("offline/{ADAPTER}")) == workspace.read(&format!("local/{ADAPTER}")));
    assert_eq!(
        workspace.eval_loss("--from offline model.name_or_path=mistral"),
        workspace.eval_loss("--from offline")
    );
}

#[test]
fn a_file_that_cannot_be_asked_for_is_not_taken_as_absent() {
    let (workspace, hub) = (Workspace::new(), Hub::start());
    let model = "model.name_or_path=owner/model";
    succeeds(&mut hub.train(&workspace, model));
    let cached = |name: &str| workspace.path("hf/hub/models--owner--model").join(name);
    std::fs::remove_dir_all(cached(".no_exist")).unwrap();
    let offline = || workspace.command(&format!("preview --adapter lora.toml {model}"));
    let cut_off = || {
        let mut command = offline();
        command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", format!("{}/silent", hub.endpoint));
        command
    };
    for (mut command, warns) in [(offline(), false), (cut_off(), true)] {
        let output = command.output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success(), "{log}");
        assert_eq!(log.contains("warning: going on without chat_template.jinja"), warns, "{log}");
    }

    std::fs::remove_file(cached(&format!("snapshots/{COMMIT}/tokenizer_config.json"))).unwrap();
    assert!(workspace.fails(2, &mut offline()).contains("tokenizer_config.json of owner/model is not in"));
    assert!(workspace.fails(1, &mut cut_off()).contains("cannot download tokenizer_config.json"));
    workspace.write(&format!("hf/hub/models--owner--model/.no_exist/{COMMIT}/tokenizer_config.json"), "");
    succeeds(&mut offline());
}

#[test]
fn a_renamed_model_is_followed() {
    let (workspace, hub) = (Workspace::new(), Hub::start());
    succeeds(&mut hub.train(&workspace, "model.name_or_path=owner/renamed"));
    assert_eq!(workspace.json("run/summary.json")["steps"], 4);
}

#[test]
fn each_refusal_has_its_own_message() {
    let (workspace, hub) = (Workspace::new(), Hub::start());
    let messages = [
        workspace.fails(2, hub.train(&workspace, "model.name_or_path=owner/model").env_remove("HF_TOKEN")),
        workspace.fails(2, &mut hub.train(&workspace, "model.name_or_path=owner/absent")),
        workspace.fails(2, &mut hub.train(&workspace, "model.name_or_path=owner/model model.revision=v9")),
        workspace.fails(1, &mut hub.train(&workspace, "model.name_or_path=owner/busy")),
    ];
    insta::assert_snapshot!(messages.join("\n").replace(&hub.endpoint, "HUB"));
}
