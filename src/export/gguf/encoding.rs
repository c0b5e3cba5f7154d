//! A tensor's bytes in one of GGML's types.

use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{DType, Device::Cpu, Tensor};
use rayon::prelude::*;

use crate::error::{Error, Result};

/// About so many weights are held in f32 at a time, and so many go to one thread.
const BAND: usize = 1 << 22;
const PIECE: usize = 1 << 16;

/// The format's number for a type.
pub(super) fn code(dtype: GgmlDType) -> Result<u32> {
    Ok(match dtype {
        GgmlDType::F32 => 0,
        GgmlDType::F16 => 1,
        GgmlDType::Q4_0 => 2,
        GgmlDType::Q8_0 => 8,
        GgmlDType::Q4K => 12,
        GgmlDType::Q5K => 13,
        GgmlDType::Q6K => 14,
        GgmlDType::BF16 => 30,
        other => return Err(Error::failure(format!("cannot write {other:?} to a GGUF file"))),
    })
}

pub(super) fn bytes_of(dtype: GgmlDType, weights: usize) -> usize {
    weights / dtype.block_size() * dtype.type_size()
}

/// Gives `put` the bytes of a tensor, some rows at a time.
pub(super) fn encode(
    name: &str,
    tensor: &Tensor,
    dtype: GgmlDType,
    mut put: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let rows = tensor.dim(0)?;
    let step = BAND.div_ceil(tensor.elem_count() / rows);
    for first in (0..rows).step_by(step) {
        let band = tensor.narrow(0, first, step.min(rows - first))?;
        let values: Vec<f32> = band.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?;
        check_range(name, &values, dtype)?;
        // A copy each, since candle's quantizer reads a tensor's whole storage.
        let quantize = |piece: &[f32]| Ok(QTensor::quantize(&Tensor::new(piece, &Cpu)?, dtype)?);
        let pieces = values.par_chunks(PIECE).map(quantize).collect::<Result<Vec<_>>>()?;
        pieces.iter().try_for_each(|piece| put(&piece.data()?))?;
    }
    Ok(())
}

/// The blocks of the quantized types have their scales in f16.
fn check_range(name: &str, values: &[f32], dtype: GgmlDType) -> Result<()> {
    let is_wide = matches!(dtype, GgmlDType::F32 | GgmlDType::BF16);
    let largest = if is_wide { half::bf16::MAX.to_f32() } else { half::f16::MAX.to_f32() };
    if values.iter().all(|value| value.abs() <= largest) {
        return Ok(());
    }
    let cause = format!("`{name}` is not finite in {}", format!("{dtype:?}").to_lowercase());
    let damaged = "the model's or the adapter's weights are damaged";
    let hint =
        if is_wide { String::new() } else { "use --dtype bf16 or f32; if that fails too, ".to_owned() };
    Err(Error::input(cause, hint + damaged))
}
