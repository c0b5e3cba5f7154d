//! What a tracker has to offer, and how it reports a fault.

use super::rows::Row;

#[derive(Debug, Clone, Copy)]
pub enum Ending {
    Finished,
    /// A signal or a sweep has stopped the run, which may go on later.
    Stopped,
    Failed,
}

impl Ending {
    pub(super) fn word(self) -> &'static str {
        match self {
            Self::Finished => "finished",
            Self::Stopped => "stopped",
            Self::Failed => "failed",
        }
    }
}

/// Why a tracker has not taken what it was given. The text holds no secret.
#[derive(Debug)]
pub enum Fault {
    /// It is not set up on this machine.
    Absent(String),
    /// Another attempt may succeed.
    Passing(String),
    Lasting(String),
}

/// An open run of a tracker. After a fault it is dropped, and the next one is given all rows again.
pub trait Session: Send {
    /// Passes over what the tracker holds already.
    fn write(&mut self, rows: &[Row]) -> Result<(), Fault>;

    fn close(&mut self, ending: Ending) -> Result<(), Fault>;
}

/// Another program's words as one short line, without `secrets`.
pub fn quotable(text: &str, secrets: &[String]) -> String {
    let secrets = secrets.iter().map(|secret| secret.trim()).filter(|secret| !secret.is_empty());
    let hidden = secrets.fold(text.to_owned(), |text, secret| text.replace(secret, "***"));
    hidden.trim().chars().map(|c| if c.is_control() { ' ' } else { c }).take(300).collect()
}
