//! Whatever goes wrong with a request, the run is the clean run, or it stops.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, thread};

use serde_json::{Value, json};
use sha1::Sha1;
use sha2::{Digest, Sha256};

use crate::server::{Answer, COMMIT, Hub, Request, bare, refusal, tree, with_header};
use crate::workspace::{Workspace, fixture, succeeds};

/// The commands mostly wait, between their attempts.
const THREADS: usize = 6;
const MODEL: &str = "/owner/model/resolve/";
const DATA_SET: &str = "/datasets/owner/set/resolve/";
/// Their names do not tell how many there are.
const SHARDS: [&str; 2] = ["data/part-0.jsonl", "data/part-1.jsonl"];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Server {
    Hub,
    /// It gives no reason for a 404.
    Mirror,
    /// Nor does it list a model's files.
    MirrorOfFiles,
}

fn model_file(name: &str) -> Option<Vec<u8>> {
    let mut settings: Value =
        serde_json::from_slice(&fs::read(fixture("mistral/tokenizer_config.json")).unwrap()).unwrap();
    // As transformers saves a model today, the template has a file of its own.
    let template = settings.as_object_mut().unwrap().remove("chat_template").unwrap();
    match name {
        "chat_template.jinja" => Some(template.as_str().unwrap().into()),
        "tokenizer_config.json" => Some(settings.to_string().into()),
        _ => fs::read(fixture("mistral").join(name)).ok(),
    }
}

fn shard(name: &str) -> Option<Vec<u8>> {
    let index = SHARDS.iter().position(|shard| *shard == name)?;
    let turns = json!([
        { "role": "user", "content": format!("tea for {index}") },
        { "role": "assistant", "content": "hot tea" },
    ]);
    Some(format!("{}\n", json!({ "messages": turns })).into())
}

fn hex(digest: &[u8]) -> String {
    digest.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn contents(request: &Request, file: &[u8]) -> Answer {
    let rest = &file[request.start.unwrap_or(0)..];
    let status = if request.start.is_some() { 206 } else { 200 };
    (format!("{status} OK\r\nContent-Length: {}", rest.len()), rest.to_vec())
}

/// Weights lie in the large storage under their SHA-256, and other files in Git under their id.
fn file(request: &Request, name: &str, file: &[u8]) -> Answer {
    let answer = if name.ends_with(".safetensors") {
        let linked =
            format!("X-Linked-ETag: \"{}\"\r\nX-Linked-Size: {}", hex(&Sha256::digest(file)), file.len());
        bare(&format!("302 Found\r\nLocation: /storage/{name}\r\n{linked}"))
    } else {
        let id = Sha1::digest([format!("blob {}\0", file.len()).as_bytes(), file].concat());
        with_header(contents(request, file), &format!("ETag: \"{}\"", hex(&id)))
    };
    with_header(answer, &format!("X-Repo-Commit: {COMMIT}"))
}

fn healthy(server: Server, request: &Request) -> Answer {
    let path = request.path.trim_start_matches("/moved");
    if path.starts_with("/api/datasets/owner/set/revision/") {
        let card = json!({ "configs": [{ "config_name": "default", "data_files": "data/part-*.jsonl" }] });
        let mut info = json!({ "id": "owner/set", "sha": COMMIT, "cardData": card });
        if server == Server::Hub {
            info["siblings"] = SHARDS.map(|name| json!({ "rfilename": name })).into();
        }
        return ("200 OK".into(), info.to_string().into());
    }
    if path.starts_with("/api/datasets/owner/set/tree/") {
        return tree(SHARDS);
    }
    if path.starts_with("/api/models/owner/model/tree/") && server != Server::MirrorOfFiles {
        let names: Vec<_> =
            fs::read_dir(fixture("mistral")).unwrap().map(|file| file.unwrap().file_name()).collect();
        return tree(names.iter().map(|name| name.to_str().unwrap()).chain(["chat_template.jinja"]));
    }
    if let Some(name) = path.strip_prefix("/storage/") {
        return contents(request, &model_file(name).unwrap());
    }
    let rest = path.strip_prefix(MODEL).or(path.strip_prefix(DATA_SET));
    let Some(("main" | COMMIT, name)) = rest.and_then(|rest| rest.split_once('/')) else {
        return bare("404 No");
    };
    match if path.starts_with(MODEL) { model_file(name) } else { shard(name) } {
        Some(found) => file(request, name, &found),
        None if server == Server::Hub => refusal(404, "EntryNotFound"),
        None => bare("404 No"),
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Dropped,
    Cut,
    Paged,
    /// Only the first page comes, with no link to the next.
    PageLost,
    Redirected,
    Corrupted,
    Bare404,
    Status500,
    LoginPage,
}

impl Fault {
    const ALL: [Self; 9] = [
        Self::Dropped,
        Self::Cut,
        Self::Paged,
        Self::PageLost,
        Self::Redirected,
        Self::Corrupted,
        Self::Bare404,
        Self::Status500,
        Self::LoginPage,
    ];

    fn can_strike(self, request: &Request) -> bool {
        match self {
            Self::Cut => request.method == "GET",
            Self::Paged | Self::PageLost => request.path.contains("/tree/"),
            _ => true,
        }
    }

    /// A run must get over these, and not merely stop.
    fn is_harmless(self) -> bool {
        matches!(self, Self::Dropped | Self::Paged | Self::Redirected | Self::Status500)
    }

    fn strike(self, request: &Request, (head, body): Answer) -> Answer {
        match self {
            Self::Dropped => bare(""),
            Self::Cut => (head, body[..body.len() / 2].to_vec()),
            Self::Paged => {
                with_header(page((head, body), 0), &format!("Link: <{}&page=1>; rel=\"next\"", request.path))
            }
            Self::PageLost => page((head, body), 0),
            Self::Redirected => bare(&format!("307 Moved\r\nLocation: /moved{}", request.path)),
            Self::Corrupted => corrupted(request, (head, body)),
            Self::Bare404 => bare("404 No"),
            Self::Status500 => bare("500 Oops"),
            Self::LoginPage => ("200 OK\r\nContent-Type: text/html".into(), "<html>Log in</html>".into()),
        }
    }
}

/// The first or the second half of a list.
fn page((head, body): Answer, index: usize) -> Answer {
    let Ok(entries) = serde_json::from_slice::<Vec<Value>>(&body) else { return (head, body) };
    let halves: Vec<_> = entries.chunks(entries.len().div_ceil(2)).collect();
    (head, json!(halves[index]).to_string().into())
}

/// Each change leaves an answer that is well formed.
fn corrupted(request: &Request, (head, mut body): Answer) -> Answer {
    if request.method == "HEAD" || body.is_empty() {
        return (head.replace(COMMIT, &COMMIT.replace('0', "1")), body);
    }
    if request.path.starts_with("/api/") {
        let text = String::from_utf8(body).unwrap();
        let changes = [("part-*", "part-1"), ("part-0", "pert-0"), ("chat_template", "chat_tenplate")];
        let (from, to) = changes.into_iter().find(|(from, _)| text.contains(from)).unwrap();
        return (head, text.replace(from, to).into());
    }
    let last_letter = body.iter().rposition(u8::is_ascii_lowercase).unwrap();
    body[last_letter] ^= 0x20;
    (head, body)
}

/// A fault of the request with this number, and if it `lasts`, of each repetition too.
#[derive(Clone, Debug)]
struct Case {
    index: usize,
    method: String,
    path: String,
    fault: Fault,
    lasts: bool,
}

fn faulty(server: Server, case: Case) -> Hub {
    let count = AtomicUsize::new(0);
    Hub::start(move |request| {
        let index = count.fetch_add(1, Ordering::Relaxed);
        let is_same = request.method == case.method && request.path == case.path;
        let answer = healthy(server, request);
        if request.path.ends_with("&page=1") {
            page(answer, 1)
        } else if is_same && (index == case.index || (case.lasts && index > case.index)) {
            case.fault.strike(request, answer)
        } else {
            answer
        }
    })
}

/// The files under `folder`, but for its locks.
fn files_in(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(folder).into_iter().flatten().map(Result::unwrap) {
        let name = PathBuf::from(entry.file_name());
        if entry.path().is_file() {
            files.insert(name, fs::read(entry.path()).unwrap());
        } else if name != Path::new(".locks") {
            files.extend(files_in(&entry.path()).into_iter().map(|(path, bytes)| (name.join(path), bytes)));
        }
    }
    files
}

/// A command whose requests go wrong in turn.
struct Scenario {
    server: Server,
    command: &'static str,
    /// What the cache holds at the start.
    cached: BTreeMap<PathBuf, Vec<u8>>,
}

impl Scenario {
    fn workspace(&self) -> Workspace {
        let workspace = Workspace::new();
        for (path, contents) in &self.cached {
            workspace.write(&format!("hf/{}", path.display()), contents);
        }
        workspace
    }

    /// What the command prints, or the message with which it stops. With no `hub`, it is offline.
    fn outcome(&self, workspace: &Workspace, hub: Option<&Hub>) -> Result<String, String> {
        let mut command = match hub {
            Some(hub) => hub.command(workspace, self.command),
            None => workspace.command(self.command),
        };
        let output = command.output().unwrap();
        if output.status.success() {
            return Ok(String::from_utf8(output.stdout).unwrap());
        }
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(matches!(output.status.code(), Some(1 | 2)) && output.stdout.is_empty(), "{message}");
        Err(message)
    }

    /// Tries every case that `is_chosen`, and returns what the clean run prints.
    fn check(&self, is_chosen: impl Fn(&Case) -> bool) -> String {
        let server = self.server;
        let hub = Hub::start(move |request| healthy(server, request));
        let clean = self.outcome(&self.workspace(), Some(&hub)).unwrap();
        let mut cases = Vec::new();
        for (index, request) in hub.requests.lock().unwrap().iter().enumerate() {
            for fault in Fault::ALL.into_iter().filter(|fault| fault.can_strike(request)) {
                let Request { method, path, .. } = request.clone();
                let case = Case { index, method, path, fault, lasts: false };
                if fault == Fault::Bare404 {
                    cases.push(Case { lasts: true, ..case.clone() });
                }
                cases.push(case);
            }
        }
        cases.retain(is_chosen);
        assert!(cases.len() > 10);

        let cases = Mutex::new(cases);
        let next_case = || cases.lock().unwrap().pop();
        let seen_caches = Mutex::new(BTreeSet::new());
        let check_case = |case: Case| {
            let workspace = self.workspace();
            match self.outcome(&workspace, Some(&faulty(server, case.clone()))) {
                Ok(printed) => assert_eq!(printed, clean, "{case:?}"),
                Err(message) => assert!(!case.fault.is_harmless(), "{case:?}: {message}"),
            }
            // Many faults leave the same cache, and what follows depends on that alone.
            let is_new = seen_caches.lock().unwrap().insert(files_in(&workspace.path("hf")));
            if is_new {
                if let Ok(printed) = self.outcome(&workspace, None) {
                    assert_eq!(printed, clean, "offline after {case:?}");
                }
                assert_eq!(self.outcome(&workspace, Some(&hub)).as_ref(), Ok(&clean), "after {case:?}");
            }
        };
        thread::scope(|scope| {
            for _ in 0..THREADS {
                scope.spawn(|| std::iter::from_fn(next_case).for_each(check_case));
            }
        });
        clean
    }
}

const PREVIEW: &str =
    "preview --adapter lora.toml --json model.name_or_path=owner/model data.train=owner/set";

/// What `command` prints for the same files in folders.
fn printed_without_the_hub(command: &str) -> String {
    let workspace = Workspace::new();
    workspace.copy_fixture("mistral", "owner/model");
    for name in SHARDS {
        workspace.write(&format!("owner/set/{name}"), shard(name).unwrap());
    }
    succeeds(&mut workspace.command(&command.replace("owner/set", "owner/set/data")))
}

#[test]
fn no_fault_of_the_hub_changes_the_rows_or_the_tokens() {
    let scenario = Scenario { server: Server::Hub, command: PREVIEW, cached: BTreeMap::new() };
    let clean = scenario.check(|_| true);
    assert_eq!(clean.lines().count(), SHARDS.len());
    assert_eq!(clean, printed_without_the_hub(PREVIEW));
}

#[test]
fn no_fault_of_a_mirror_changes_the_rows_or_the_tokens() {
    // A mirror differs from the Hub in its lists, and in what a 404 means.
    let is_about_absence = |case: &Case| case.fault == Fault::Bare404 && case.method == "HEAD";
    let mut scenario = Scenario { server: Server::Mirror, command: PREVIEW, cached: BTreeMap::new() };
    let clean = scenario.check(|case| case.path.contains("/tree/") || is_about_absence(case));
    assert_eq!(clean, printed_without_the_hub(PREVIEW));
    scenario.server = Server::MirrorOfFiles;
    assert_eq!(scenario.check(is_about_absence), clean);
}

#[test]
fn no_fault_of_the_hub_changes_the_weights() {
    let workspace = Workspace::new();
    succeeds(&mut Hub::start(|request| healthy(Server::Hub, request)).command(&workspace, PREVIEW));
    let command = "eval --adapter lora.toml --json model.name_or_path=owner/model model.quant=none data.eval=rows.jsonl";
    let scenario = Scenario { server: Server::Hub, command, cached: files_in(&workspace.path("hf")) };
    // The rest of the line says where the model came from.
    let metrics = |printed: String| printed.split_once("\"evaluated\"").unwrap().0.to_owned();
    assert_eq!(metrics(scenario.check(|_| true)), metrics(printed_without_the_hub(command)));
}
