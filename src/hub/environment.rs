//! The variables that `huggingface_hub` reads. `hf-hub` knows only some of them, and keeps its token private.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use crate::env::{is_switched_on, seconds, variable};
use crate::error::{Error, Result};
use crate::files::{caches, path_variable};

fn home() -> PathBuf {
    path_variable("HF_HOME").unwrap_or_else(|| caches().join("huggingface"))
}

pub fn cache_folder() -> PathBuf {
    let given = path_variable("HF_HUB_CACHE").or_else(|| path_variable("HUGGINGFACE_HUB_CACHE"));
    given.unwrap_or_else(|| home().join("hub"))
}

pub fn token() -> Option<String> {
    let file = path_variable("HF_TOKEN_PATH").unwrap_or_else(|| home().join("token"));
    let mut token = variable("HF_TOKEN")
        .or_else(|| variable("HUGGING_FACE_HUB_TOKEN"))
        .or_else(|| fs::read_to_string(file).ok())?;
    // A pasted token may end in a line break, which a header cannot hold.
    token.retain(|c| c.is_ascii_graphic());
    Some(token).filter(|token| !token.is_empty())
}

/// The name of the variable that forbids the network, if one does.
pub fn offline_switch() -> Option<&'static str> {
    ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(|name| is_switched_on(name))
}

pub fn is_xet_disabled() -> bool {
    is_switched_on("HF_HUB_DISABLE_XET")
}

/// The Hub's address. It may hold a password, so it goes into no message.
pub fn endpoint() -> String {
    match variable("HF_ENDPOINT") {
        Some(url) => url.trim_end_matches('/').to_owned(),
        None => "https://huggingface.co".to_owned(),
    }
}

/// How long a server may be silent.
pub fn read_timeout() -> Result<Duration> {
    let Some(text) = variable("HF_HUB_DOWNLOAD_TIMEOUT") else { return Ok(Duration::from_secs(30)) };
    seconds(&text).filter(|timeout| !timeout.is_zero()).ok_or_else(|| {
        let cause = format!("HF_HUB_DOWNLOAD_TIMEOUT cannot be {text:?}");
        Error::input(cause, "give a number of seconds above 0, such as 30")
    })
}
