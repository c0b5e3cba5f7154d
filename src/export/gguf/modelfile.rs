//! The Modelfile, from which `ollama create` makes a model.

use std::path::{Path, PathBuf};

use super::dialect::Dialect;
use crate::error::{Error, Result};
use crate::files;
use crate::run::bundle::Bundle;

const NAME: &str = "Modelfile";
/// Ollama sets aside memory for the whole context, and a model's own limit may be 128k tokens.
const MODEST_CONTEXT: usize = 4096;

pub struct Modelfile {
    path: PathBuf,
    text: String,
}

/// What the GGUF file is.
pub enum Subject {
    Model,
    Adapter,
}

/// A Modelfile has no escapes, and its parser drops what Go cannot print.
fn can_quote(text: &str) -> bool {
    text.chars().all(|one| one == ' ' || !(one == '"' || one.is_control() || one.is_whitespace()))
}

/// Enough for the longest row that the run trained on.
fn context(bundle: &Bundle, dialect: &Dialect) -> usize {
    let trained = bundle.longest_trained_row().unwrap_or(0);
    dialect.faithful_context().min(MODEST_CONTEXT).max(trained).min(dialect.context())
}

impl Modelfile {
    /// It goes beside `gguf`, under a name that no other file has.
    pub fn new(
        bundle: &Bundle,
        dialect: &Dialect,
        gguf: &Path,
        subject: Subject,
        template: &str,
    ) -> Result<Self> {
        let (tokenizer, context) = (&bundle.tokenizer, context(bundle, dialect));
        let name = gguf.file_name().and_then(|name| name.to_str()).filter(|name| can_quote(name));
        let name = name.ok_or_else(|| {
            let cause = format!("a Modelfile cannot name the file {gguf:?}");
            Error::input(cause, "give --output a name without quotes or control characters")
        })?;
        let own = gguf.with_extension(NAME);
        let (source, places) = match subject {
            Subject::Model => (format!("FROM \"./{name}\""), vec![gguf.with_file_name(NAME), own.clone()]),
            Subject::Adapter => {
                let advice = "# Name the base model here: its GGUF file, or its name in Ollama.";
                (format!("{advice}\nFROM ./base.gguf\nADAPTER \"./{name}\""), vec![own.clone()])
            }
        };
        // The GGUF file has the ids of those that cannot be written here.
        let stops = tokenizer.stop_tokens().into_iter().filter_map(|id| tokenizer.decode(&[id]).ok());
        let stops = stops.filter(|stop| !stop.is_empty() && can_quote(stop));
        let stops: String = stops.map(|stop| format!("PARAMETER stop \"{stop}\"\n")).collect();
        let text = format!(
            "{source}\n\nTEMPLATE \"\"\"{template}\"\"\"\n\n{stops}PARAMETER num_ctx {context}\n\
             # Ollama's default of 1.1 steers a model away from the formats that it was taught.\n\
             PARAMETER repeat_penalty 1\n"
        );
        let is_free = |path: &PathBuf| {
            path != gguf
                && (path.symlink_metadata().is_err()
                    || std::fs::read(path).is_ok_and(|old| old == text.as_bytes()))
        };
        let path = places.into_iter().find(is_free).ok_or_else(|| {
            Error::input(format!("{} exists already", own.display()), "remove it, or give another --output")
        })?;
        Ok(Self { path, text })
    }

    /// A model without its template talks nonsense, so `gguf` is removed if this fails.
    pub fn write(self, gguf: &Path) -> Result<PathBuf> {
        files::write(&self.path, self.text).inspect_err(|_| drop(files::remove(gguf)))?;
        Ok(self.path)
    }
}
