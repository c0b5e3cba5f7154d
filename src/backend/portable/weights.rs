//! Expands quantized matrices to f32. Codes, peaks and results are flat.

use candle_core::{DType, Device::Cpu, Result, Tensor};
use peft_kernels::quant::four_bit::{self, Levels};
use peft_kernels::quant::ggml;
use peft_kernels::quant::{dynamic, int8};

pub fn expand_int8(codes: &Tensor, row_peaks: &Tensor, [rows, cols]: [usize; 2]) -> Result<Tensor> {
    let table = Tensor::from_iter((0..=255u8).map(|code| f32::from(code.cast_signed())), &Cpu)?;
    let units = row_peaks.broadcast_div(&Tensor::new(int8::LEVELS, &Cpu)?)?;
    scale_blocks(&look_up(&table, codes)?, &units, cols)?.narrow(0, 0, rows * cols)
}

pub fn expand_four_bit(codes: &Tensor, peaks: &Tensor, levels: &Levels, len: usize) -> Result<Tensor> {
    // A byte's high nibble comes first.
    let pairs = (0..256).flat_map(|byte| [levels[byte / 16], levels[byte % 16]]);
    let table = Tensor::from_iter(pairs, &Cpu)?.reshape((256, 2))?;
    scale_blocks(&look_up(&table, codes)?.flatten_all()?, peaks, four_bit::BLOCK)?.narrow(0, 0, len)
}

/// The blocks' peaks of a matrix that is doubly quantized.
pub fn expand_peaks(codes: &Tensor, group_peaks: &Tensor, offset: f32) -> Result<Tensor> {
    let shares = look_up(&Tensor::new(&dynamic::SIGNED.levels, &Cpu)?, codes)?;
    let centred = scale_blocks(&shares, group_peaks, dynamic::BLOCK)?.narrow(0, 0, codes.elem_count())?;
    centred + f64::from(offset)
}

fn look_up(table: &Tensor, codes: &Tensor) -> Result<Tensor> {
    // candle reads the index 255 of a u8 tensor as "no row".
    table.index_select(&codes.to_dtype(DType::U32)?, 0)
}

/// Multiplies each block of values by its scale. A last block that is short is padded with zeros.
fn scale_blocks(values: &Tensor, scales: &Tensor, block: usize) -> Result<Tensor> {
    let padded = values.pad_with_zeros(0, 0, scales.elem_count() * block - values.elem_count())?;
    padded.reshape(((), block))?.broadcast_mul(&scales.unsqueeze(1)?)?.flatten_all()
}

/// candle lacks some of GGML's types, so this is the CPU's kernel in plain Rust. The tests hold it to llama.cpp.
pub fn expand_ggml(blocks: &Tensor, kind: ggml::Type, shape: [usize; 2]) -> Result<Tensor> {
    let blocks: Vec<u8> = blocks.to_vec1()?;
    Tensor::from_vec(ggml::View { kind, blocks: &blocks }.to_floats(), &shape, &candle_core::Device::Cpu)
}
