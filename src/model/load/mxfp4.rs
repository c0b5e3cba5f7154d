//! gpt-oss's experts in MXFP4. Their codes and scales are kept, in the order that GGML gives them.

use candle_core::{Device::Cpu, Tensor};
use peft_kernels::quant::ggml::Type::MXFP4;
use peft_kernels::random::Key;
use safetensors::Dtype;
use xxhash_rust::xxh3::xxh3_64;

use crate::error::Result;
use crate::files::tensors::TensorFiles;

pub const BLOCKS: &str = "_blocks";
pub const SCALES: &str = "_scales";
/// The bytes of a block's codes.
const CODE_BYTES: usize = MXFP4.block_len() / 2;

/// [experts, outputs, inputs] of the experts' layer `name`.
pub fn shape_of(files: &TensorFiles, name: &str) -> Result<[usize; 3]> {
    let [blocks, scales] = [BLOCKS, SCALES].map(|ending| format!("{name}{ending}"));
    let Some(&[experts, outputs, per_row, CODE_BYTES]) = files.shape(&blocks) else {
        return Err(files.damaged(&blocks, "it is not a stack of matrices in blocks of 32"));
    };
    files.check_shape(&scales, files.shape(&scales).unwrap_or_default(), &[experts, outputs, per_row])?;
    if let Some(other) = [&blocks, &scales].into_iter().find(|part| !files.holds(part, Dtype::U8)) {
        return Err(files.damaged(other, "it does not hold bytes"));
    }
    Ok([experts, outputs, per_row * MXFP4.block_len()])
}

/// GGML's blocks, as [experts, outputs, bytes of a row], and a hash of what the files hold.
pub fn read(files: &TensorFiles, name: &str) -> Result<(Tensor, u64)> {
    let [experts, outputs, inputs] = shape_of(files, name)?;
    let codes = files.read_bytes(&format!("{name}{BLOCKS}"))?;
    let scales = files.read_bytes(&format!("{name}{SCALES}"))?;
    let mut blocks = Vec::with_capacity(scales.len() * MXFP4.block_bytes());
    for (codes, scale) in codes.as_chunks::<CODE_BYTES>().0.iter().zip(&scales) {
        // In the files a byte has two neighbours, the first in its low half. In GGML they are 16 apart.
        let code = |at: usize| codes[at / 2] >> (at % 2 * 4) & 15;
        blocks.push(*scale);
        blocks.extend((0..CODE_BYTES).map(|at| code(at) | code(at + CODE_BYTES) << 4));
    }
    if !MXFP4.is_finite(&blocks) {
        return Err(files.damaged(&format!("{name}{SCALES}"), "it holds a NaN or an infinity"));
    }
    let hash = Key::new(xxh3_64(&codes)).with(xxh3_64(&scales)).bits();
    Ok((Tensor::from_vec(blocks, (experts, outputs, MXFP4.bytes(inputs)), &Cpu)?, hash))
}
