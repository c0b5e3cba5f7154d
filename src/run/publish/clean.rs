//! Copies of a model's files without the paths and notes that programs leave in them.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::LazyLock;

use fancy_regex::{Captures, Regex};
use serde_json::{Map, Value};

use crate::error::{Error, Result};
use crate::files::{damaged, expand_home};
use crate::hub::{Upload, is_hash, is_hub_id};

/// Keys with these endings say where a file lay.
const PATH_KEYS: [&str; 3] = ["_path", "_file", "_dir"];
/// Older releases of transformers saved the arguments of `from_pretrained`, the Hub's token among them.
const TOKEN_KEYS: [&str; 2] = ["token", "use_auth_token"];
/// Keys that have these words hold the model's own tokens, labels or prompts, which may look like paths.
const CONTENT_WORDS: [&str; 5] = ["_token", "label", "template", "prompt", "stop"];
/// That of `src/files/gguf`.
const MAX_GGUF_HEADER_BYTES: u64 = 128 << 20;
const GGUF_STRING: u32 = 8;

/// Whether a text is a path from the root or the home folder, on any system.
fn is_rooted(text: &str) -> bool {
    let has_drive = matches!(text.as_bytes(), [b'A'..=b'Z' | b'a'..=b'z', b':', b'/' | b'\\', ..]);
    let has_root = text.len() > 1 && ["/", "~/", r"\\"].iter().any(|root| text.starts_with(root));
    has_drive || has_root
}

fn last_part(path: &str) -> &str {
    path.rsplit(['/', '\\']).find(|part| !part.is_empty()).unwrap_or("base")
}

/// Removes the settings that say where files lay, at any depth.
pub fn remove_paths(settings: &mut Value) {
    match settings {
        Value::Array(items) => {
            items.retain(|item| !item.as_str().is_some_and(is_rooted));
            items.iter_mut().for_each(remove_paths);
        }
        Value::Object(entries) => entries.retain(|key, value| {
            let is_private_key =
                PATH_KEYS.iter().any(|end| key.ends_with(end)) || TOKEN_KEYS.contains(&key.as_str());
            if is_private_key && value.is_string() {
                return false;
            }
            if CONTENT_WORDS.iter().any(|word| key.contains(word)) {
                return true;
            }
            remove_paths(value);
            !value.as_str().is_some_and(is_rooted)
        }),
        _ => {}
    }
}

/// An adapter's base model, as others may know it.
pub enum PublicBase {
    Hub {
        id: String,
        revision: Option<String>,
    },
    /// The name of its folder or file.
    Local(String),
}

impl PublicBase {
    /// `name` and `revision` are those of the adapter's config.
    pub fn of(name: &str, revision: Option<String>) -> Self {
        if let Some(cached) = Self::in_hub_cache(name) {
            return cached;
        }
        let is_local = revision.is_none() && Path::new(name).exists();
        if is_hub_id(name) && !is_local {
            return Self::Hub { id: name.to_owned(), revision };
        }
        Self::Local(last_part(name).to_owned())
    }

    /// Reads a path that ends in `models--OWNER--NAME/snapshots/COMMIT`.
    fn in_hub_cache(path: &str) -> Option<Self> {
        let parts: Vec<&str> = path.split(['/', '\\']).filter(|part| !part.is_empty()).collect();
        let [.., repository, "snapshots", commit] = parts[..] else { return None };
        let id = repository.strip_prefix("models--")?.replace("--", "/");
        if !is_hub_id(&id) || !is_hash(commit) {
            return None;
        }
        Some(Self::Hub { id, revision: Some(commit.to_owned()) })
    }

    pub fn write_into(&self, config: &mut Map<String, Value>) {
        let (name, revision) = match self {
            Self::Hub { id, revision } => (id, revision.clone()),
            Self::Local(name) => (name, None),
        };
        config.insert("base_model_name_or_path".to_owned(), name.as_str().into());
        config.insert("revision".to_owned(), revision.into());
    }
}

/// Cuts each path in a text that leads to something on this machine down to its last part.
pub fn without_local_paths(text: &str) -> String {
    static PATH: LazyLock<Regex> = LazyLock::new(|| {
        let pattern = r"(?<![\w:/.<-])(?:~|[A-Za-z]:|/[\w.@+-]+)(?:[/\\][\w.@+-]*[\w@+-])+";
        Regex::new(pattern).expect("the pattern is valid")
    });
    let shorten = |found: &Captures| {
        let path = &found[0];
        let is_local = expand_home(Path::new(path)).exists();
        if is_local { last_part(path).to_owned() } else { path.to_owned() }
    };
    PATH.replace_all(text, shorten).into_owned()
}

/// A sound safetensors file, whose metadata keeps only the `format` that transformers asks for.
pub fn safetensors(name: &str, path: &Path) -> Result<Upload> {
    let unreadable = |cause| Error::unreadable(path, cause);
    let mut file = File::open(path).map_err(unreadable)?;
    let mut length = [0; 8];
    file.read_exact(&mut length).map_err(unreadable)?;
    let length = u64::from_le_bytes(length);
    let mut stored = Vec::new();
    file.take(length).read_to_end(&mut stored).map_err(unreadable)?;
    let mut header: Value = serde_json::from_slice(&stored).map_err(|cause| damaged(path, cause))?;

    match header.get_mut("__metadata__") {
        Some(Value::Object(metadata)) if metadata.keys().any(|key| key != "format") => {
            metadata.retain(|key, _| key == "format");
        }
        _ => return Upload::of_file(name, path),
    }
    let mut text = header.to_string().into_bytes();
    // The format pads its header with spaces, so that the tensors are aligned.
    text.resize(text.len().next_multiple_of(8), b' ');
    let cleaned = [&(text.len() as u64).to_le_bytes()[..], &text].concat();
    Upload::with_header(name, path, cleaned, 8 + length)
}

/// A sound GGUF file with these `keys`. Each that is a path, as llama.cpp's quantizer leaves them, keeps its last part.
pub fn gguf(name: &str, path: &Path, keys: &Map<String, Value>) -> Result<Upload> {
    let texts = keys.iter().filter_map(|(key, value)| Some((key, value.as_str()?)));
    let is_path = |key: &str, text: &str| {
        key.starts_with("quantize.imatrix.") || (!key.starts_with("tokenizer.") && is_rooted(text))
    };
    let paths: Vec<_> = texts.filter(|(key, text)| !text.is_empty() && is_path(key, text)).collect();
    if paths.is_empty() {
        return Upload::of_file(name, path);
    }
    let mut header = Vec::new();
    let file = File::open(path).map_err(|cause| Error::unreadable(path, cause))?;
    file.take(MAX_GGUF_HEADER_BYTES)
        .read_to_end(&mut header)
        .map_err(|cause| Error::unreadable(path, cause))?;
    for (key, text) in paths {
        let length = (text.len() as u64).to_le_bytes();
        let entry = [key.as_bytes(), &GGUF_STRING.to_le_bytes(), &length, text.as_bytes()].concat();
        let start = header.windows(entry.len()).position(|bytes| bytes == entry);
        let end = start.ok_or_else(|| damaged(path, "it has changed while it was read"))? + entry.len();
        // Spaces keep the length, so that no tensor moves.
        let mut cleaned = last_part(text).as_bytes().to_vec();
        cleaned.resize(text.len(), b' ');
        header[end - text.len()..end].copy_from_slice(&cleaned);
    }
    let replaced = header.len() as u64;
    Upload::with_header(name, path, header, replaced)
}
