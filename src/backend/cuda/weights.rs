//! Launches `weights.cu`. The formats are those of `quant/`.

use candle_core::Tensor;

use super::driver::Argument::{Long, Real};
use super::program::{File, width_for};
use super::{Geometry, Gpu, size};
use crate::error::Result;

const THREADS: usize = 256;

/// A matrix in 4 bits, on the card.
pub struct FourBit<'a> {
    pub codes: &'a Tensor,
    pub levels: &'a Tensor,
    /// Of the blocks or, with `nested`, of their groups.
    pub peaks: &'a Tensor,
    /// The codes of the blocks' peaks, and the levels of those codes.
    pub nested: Option<(&'a Tensor, &'a Tensor)>,
    pub offset: f32,
}

/// Only int8's expansion depends on the width, but one program for all saves compiling a second.
fn program(matrix: &Tensor) -> Result<(File, candle_core::DType)> {
    Ok((File::Weights { width: width_for(matrix.dim(1)?) }, matrix.dtype()))
}

impl Gpu {
    /// `bounds` lie between the sorted levels, whose codes are `by_rank`.
    pub fn quantize_four_bit(
        &self,
        [codes, peaks]: [&Tensor; 2],
        source: &Tensor,
        bounds: &[f32],
        by_rank: &[u8],
    ) -> Result<()> {
        let (bounds, by_rank, len) = (self.upload(bounds)?, self.upload(by_rank)?, source.elem_count());
        let arguments = [
            codes.into(),
            peaks.into(),
            source.into(),
            (&bounds).into(),
            (&by_rank).into(),
            Long(len as i64),
        ];
        let geometry = Geometry::blocks(len.div_ceil(2 * THREADS), THREADS)?;
        self.launch(program(source)?, "quantize_four_bit", geometry, &arguments)
    }

    pub fn quantize_int8(&self, [codes, peaks]: [&Tensor; 2], source: &Tensor) -> Result<()> {
        let (rows, cols) = source.dims2()?;
        let arguments = [codes.into(), peaks.into(), source.into(), size(cols)?];
        self.launch(program(source)?, "quantize_int8", Geometry::rows(rows, cols)?, &arguments)
    }

    pub fn expand_four_bit(&self, out: &Tensor, weight: FourBit) -> Result<()> {
        let (FourBit { codes, levels, peaks, nested, offset }, len) = (weight, out.elem_count());
        let (peak_codes, peak_levels) = nested.unzip();
        let arguments = [
            out.into(),
            codes.into(),
            levels.into(),
            peaks.into(),
            peak_codes.into(),
            peak_levels.into(),
            Real(offset),
            Long(len as i64),
        ];
        let shared_bytes = size_of::<[f32; 16]>() as u32;
        let geometry = Geometry { shared_bytes, ..Geometry::blocks(len.div_ceil(8 * THREADS), THREADS)? };
        self.launch(program(out)?, "expand_four_bit", geometry, &arguments)
    }

    pub fn expand_int8(&self, out: &Tensor, [codes, peaks]: [&Tensor; 2]) -> Result<()> {
        let (rows, cols) = out.dims2()?;
        let arguments = [out.into(), codes.into(), peaks.into(), size(cols)?];
        self.launch(program(out)?, "expand_int8", Geometry::rows(rows, cols / width_for(cols))?, &arguments)
    }
}
