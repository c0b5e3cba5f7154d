//! A server on the loopback address that answers as the Hub does, or as a test says.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::workspace::Workspace;

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
pub const TOKEN: &str = "hf_not_a_real_token";

/// Trusted in place of the system's hundreds, which take most of a short command's time to read. Nobody has its key.
const CERTIFICATE: &str = "\
-----BEGIN CERTIFICATE-----
MIIBNDCB56ADAgECAhRh6e40MqVeHoqZUS9SEqtZfu9BeTAFBgMrZXAwDzENMAsG
A1UEAwwEdGVzdDAgFw0yNjEyMzAwMzM2NTdaGA8yMTI2MTIwNjAzMzY1N1owDzEN
MAsGA1UEAwwEdGVzdDAqMAUGAytlcAMhAA+IHcpsJIm6yp3ITxDXm0rrouftsVkt
A7N+zuSe6aPho1MwUTAdBgNVHQ4EFgQUbcqlofscB81R9jGmGLdFTMLfIrEwHwYD
VR0jBBgwFoAUbcqlofscB81R9jGmGLdFTMLfIrEwDwYDVR0TAQH/BAUwAwEB/zAF
BgMrZXADQQC5BZz/Q9Ntl0EKQWmoocyLaOjNaeOrV47HzxCxHqYgxtEMFLqc1unH
50VsPB3/bkuzpjMAM9SKhCANr9gyHCYG
-----END CERTIFICATE-----
";

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub has_token: bool,
    pub headers: Vec<String>,
    pub body: Vec<u8>,
    /// The first byte of the range that is asked for.
    pub start: Option<usize>,
    /// How often this method and path were asked for before.
    pub repeats: usize,
}

/// The status with the headers, and the body.
pub type Answer = (String, Vec<u8>);

pub struct Hub {
    pub endpoint: String,
    pub requests: Arc<Mutex<Vec<Request>>>,
}

impl Hub {
    /// Where `answer` gives an empty head, the connection is closed without a word.
    pub fn start(answer: impl Fn(&Request) -> Answer + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub =
            Self { endpoint: format!("http://{}", listener.local_addr().unwrap()), requests: Arc::default() };
        let requests = hub.requests.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().map(Result::unwrap) {
                let request = Request::read(&stream, &requests.lock().unwrap());
                requests.lock().unwrap().push(request.clone());
                let (head, body) = answer(&request);
                if !head.is_empty() {
                    let head = format!("HTTP/1.1 {head}\r\nConnection: close\r\n\r\n");
                    let body = if request.method == "HEAD" { &[] } else { &body[..] };
                    stream.write_all(&[head.as_bytes(), body].concat()).ok();
                }
            }
        });
        hub
    }

    pub fn command(&self, workspace: &Workspace, line: &str) -> Command {
        let mut command = workspace.command(line);
        command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &self.endpoint).env("HF_TOKEN", TOKEN);
        workspace.write("trusted.pem", CERTIFICATE);
        command.env("SSL_CERT_FILE", workspace.path("trusted.pem")).env_remove("SSL_CERT_DIR");
        command
    }

    pub fn train(&self, workspace: &Workspace, more: &str) -> Command {
        self.command(workspace, &format!("train --adapter lora.toml --overwrite {more}"))
    }
}

impl Request {
    fn read(stream: &TcpStream, earlier: &[Self]) -> Self {
        let mut reader = BufReader::new(stream);
        let lines: Vec<_> =
            (&mut reader).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        let length =
            lines.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
        let mut body = vec![0; length.unwrap_or(0)];
        reader.read_exact(&mut body).unwrap();
        let (method, path) = lines[0].trim_end_matches(" HTTP/1.1").split_once(' ').unwrap();
        Self {
            method: method.to_owned(),
            path: path.to_owned(),
            has_token: lines
                .iter()
                .any(|line| line.eq_ignore_ascii_case(&format!("Authorization: Bearer {TOKEN}"))),
            headers: lines[1..].to_vec(),
            body,
            start: lines
                .iter()
                .find_map(|line| line.strip_prefix("Range: bytes=")?.split('-').next()?.parse().ok()),
            repeats: earlier.iter().filter(|other| other.method == method && other.path == path).count(),
        }
    }

    pub fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap()
    }

    pub fn file(&self, contents: &[u8]) -> Answer {
        let etag: String =
            self.path.splitn(6, '/').last().unwrap().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
        let (rest, status) =
            (&contents[self.start.unwrap_or(0)..], if self.start.is_some() { 206 } else { 200 });
        let head = format!(
            "{status} OK\r\nETag: \"{etag}\"\r\nX-Repo-Commit: {COMMIT}\r\nContent-Length: {}",
            rest.len()
        );
        (head, rest.to_vec())
    }

    /// The answer, if this is a request to the data set `id`.
    pub fn data_set(&self, id: &str, card: &Value, files: &[(&str, &str)]) -> Option<Answer> {
        if let Some(revision) = self.path.strip_prefix(&format!("/api/datasets/{id}/revision/")) {
            let info = json!({ "id": id, "sha": COMMIT, "cardData": card });
            let exists = ["main", "refs%2Fconvert%2Fparquet", COMMIT].contains(&revision);
            return Some(if exists {
                ("200 OK".into(), info.to_string().into())
            } else {
                refusal(404, "RevisionNotFound")
            });
        }
        if self.path.starts_with(&format!("/api/datasets/{id}/tree/{COMMIT}?")) {
            return Some(tree(files.iter().map(|(name, _)| *name)));
        }
        let name = self
            .path
            .strip_prefix(&format!("/datasets/{id}/resolve/{COMMIT}/"))?
            .replace("%20", " ")
            .replace("%23", "#");
        let found = files.iter().find(|(known, _)| *known == name);
        Some(found.map_or(refusal(404, "EntryNotFound"), |(_, contents)| self.file(contents.as_bytes())))
    }
}

pub fn bare(head: &str) -> Answer {
    (head.to_owned(), Vec::new())
}

pub fn refusal(status: u16, code: &str) -> Answer {
    let mut head = format!("{status} No\r\nX-Error-Code: {code}");
    if code == "EntryNotFound" {
        head += &format!("\r\nX-Repo-Commit: {COMMIT}");
    }
    bare(&head)
}

/// One page of the Hub's list of files.
pub fn tree<'a>(names: impl IntoIterator<Item = &'a str>) -> Answer {
    let entry = |name| json!({ "type": "file", "oid": COMMIT, "size": 1, "path": name });
    ("200 OK".into(), Value::from_iter(names.into_iter().map(entry)).to_string().into())
}

pub fn with_header((head, body): Answer, header: &str) -> Answer {
    (format!("{head}\r\n{header}"), body)
}
