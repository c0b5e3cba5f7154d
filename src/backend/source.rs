//! A matrix in any format, as an accelerator's kernels read it.

use peft_kernels::quant::four_bit::Levels;
use peft_kernels::quant::ggml;

use super::buffer::Buffer;

/// A frozen matrix has the shape of what it fills.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    Zeros,
    /// `scale × values`, which are f32, from the column `first_col` on. The other columns are zeros.
    Floats {
        values: &'a Buffer,
        first_col: usize,
        scale: f32,
    },
    Dense(&'a Buffer),
    Int8 {
        codes: &'a Buffer,
        peaks: &'a Buffer,
    },
    /// The fields are those of `ExpandFourBit`.
    FourBit {
        codes: &'a Buffer,
        levels: &'a Levels,
        peaks: &'a Buffer,
        peak_codes: Option<&'a Buffer>,
        peak_offset: f32,
    },
    Ggml {
        blocks: &'a Buffer,
        kind: ggml::Type,
    },
}
