//! Failed requests, and when to send them again. `hf-hub`'s own retries ignore the wait that a server asks for.

use std::thread;
use std::time::Duration;

use hf_hub::HFError;
use reqwest::Response;

use crate::http;

/// A request is given up after this many attempts in a row that brought nothing.
pub const ATTEMPTS: u32 = 4;
/// A server that asks for a longer wait is not waited for.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// It has no `Display`, and its texts hold no URL, because URLs hold passwords and signatures.
pub enum RequestError {
    /// No answer has come, or only a part of one.
    Network { cause: String, is_transient: bool },
    /// The server has answered with an error.
    Refused(Refusal),
    /// The answer is not what the Hub would give.
    Malformed,
    /// Two answers about one commit differ.
    Inconsistent,
}

pub struct Refusal {
    pub status: u16,
    /// The Hub's name for what is wrong, such as `GatedRepo`. Mirrors may give none.
    pub code: Option<String>,
    /// The commit in which a file was looked for.
    pub commit: Option<String>,
    pub wait: Option<Duration>,
    /// The server's own words.
    pub message: Option<String>,
}

impl Refusal {
    pub fn of(response: &Response) -> Self {
        let status = response.status().as_u16();
        Self {
            status,
            code: header(response, "x-error-code").map(str::to_owned),
            commit: header(response, "x-repo-commit").map(str::to_owned),
            wait: asked_wait(response).filter(|_| may_ask_to_wait(status)),
            message: header(response, "x-error-message").map(str::to_owned),
        }
    }

    pub fn cause(&self) -> String {
        format!("the server answers with status {}", self.status)
    }

    /// Whether the server's own message says that the token is at fault.
    pub fn blames_token(&self) -> bool {
        let message = self.message.as_deref().unwrap_or_default();
        message.contains("Invalid credentials") || message.contains("expired")
    }
}

pub fn may_ask_to_wait(status: u16) -> bool {
    matches!(status, 429 | 503)
}

pub fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// Reads `Retry-After: 55`, or the Hub's own `RateLimit: "api";r=0;t=55`, which says that no request remains.
fn asked_wait(response: &Response) -> Option<Duration> {
    let rate_limit = header(response, "ratelimit").unwrap_or_default();
    let field = |name| rate_limit.split(';').find_map(|part| part.trim().strip_prefix(name));
    let until_reset = if field("r=") == Some("0") { field("t=") } else { None };
    let seconds = header(response, "retry-after").or(until_reset)?;
    seconds.parse().ok().map(Duration::from_secs)
}

impl From<reqwest::Error> for RequestError {
    fn from(error: reqwest::Error) -> Self {
        let is_transient = !error.is_builder() && !error.is_redirect();
        Self::Network { cause: http::describe(&error), is_transient }
    }
}

impl From<HFError> for RequestError {
    fn from(error: HFError) -> Self {
        let (context, wait) = match error {
            HFError::RateLimited { context, retry_after } => (context, retry_after),
            HFError::Http { context }
            | HFError::AuthRequired { context }
            | HFError::Forbidden { context }
            | HFError::Conflict { context }
            | HFError::RepoNotFound { context: Some(context), .. }
            | HFError::RevisionNotFound { context: Some(context), .. }
            | HFError::EntryNotFound { context: Some(context), .. } => (context, None),
            HFError::Request { source, .. } => return source.into(),
            HFError::Url(cause) => return Self::Network { cause: cause.to_string(), is_transient: false },
            HFError::Xet { .. } => {
                let cause = "the Hub's Xet storage has failed; HF_HUB_DISABLE_XET=1 avoids it".to_owned();
                return Self::Network { cause, is_transient: true };
            }
            _ => return Self::Malformed,
        };
        Self::Refused(Refusal {
            status: context.status.as_u16(),
            code: context.error_code,
            commit: None,
            wait,
            message: context.server_message,
        })
    }
}

/// Sends a request again while its failure is of a kind that may pass.
pub fn with_retries<T>(mut send: impl FnMut() -> Result<T, RequestError>) -> Result<T, RequestError> {
    for failures in 1..ATTEMPTS {
        let error = match send() {
            Ok(answer) => return Ok(answer),
            Err(error) => error,
        };
        let (cause, asked_wait) = match &error {
            RequestError::Network { cause, is_transient: true } => (cause.clone(), None),
            RequestError::Refused(refusal) if http::is_transient(refusal.status) => {
                (refusal.cause(), refusal.wait)
            }
            _ => return Err(error),
        };
        let wait = asked_wait.unwrap_or(http::pause(failures));
        if wait > LONGEST_WAIT {
            return Err(error);
        }
        tracing::info!("{cause}; trying again in {:.1} s", wait.as_secs_f32());
        thread::sleep(wait);
    }
    send()
}
