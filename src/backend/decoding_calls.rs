//! The arguments of generation's kernels. The conventions are those of `calls`.
//!
//! A row's results must have the same bits whatever other rows there are.

use peft_kernels::{Attention, Draw, PageLayout};

use super::buffer::Buffer;
use super::source::Source;

/// `scale × left · rightᵀ`. Unless `right` is dense, 8 divides the length of its rows.
pub struct DecodeTerm<'a> {
    pub left: &'a Buffer,
    pub right: Source<'a>,
    pub scale: f32,
}

/// The sum of one or two terms, a bias and a residual, which is rounded once.
pub struct DecodeMatmul<'a> {
    /// In the storage type, or in f32.
    pub out: &'a Buffer,
    pub terms: &'a [DecodeTerm<'a>],
    /// One row, in f32.
    pub bias: Option<&'a Buffer>,
    pub residual: Option<&'a Buffer>,
}

/// Writes each row of the keys and the values to its slot.
pub struct StoreKeys<'a> {
    pub layout: PageLayout,
    pub pages: &'a Buffer,
    pub slots: &'a [u32],
    pub keys: &'a Buffer,
    pub values: &'a Buffer,
}

/// Causal attention, with no bias or dropout. The segments' parents and keys are ranges of `slots`, and each one's
/// keys follow its parent.
pub struct AttendCached<'a> {
    pub spec: &'a Attention<'a>,
    pub out: &'a Buffer,
    pub queries: &'a Buffer,
    pub pages: &'a Buffer,
    pub slots: &'a [u32],
}

/// What [`Sample`] gives a row whose logits are not all finite.
pub const NO_TOKEN: u32 = u32::MAX;

/// Draws a token for each row of the logits. With a `cap`, they first become `cap × tanh(logit / cap)`.
pub struct Sample<'a> {
    /// One row of u32.
    pub tokens: &'a Buffer,
    /// It has the logits' shape, in f32.
    pub scratch: &'a Buffer,
    /// In the storage type, or in f32.
    pub logits: &'a Buffer,
    pub cap: Option<f32>,
    pub draws: &'a [Draw<'a>],
}
