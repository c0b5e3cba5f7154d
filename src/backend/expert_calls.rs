//! The arguments of the kernels of a mixture of experts. The conventions are those of `calls`.
//!
//! The host never learns which token goes to which expert, and so never waits for the router.

use peft_kernels::Router;

use super::buffer::Buffer;
use super::source::Source;

/// The tables of `Choices` in `peft_kernels::cpu::routing`, each one row of u32.
#[derive(Clone, Copy)]
pub struct ChoiceTables<'a> {
    pub experts: &'a Buffer,
    pub places: &'a Buffer,
    pub tokens: &'a Buffer,
    pub starts: &'a Buffer,
}

/// Fills the tables, and gives what `weigh` in `peft_kernels::cpu::routing` gives.
pub struct Route<'a> {
    pub router: &'a Router<'a>,
    pub choices: ChoiceTables<'a>,
    pub weights: &'a Buffer,
    pub shares: &'a Buffer,
    pub logits: &'a Buffer,
}

pub struct RouteBackward<'a> {
    pub router: &'a Router<'a>,
    pub choices: ChoiceTables<'a>,
    pub d_logits: &'a Buffer,
    pub d_weights: &'a Buffer,
    pub d_shares: Option<&'a Buffer>,
    pub logits: &'a Buffer,
}

/// Each row is the sum of the rows of `x` that its share of `sources` names. All rows have equally many.
pub struct SumRows<'a> {
    pub out: &'a Buffer,
    pub x: &'a Buffer,
    /// One row of u32.
    pub sources: &'a Buffer,
}

/// Multiplies each expert's rows of `left` by its own matrix, and adds its row of the bias. With `accumulate`, that
/// is added to `out`. 8 divides the rows' length in a frozen matrix.
pub struct GroupedMatmul<'a> {
    pub out: &'a Buffer,
    pub left: &'a Buffer,
    pub starts: &'a Buffer,
    pub rights: &'a [Source<'a>],
    /// Whether the matrices are [columns, depth].
    pub transposed: bool,
    /// [experts, columns], in f32.
    pub bias: Option<&'a Buffer>,
    pub accumulate: bool,
}

/// Adds `scale × leftᵀ · right`, over each expert's rows, to that expert's matrix.
pub struct GroupedGradient<'a> {
    /// In f32. The experts' matrices lie one below the other.
    pub out: &'a Buffer,
    pub left: &'a Buffer,
    pub right: &'a Buffer,
    pub starts: &'a Buffer,
    pub scale: f32,
}
