//! A Hub that takes uploads. It answers what `hf_api.py`, `_commit_api.py` and `lfs.py` of `huggingface_hub` ask.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::xet::{self, STORAGE_TOKEN};
use crate::server::{Answer, Hub, Request, bare, refusal, tree};
use crate::workspace::Workspace;

pub type Files = BTreeMap<String, Vec<u8>>;

#[derive(Clone)]
pub struct Repository {
    pub is_private: bool,
    /// The files of each commit. The Hub makes the first when it creates the repository.
    pub commits: Vec<Files>,
}

#[derive(Default)]
pub struct State {
    pub repositories: BTreeMap<String, Repository>,
    /// Answers for the next requests whose path has this text.
    pub faults: Vec<(&'static str, Answer)>,
    pub lacks_xet: bool,
    pub creates_only_public: bool,
}

pub struct Mock {
    pub hub: Hub,
    pub storage: Hub,
    pub stored: Arc<Mutex<xet::Stored>>,
    state: Arc<Mutex<State>>,
}

pub fn sha256(contents: &[u8]) -> String {
    Sha256::digest(contents).iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn json_answer(value: Value) -> Answer {
    ("200 OK\r\nContent-Type: application/json".into(), value.to_string().into())
}

pub fn error(status: u16, message: &str) -> Answer {
    (format!("{status} No\r\nX-Error-Message: {message}"), json!({ "error": message }).to_string().into())
}

impl Mock {
    pub fn start() -> Self {
        let (storage, stored) = xet::start();
        let state = Arc::<Mutex<State>>::default();
        let shared = state.clone();
        let files = stored.clone();
        let storage_url = storage.endpoint.clone();
        let hub = Hub::start(move |request| {
            shared.lock().unwrap().answer(request, &storage_url, &files.lock().unwrap())
        });
        Self { hub, storage, stored, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn create(&self, id: &str, is_private: bool, names: &[&str]) {
        let files = names.iter().map(|name| (name.to_string(), b"theirs".to_vec())).collect();
        self.state().repositories.insert(id.to_owned(), Repository { is_private, commits: vec![files] });
    }

    pub fn repository(&self, id: &str) -> Repository {
        self.state().repositories[id].clone()
    }

    pub fn files(&self, id: &str) -> Files {
        self.repository(id).commits.pop().unwrap()
    }

    pub fn command(&self, workspace: &Workspace, line: &str) -> Command {
        let mut command = self.hub.command(workspace, line);
        command.env("HF_XET_XORB_COMPRESSION_POLICY", "none").env("HF_HUB_DISABLE_TELEMETRY", "1");
        command
    }
}

impl State {
    fn answer(&mut self, request: &Request, storage_url: &str, stored: &xet::Stored) -> Answer {
        if let Some(index) = self.faults.iter().position(|(part, _)| request.path.contains(part)) {
            return self.faults.remove(index).1;
        }
        if !request.has_token {
            return error(401, "Invalid credentials in Authorization header");
        }
        let body: Value = serde_json::from_slice(&request.body).unwrap_or_default();
        let path = request.path.split('?').next().unwrap();
        match path {
            "/api/repos/create" => return self.create(request, &body),
            "/api/validate-yaml" => return json_answer(json!({ "errors": [], "warnings": [] })),
            _ => {}
        }
        let parts: Vec<&str> = path.strip_prefix("/api/models").unwrap_or(path).split('/').collect();
        let ["", owner, name, ref rest @ ..] = parts[..] else { return bare("404 No") };
        let id = format!("{owner}/{}", name.trim_end_matches(".git"));
        let Some(repository) = self.repositories.get_mut(&id) else { return refusal(404, "RepoNotFound") };
        let head = repository.head(&id);
        let files = repository.commits.last().unwrap();
        match (request.method.as_str(), rest) {
            ("GET", [] | ["revision", _]) => {
                let siblings = Vec::from_iter(files.keys().map(|name| json!({ "rfilename": name })));
                json_answer(
                    json!({ "id": id, "sha": head, "private": repository.is_private, "siblings": siblings }),
                )
            }
            ("GET", ["tree", _]) => tree(files.keys().map(String::as_str)),
            ("GET" | "HEAD", ["resolve", _, name @ ..]) => download(files.get(&name.join("/")), &head),
            ("POST", ["preupload", "main"]) => json_answer(
                json!({ "files": Vec::from_iter(body["files"].as_array().unwrap().iter().map(upload_mode)) }),
            ),
            ("POST", ["info", "lfs", "objects", "batch"]) => {
                let transfer = if self.lacks_xet { "basic" } else { "xet" };
                json_answer(json!({ "transfer": transfer, "objects": body["objects"] }))
            }
            ("GET", ["xet-write-token", "main"]) => {
                json_answer(json!({ "casUrl": storage_url, "accessToken": STORAGE_TOKEN, "exp": u32::MAX }))
            }
            ("POST", ["commit", "main"]) => repository.commit(&id, request, stored),
            _ => bare("404 No"),
        }
    }

    fn create(&mut self, request: &Request, body: &Value) -> Answer {
        let id = format!("{}/{}", body["organization"].as_str().unwrap(), body["name"].as_str().unwrap());
        if self.repositories.contains_key(&id) {
            let (_, body) = json_answer(json!({ "url": page(request, &id) }));
            return ("409 Conflict".into(), body);
        }
        // `huggingface_hub` sent the first key before it had the second.
        let asks_private = body["private"] == true || body["visibility"] == "private";
        let commits = vec![Files::from([(".gitattributes".to_owned(), Vec::new())])];
        self.repositories.insert(
            id.clone(),
            Repository { is_private: asks_private && !self.creates_only_public, commits },
        );
        json_answer(json!({ "url": page(request, &id) }))
    }
}

impl Repository {
    fn head(&self, id: &str) -> String {
        sha256(format!("{id} {}", self.commits.len()).as_bytes())[..40].to_owned()
    }

    /// The request has a line of JSON for the header, and one for each file.
    fn commit(&mut self, id: &str, request: &Request, stored: &xet::Stored) -> Answer {
        let mut files = self.commits.last().unwrap().clone();
        for line in str::from_utf8(&request.body).unwrap().lines() {
            let line: Value = serde_json::from_str(line).unwrap();
            let text = |key: &str| line["value"][key].as_str().unwrap_or_default();
            match line["key"].as_str().unwrap() {
                "header" if ["", &self.head(id)].contains(&text("parentCommit")) => {}
                "header" => return error(412, "A commit has happened since"),
                "file" if text("encoding") == "base64" => {
                    files.insert(text("path").to_owned(), BASE64_STANDARD.decode(text("content")).unwrap());
                }
                "lfsFile" if text("algo") == "sha256" => {
                    let contents =
                        stored.files.get(text("oid")).filter(|file| line["value"]["size"] == file.len());
                    let Some(contents) = contents else { return error(400, "An LFS pointer has no file") };
                    files.insert(text("path").to_owned(), contents.clone());
                }
                "deletedFile" if files.remove(text("path")).is_some() => {}
                _ => return error(400, "An operation is not valid"),
            }
        }
        self.commits.push(files);
        let head = self.head(id);
        json_answer(json!({ "commitOid": head, "commitUrl": format!("{}/commit/{head}", page(request, id)) }))
    }
}

fn page(request: &Request, id: &str) -> String {
    let host = request.headers.iter().find_map(|line| line.strip_prefix("Host: ")).unwrap();
    format!("http://{host}/{id}")
}

fn upload_mode(file: &Value) -> Value {
    let path = file["path"].as_str().unwrap();
    let is_large = [".safetensors", ".gguf", ".bin", ".model"].iter().any(|end| path.ends_with(end));
    json!({ "path": path, "uploadMode": if is_large { "lfs" } else { "regular" }, "shouldIgnore": false })
}

fn download(contents: Option<&Vec<u8>>, commit: &str) -> Answer {
    let Some(contents) = contents else {
        return bare(&format!("404 No\r\nX-Error-Code: EntryNotFound\r\nX-Repo-Commit: {commit}"));
    };
    let etag = sha256(contents);
    let length = contents.len();
    (
        format!("200 OK\r\nETag: \"{etag}\"\r\nX-Repo-Commit: {commit}\r\nContent-Length: {length}"),
        contents.clone(),
    )
}
