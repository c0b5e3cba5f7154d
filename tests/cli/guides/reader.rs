//! Follows a guide as its reader would: it saves the files that the guide shows, and runs its commands in order.
//!
//! A block with `title="NAME"` is a file, an `sh` block has commands, and a `text` block is output. Any other block,
//! and any command that is neither run nor listed here, fails the test.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use reqwest::blocking::Client;
use serde_json::Value;

use super::markdown::{Page, root};
use crate::workspace::{Workspace, succeeds};

/// The commands of other programs, which are not run. A `peft` command that one of them launches must still parse.
const OTHER_PROGRAMS: [&str; 3] = ["llama-server ", "ollama ", "mpirun "];

/// A folder that is named like a Hub id is taken before the Hub is asked.
const MODELS: [(&str, &str); 4] = [
    ("HuggingFaceTB/SmolLM2-135M-Instruct", "llama"),
    ("Qwen/Qwen3-0.6B", "families/qwen3"),
    ("distilbert/distilbert-base-uncased", "families/distilbert"),
    ("sentence-transformers/all-MiniLM-L6-v2", "families/bert"),
];

const DEVICE_MAP: &str = "PEFT_MODEL__DEVICE_MAP";
const DEFAULT_SERVER: &str = "http://127.0.0.1:8000/v1";

struct Server {
    child: Child,
    url: String,
}

impl Drop for Server {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

pub struct Reader {
    pub workspace: Workspace,
    page: Page,
    server: Option<Server>,
    /// The settings that every command gets, as variables.
    variables: BTreeMap<&'static str, &'static str>,
    /// Each command that was run, with its standard output or the server's reply.
    printed: Vec<(String, String)>,
}

impl Reader {
    pub fn open(guide: &str) -> Self {
        let workspace = Workspace::new();
        fs::remove_file(workspace.path("lora.toml")).unwrap();
        for (id, fixture) in MODELS {
            workspace.copy_fixture(fixture, id);
        }
        let page = Page::read(&root().join("docs/guides").join(guide));
        let variables = BTreeMap::from([("PEFT_TRAIN__MAX_STEPS", "3"), (DEVICE_MAP, "cpu")]);
        Self { workspace, page, server: None, variables, printed: Vec::new() }
    }

    /// A random model does not end its answers.
    pub fn shorten_scored_answers(&mut self) {
        self.variables.insert("PEFT_SCORE__MAX_NEW_TOKENS", "2");
    }

    /// Lets the guide's own device maps apply.
    pub fn choose_own_devices(&mut self) {
        self.variables.remove(DEVICE_MAP);
    }

    /// Changes a text in the guide's blocks, to suit a tiny model or a machine without GPUs.
    pub fn replace(&mut self, text: &str, with: &str) {
        let blocks = &mut self.page.blocks;
        assert!(blocks.iter().any(|block| block.text.contains(text)), "the guide has no `{text}`");
        for block in blocks {
            block.text = block.text.replace(text, with);
        }
    }

    pub fn follow(&mut self) {
        for block in std::mem::take(&mut self.page.blocks) {
            if let Some((_, title)) = block.info.split_once(" title=") {
                let name = title.trim_matches('"');
                // GitHub does not show a block's title.
                assert!(self.page.prose.contains(&format!("`{name}`")), "the prose does not name {name}");
                self.workspace.write(name, block.text);
            } else if block.info == "sh" {
                for command in commands(&block.text) {
                    self.run(&command);
                }
            } else {
                assert_eq!(block.info, "text", "this block is not tested:\n{}", block.text);
            }
        }
        assert!(self.server.is_none(), "the guide starts a server, and asks it nothing");
    }

    /// What the first command that starts with these words printed.
    pub fn printed_by(&self, start: &str) -> &str {
        let found = self.printed.iter().find(|(command, _)| command.starts_with(start));
        &found.unwrap_or_else(|| panic!("the guide did not run `{start}`")).1
    }

    fn run(&mut self, line: &str) {
        eprintln!("$ {line}");
        if OTHER_PROGRAMS.iter().any(|start| line.starts_with(start)) {
            if let Some(start) = line.find(" peft ") {
                succeeds(&mut self.peft(&format!("{} --help", &line[start + 1..])));
            }
        } else if line.starts_with("peft serve ") {
            self.server = Some(self.start_server(line));
        } else if line.starts_with("curl ") {
            let server = self.server.take().expect("the guide has started no server");
            self.printed.push((line.to_owned(), ask(&server, line)));
        } else if line.starts_with("peft push ") && !line.contains("--dry-run") {
            // An upload is run offline, and must get as far as saying so.
            let output = self.peft(line).output().unwrap();
            let log = String::from_utf8(output.stderr).unwrap();
            assert!(!output.status.success() && log.contains("HF_HUB_OFFLINE"), "{log}");
        } else {
            let printed = succeeds(&mut self.peft(line));
            eprint!("{printed}");
            self.printed.push((line.to_owned(), printed));
        }
    }

    /// A real shell splits the words, so that quotes mean what they do for the reader.
    fn peft(&self, line: &str) -> Command {
        let Some(arguments) = line.strip_prefix("peft ") else {
            panic!("`{line}` is neither run nor listed in OTHER_PROGRAMS");
        };
        let mut command =
            self.workspace.command_under(&["sh", "-c", &format!("exec \"$0\" {arguments}")], "");
        command.env_remove(DEVICE_MAP).envs(&self.variables);
        command
    }

    fn start_server(&self, line: &str) -> Server {
        let child = self.peft(&format!("{line} --port 0")).stderr(Stdio::piped()).spawn().unwrap();
        let mut server = Server { child, url: String::new() };
        for line in BufReader::new(server.child.stderr.as_mut().unwrap()).lines().map(Result::unwrap) {
            eprintln!("{line}");
            if line.starts_with("serving") {
                server.url = line[line.find("http://").unwrap()..].to_owned();
                return server;
            }
        }
        panic!("the server did not start");
    }
}

/// A command goes on after a backslash, and that of `curl` also inside the quotes of its body.
fn commands(block: &str) -> Vec<String> {
    let mut commands = Vec::new();
    let mut command = String::new();
    for line in block.replace("\\\n", "").lines() {
        command += line;
        let is_in_body = command.starts_with("curl ") && command.matches('\'').count() % 2 == 1;
        if !is_in_body {
            commands.push(std::mem::take(&mut command));
        }
    }
    assert_eq!(command, "", "a quote is not closed");
    commands
}

/// Sends the request of a `curl URL -H 'Content-Type: application/json' -d 'BODY'`.
fn ask(server: &Server, curl: &str) -> String {
    let (url, rest) = curl.strip_prefix("curl ").unwrap().split_once("-H").unwrap();
    let (header, body) = rest.split_once(" -d ").unwrap();
    let (name, value) = header.trim().trim_matches('\'').split_once(": ").unwrap();
    let path = url.trim().strip_prefix(DEFAULT_SERVER).unwrap();
    let mut body: Value = serde_json::from_str(body.trim().trim_matches('\'')).unwrap();
    // A random model does not end its answer.
    body["max_tokens"] = 2.into();
    let client = Client::builder().no_proxy().timeout(None).build().unwrap();
    let request = client.post(format!("{}{path}", server.url)).header(name, value);
    let response = request.body(body.to_string()).send().unwrap();
    let status = response.status();
    let reply = response.text().unwrap();
    assert_eq!(status, 200, "{reply}");
    reply
}
