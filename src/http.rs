//! What the clients of the Hub and of MLflow share: their setup, when to try again, and errors with no secrets.

use std::error::Error as _;
use std::io;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::ClientBuilder;
use tokio::runtime::Runtime;

/// A client that follows the user's proxy variables and trusts the system's certificates.
pub fn client() -> ClientBuilder {
    reqwest::Client::builder()
        .user_agent(concat!("peft-rs/", env!("CARGO_PKG_VERSION")))
        .http1_title_case_headers()
        .connect_timeout(Duration::from_secs(10))
}

/// A runtime that works on the caller's thread, where reqwest's blocking client would keep a thread of its own.
pub fn runtime() -> io::Result<Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

/// Percent-encodes one segment of a URL's path.
pub fn escaped(segment: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
    utf8_percent_encode(segment, RESERVED).to_string()
}

/// The host and the root cause of an error. Its own text has the URL, which may hold a password or a signature.
pub fn describe(error: &reqwest::Error) -> String {
    let root = std::iter::successors(error.source(), |&cause| cause.source()).last();
    let cause = root.map_or_else(|| "the request has failed".to_owned(), ToString::to_string);
    match error.url().and_then(|url| url.host_str()) {
        Some(host) => format!("{host}: {cause}"),
        None => cause,
    }
}

/// Whether the same request may succeed later.
pub fn is_transient(status: u16) -> bool {
    matches!(status, 408 | 429 | 500..)
}

/// How long to wait after so many failures in a row.
pub fn pause(failures: u32) -> Duration {
    Duration::from_millis(100 << (2 * (failures - 1)))
}
