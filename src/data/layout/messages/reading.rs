//! What the messages of one list are read with.

use crate::data::layout::keys::Ignored;

#[derive(Clone, Copy)]
pub struct Reading<'a> {
    pub ignored: &'a Ignored,
    /// Whether only the assistant's turns are trained, so that no mark can have another one trained.
    pub trains_only_answers: bool,
    /// Whether a null among a call's arguments was filled in by a table, and not written by the user.
    pub is_padded: bool,
}
