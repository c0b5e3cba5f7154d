//! Launches `adamw.cu`.

use candle_core::{DType, Tensor};

use super::driver::Argument::{Real, Word};
use super::program::File;
use super::{Geometry, Gpu, int, size};
use crate::error::Result;
use peft_kernels::AdamStep;

/// The kernel's `BLOCK`.
const BLOCK: usize = 256;
/// Squares that one block sums in f32; the host adds those sums in f64.
pub const STRETCH: usize = 16 * BLOCK;

/// One trained tensor.
pub struct Entry<'a> {
    pub weights: &'a Tensor,
    pub gradients: &'a Tensor,
    /// A 16-bit copy of the weights, which is kept up to date.
    pub rounded: Option<&'a Tensor>,
    pub state: Option<Tensor>,
    pub coded: bool,
}

impl Gpu {
    /// The kernel's `Entry` for each, and how many blocks of `stretch` values they come to.
    fn entry_table(&self, entries: &[Entry], stretch: usize) -> Result<(Tensor, usize)> {
        let (mut words, mut blocks) = (Vec::new(), 0);
        for entry in entries {
            for tensor in [Some(entry.weights), Some(entry.gradients), entry.rounded, entry.state.as_ref()] {
                let address = tensor.map_or(Ok(0), |tensor| self.driver.address(tensor))?;
                words.extend([address as u32, (address >> 32) as u32]);
            }
            let len = entry.weights.elem_count();
            words.extend([int(len)? as u32, entry.coded.into(), int(blocks)? as u32, 0]);
            blocks += len.div_ceil(stretch);
        }
        Ok((self.upload(&words)?, blocks))
    }

    /// Waits for the result. `dtype` only picks a program that the update needs anyway.
    pub fn squared_gradient_norm(&self, entries: &[Entry], dtype: DType) -> Result<f64> {
        let (table, blocks) = self.entry_table(entries, STRETCH)?;
        let sums = Tensor::zeros(blocks, DType::F32, self.device())?;
        let arguments = [(&sums).into(), (&table).into(), size(entries.len())?, Word(STRETCH as u32)];
        self.launch((File::AdamW, dtype), "sum_squares", Geometry::blocks(blocks, BLOCK)?, &arguments)?;
        Ok(self.download(&sums)?.into_iter().map(f64::from).sum())
    }

    /// Updates entries that all have state, and clears their gradients. `books` holds the levels and then
    /// the upper bounds of the means' codebook, and likewise of the variances'.
    pub fn adamw(&self, entries: &[Entry], dtype: DType, books: &Tensor, step: &AdamStep) -> Result<()> {
        let (table, blocks) = self.entry_table(entries, BLOCK)?;
        let constants = [
            step.gradient_scale,
            step.betas[0],
            step.betas[1],
            step.beta_complements[0],
            step.beta_complements[1],
            step.epsilon,
            step.decay,
            step.step_size,
            step.variance_correction,
        ];
        let arguments =
            [&[(&table).into(), size(entries.len())?, books.into()], &constants.map(Real)[..]].concat();
        self.launch((File::AdamW, dtype), "update", Geometry::blocks(blocks, BLOCK)?, &arguments)
    }
}
