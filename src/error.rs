//! The one error type: a cause with its place, a remedy, and whose fault it is.

use std::fmt::{self, Display};
use std::path::Path;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone)]
pub struct Error {
    message: String,
    hint: Option<String>,
    kind: Kind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Kind {
    BadInput,
    OutOfMemory,
    Abandoned,
    Failure,
}

impl Error {
    /// Something that the user gave is wrong. The remedy is not optional.
    pub fn input(message: impl Display, hint: impl Display) -> Self {
        Self { kind: Kind::BadInput, ..Self::failure(message).with_hint(hint) }
    }

    /// Anything else: a full disk, a lost connection, a diverged run.
    pub fn failure(message: impl Display) -> Self {
        Self { message: message.to_string(), hint: None, kind: Kind::Failure }
    }

    /// A device is full. The caller may try again with less.
    pub fn out_of_memory(message: impl Display) -> Self {
        Self { kind: Kind::OutOfMemory, ..Self::failure(message) }
    }

    /// Work that waited for another thread or rank, which has failed and has the real cause.
    pub fn abandoned() -> Self {
        Self { kind: Kind::Abandoned, ..Self::failure("another part of the run has failed") }
    }

    pub fn with_hint(self, hint: impl Display) -> Self {
        Self { hint: Some(hint.to_string()), ..self }
    }

    /// Says where the error arose: a file, a line, a key.
    pub fn at(self, place: impl Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }

    /// Names `shown` wherever the message has the temporary path `used`.
    pub fn with_path_replaced(self, used: &Path, shown: &Path) -> Self {
        let message = self.message.replace(&used.display().to_string(), &shown.display().to_string());
        Self { message, ..self }
    }

    /// Reports two faults at once.
    pub fn and(self, next: Self) -> Self {
        Self { message: format!("{self}\n{}", next.message), ..next }
    }

    pub fn unreadable(path: &Path, cause: impl Display) -> Self {
        let hint = if path.is_file() {
            "check that the file is whole, and that you may read it"
        } else if path.is_relative() {
            "check the path; a relative one counts from the current folder"
        } else {
            "check the path"
        };
        Self::input(format!("cannot read {}: {cause}", path.display()), hint)
    }

    pub fn unwritable(path: &Path, cause: impl Display) -> Self {
        Self::failure(format!("cannot write {}: {cause}", path.display()))
            .with_hint("check the folder's permissions and the free space on its disk")
    }

    /// The message without its hint.
    pub fn cause(&self) -> &str {
        &self.message
    }

    pub fn hint(&self) -> Option<&str> {
        self.hint.as_deref()
    }

    pub fn is_bad_input(&self) -> bool {
        self.kind == Kind::BadInput
    }

    pub fn is_abandoned(&self) -> bool {
        self.kind == Kind::Abandoned
    }

    pub fn is_out_of_memory(&self) -> bool {
        self.kind == Kind::OutOfMemory
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        self.hint.iter().try_for_each(|hint| write!(f, "\nhint: {hint}"))
    }
}

impl std::error::Error for Error {}

impl From<candle_core::Error> for Error {
    fn from(error: candle_core::Error) -> Self {
        Self::failure(error)
    }
}

/// The known name that `typed` is most likely a misspelling of.
pub fn closest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed = typed.to_lowercase();
    known
        .into_iter()
        .map(|name| (strsim::jaro_winkler(&typed, name), name))
        .filter(|(likeness, _)| *likeness > 0.84)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, name)| name)
}

/// "1 row" or "2 rows", for messages.
pub fn counted(count: usize, noun: &str) -> String {
    if count == 1 { format!("1 {noun}") } else { format!("{count} {noun}s") }
}

/// "`a`, `b`, `c`", for messages.
pub fn quoted(names: impl IntoIterator<Item = impl Display>) -> String {
    names.into_iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ")
}
