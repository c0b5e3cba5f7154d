//! Explains why an upload has failed.

use hf_hub::HFError;

use super::environment;
use super::retry::{Refusal, RequestError};
use super::upload::stopped_by;
use crate::error::Error;

/// A proxy may answer with a whole page.
const MAX_MESSAGE_CHARS: usize = 400;
const AGAIN: &str = "run the command again";

fn failure(id: &str, cause: impl std::fmt::Display) -> Error {
    Error::failure(format!("cannot push to {id}: {cause}"))
}

/// The error for a failure that another attempt would not fix. Xet's client has made several already.
pub fn final_error(id: &str, error: &HFError) -> Option<Error> {
    match error {
        // Its own text has URLs with signatures.
        HFError::Xet { .. } => {
            let error =
                failure(id, "the upload to the Hub's Xet storage has failed, and nothing is committed");
            Some(error.with_hint(format!("check the network and the proxy, and {AGAIN}")))
        }
        _ => stopped_by(error),
    }
}

pub fn explain(id: &str, error: RequestError) -> Error {
    match error {
        RequestError::Refused(refusal) => explain_refusal(id, &refusal),
        RequestError::Network { cause, .. } => {
            failure(id, cause).with_hint(format!("check the network, the proxy and HF_ENDPOINT, and {AGAIN}"))
        }
        RequestError::Malformed | RequestError::Inconsistent => {
            failure(id, "the server does not answer as the Hub does")
                .with_hint("check HF_ENDPOINT and the proxy")
        }
    }
}

fn explain_refusal(id: &str, refusal: &Refusal) -> Error {
    let mut cause = refusal.cause();
    if let Some(message) = &refusal.message {
        cause += &format!(" ({})", without_secrets(message));
    }
    let (owner, _) = hf_hub::split_id(id);
    let failed = |hint: &str| failure(id, &cause).with_hint(hint);
    match (refusal.status, refusal.wait) {
        (401, _) => Error::input(
            format!("the Hub refuses your token for {id}: it has expired or is not valid"),
            "set HF_TOKEN to a new token with write access, or run `hf auth login`",
        ),
        (403, _) => Error::input(
            format!("your token may not write to {id}: {cause}"),
            format!("use a token with write access, and check that `{owner}` is you or your organization"),
        ),
        (404 | 405, _) => failed(&format!("check the name `{owner}`, and that HF_ENDPOINT is not a mirror")),
        (412, _) => failure(id, "it has got another commit meanwhile").with_hint(format!(
            "look at its history, since the commit may be this one; if it is not, {AGAIN}"
        )),
        (413, _) => failed("a file or the request is too large for the Hub or a proxy; check their limits"),
        (_, Some(wait)) => failed(&format!("try again in {} s", wait.as_secs())),
        (429, None) => failed("the Hub limits the rate of requests; try again in a few minutes"),
        (408 | 500.., None) => failed("try again later"),
        _ => failure(id, &cause),
    }
}

/// A server may quote the request's token, or a URL with a password or a signature.
fn without_secrets(message: &str) -> String {
    let token = environment::token();
    let is_secret = |word: &str| {
        let is_private_url = word.contains("://") && word.contains(['@', '?']);
        is_private_url || token.as_ref().is_some_and(|token| word.contains(token))
    };
    let words: Vec<&str> =
        message.split_whitespace().map(|word| if is_secret(word) { "***" } else { word }).collect();
    words.join(" ").chars().take(MAX_MESSAGE_CHARS).collect()
}
