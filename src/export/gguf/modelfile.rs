//! The Modelfile, from which `ollama create` makes a model.

use std::path::{Path, PathBuf};

use fancy_regex::Regex;

use super::dialect::Dialect;
use crate::error::{Error, Result};
use crate::files;
use crate::model::gguf::GgufTensors;
use crate::run::bundle::Bundle;

const NAME: &str = "Modelfile";
const LONG_QUOTE: &str = "\"\"\"";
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

/// `text` as a command's value, unless the parser would end it early or drop some of it.
fn long_value(text: &str) -> Option<String> {
    let kept = Regex::new(r"\A[\p{L}\p{M}\p{N}\p{P}\p{S} \t\r\n]+\z").ok()?;
    let is_safe = kept.is_match(text).ok()? && !text.contains(LONG_QUOTE);
    is_safe.then(|| format!("{LONG_QUOTE}{text}{LONG_QUOTE}"))
}

/// Newer versions of Ollama may pass over the Modelfile's template, but not over this line. Where it cannot be
/// written, the message is still the default of both templates.
fn system_line(bundle: &Bundle) -> String {
    let system = bundle.prompting.system.as_deref().and_then(long_value);
    system.map_or(String::new(), |system| format!("SYSTEM {system}\n\n"))
}

fn stop_lines(Bundle { tokenizer, prompting, .. }: &Bundle) -> String {
    let mut values = Vec::new();
    for id in tokenizer.stop_tokens() {
        let stop = tokenizer.decode(&[id]).unwrap_or_default();
        if !stop.is_empty() && can_quote(&stop) {
            values.push(format!("\"{stop}\""));
        } else {
            // A merged GGUF file has the ids of those that cannot be written this way either.
            values.extend(long_value(&stop));
        }
    }
    values.extend(tokenizer.closer(prompting).as_deref().and_then(long_value));
    values.iter().map(|value| format!("PARAMETER stop {value}\n")).collect()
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
        let context = context(bundle, dialect);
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
                let base = match bundle.base.gguf().map(GgufTensors::file_name).filter(|name| can_quote(name))
                {
                    Some(base) => format!("\"./{base}\""),
                    None => "./base.gguf".to_owned(),
                };
                (format!("{advice}\nFROM {base}\nADAPTER \"./{name}\""), vec![own.clone()])
            }
        };
        let system = system_line(bundle);
        let stops = stop_lines(bundle);
        let text = format!(
            "{source}\n\nTEMPLATE \"\"\"{template}\"\"\"\n\n{system}{stops}PARAMETER num_ctx {context}\n\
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
