//! Requests: the Hub's token, proxies, when to try again, and errors that give no secret away.

use std::error::Error as _;
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, thread};

use ureq::{AgentBuilder, ErrorKind, RedirectAuthHeaders, Request, Response};

use crate::env::{is_switched_on, variable};
use crate::files::{caches, path_variable};

/// A request is given up after this many attempts in a row that brought nothing.
pub const ATTEMPTS: u32 = 4;
/// A server that asks for a longer wait is not waited for.
const LONGEST_WAIT_SECONDS: u64 = 60;

fn hf_home() -> PathBuf {
    path_variable("HF_HOME").unwrap_or_else(|| caches().join("huggingface"))
}

pub fn cache() -> PathBuf {
    path_variable("HF_HUB_CACHE").unwrap_or_else(|| hf_home().join("hub"))
}

fn token() -> Option<String> {
    let stored =
        || fs::read_to_string(path_variable("HF_TOKEN_PATH").unwrap_or_else(|| hf_home().join("token"))).ok();
    // The HTTP client would quote a malformed header, token and all, in its error.
    let token: String =
        variable("HF_TOKEN").or_else(stored)?.chars().filter(char::is_ascii_graphic).collect();
    Some(token).filter(|token| !token.is_empty())
}

pub fn is_offline() -> bool {
    is_switched_on("HF_HUB_OFFLINE")
}

/// It may hold a password, so it goes into no message.
pub fn endpoint() -> String {
    variable("HF_ENDPOINT")
        .map_or("https://huggingface.co".to_owned(), |url| url.trim_end_matches('/').into())
}

/// One part of a URL's path.
pub fn escaped(part: &str) -> String {
    let escape = |byte: u8| match byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    part.bytes().map(escape).collect()
}

/// A client for the server of `url`, with the user's proxy and no token.
pub fn client(url: &str) -> AgentBuilder {
    let host = ureq::get(url).request_url().map(|url| url.host().to_owned()).unwrap_or_default();
    let exempt = variable("NO_PROXY").or_else(|| variable("no_proxy")).unwrap_or_default();
    let is_direct =
        exempt.split(',').map(str::trim).any(|end| end == "*" || (!end.is_empty() && host.ends_with(end)));
    AgentBuilder::new()
        .user_agent(concat!("peft-rs/", env!("CARGO_PKG_VERSION")))
        .try_proxy_from_env(!is_direct)
        .timeout_connect(Duration::from_secs(10))
}

/// A request to the Hub.
pub fn request(method: &str, url: &str, redirects: u32) -> Request {
    let patience = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse().ok()).unwrap_or(30);
    let agent = client(url)
        .timeout_read(Duration::from_secs(patience))
        .redirects(redirects)
        // The token must not follow a redirect to the storage host.
        .redirect_auth_headers(RedirectAuthHeaders::SameHost);
    let request = agent.build().request(method, url).set("Accept-Encoding", "identity");
    token()
        .into_iter()
        .fold(request, |request, token| request.set("Authorization", &format!("Bearer {token}")))
}

/// A request that has failed. It keeps no URL: those hold passwords and signatures.
pub struct Refusal {
    pub cause: String,
    /// `None` if no server has answered.
    pub status: Option<u16>,
    /// The Hub's name for what is wrong.
    pub code: Option<String>,
    /// The seconds that the server asks us to wait.
    pub wait: Option<u64>,
    may_pass: bool,
}

impl From<ureq::Error> for Refusal {
    fn from(error: ureq::Error) -> Self {
        match error {
            ureq::Error::Status(status, response) => Self {
                cause: format!("the server answers with status {status}"),
                status: Some(status),
                code: response.header("x-error-code").map(str::to_owned),
                wait: asked_wait(&response).filter(|_| matches!(status, 429 | 503)),
                may_pass: matches!(status, 408 | 429 | 500..),
            },
            ureq::Error::Transport(error) => {
                let host = error.url().and_then(|url| url.host_str()).map(str::to_owned);
                let parts = [host, Some(error.kind().to_string()), error.source().map(ToString::to_string)];
                let cause = parts.into_iter().flatten().collect::<Vec<_>>().join(": ");
                let may_pass = matches!(error.kind(), ErrorKind::Io | ErrorKind::ConnectionFailed);
                Self { cause, status: None, code: None, wait: None, may_pass }
            }
        }
    }
}

/// `Retry-After: 55`, or the Hub's own `RateLimit: "api";r=0;t=55`, which says that no request remains.
fn asked_wait(response: &Response) -> Option<u64> {
    let field =
        |name| response.header("ratelimit")?.split(';').find_map(|part| part.trim().strip_prefix(name));
    response.header("retry-after").or(field("t=").filter(|_| field("r=") == Some("0")))?.parse().ok()
}

/// How long to wait after so many failures in a row.
pub fn pause(failures: u32) -> Duration {
    Duration::from_millis(100 << (2 * (failures - 1)))
}

/// Sends a request again while its failure is of a kind that may pass.
pub fn send(request: &Request) -> Result<Response, Refusal> {
    let mut failures = 0;
    loop {
        let refusal = match request.clone().call() {
            Ok(response) => return Ok(response),
            Err(error) => Refusal::from(error),
        };
        failures += 1;
        if failures == ATTEMPTS || !refusal.may_pass || refusal.wait > Some(LONGEST_WAIT_SECONDS) {
            return Err(refusal);
        }
        let wait = refusal.wait.map_or(pause(failures), Duration::from_secs);
        tracing::info!("{}; trying again in {:.1} s", refusal.cause, wait.as_secs_f32());
        thread::sleep(wait);
    }
}
