//! Matrices in 8-bit floats, with a scale for each block or for the whole.

use candle_core::{DType, Device::Cpu, Tensor};
use peft_kernels::random::Key;
use rayon::prelude::*;

use crate::error::Result;
use crate::files::tensors::{TensorFiles, Tensors};

/// The tensor that the codes of `name` are multiplied by.
pub fn scales_name(name: &str) -> String {
    format!("{name}_scale_inv")
}

/// Whether a tensor only describes one in FP8. Activations are not quantized here, so their scales have no use.
pub fn is_part(name: &str) -> bool {
    name.ends_with("_scale_inv") || name.ends_with("activation_scale")
}

/// A float with four bits of exponent and three of fraction. It has no infinities, and its largest code is NaN.
fn value_of(code: u8) -> f32 {
    let exponent = i32::from(code >> 3 & 15);
    let fraction = f32::from(code & 7);
    let magnitude = match exponent {
        _ if code & 127 == 127 => f32::NAN,
        0 => fraction / 512.0,
        _ => (8.0 + fraction) * 2f32.powi(exponent - 10),
    };
    if code >= 128 { -magnitude } else { magnitude }
}

/// A matrix or a stack of them in f32, and the hash of its codes and scales.
pub fn read(files: &TensorFiles, name: &str, block: Option<[usize; 2]>) -> Result<(Tensor, u64)> {
    let shape = files.shape(name).unwrap_or_default();
    let &[.., rows @ (1..), cols @ (1..)] = shape else {
        return Err(files.damaged(name, "it is not a matrix"));
    };
    let codes = files.read_bytes(name)?;
    let (scales, hash_of_scales) = files.read_hashed(&scales_name(name))?;
    let scales: Vec<f32> = scales.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?;
    let matrices = codes.len() / (rows * cols);
    let [block_rows, block_cols] = block.filter(|_| scales.len() != matrices).unwrap_or([rows, cols]);
    let [down, across] = [rows.div_ceil(block_rows), cols.div_ceil(block_cols)];
    if scales.len() != matrices * down * across {
        let cause = format!(
            "it has {} scales, and blocks of {block_rows} × {block_cols} need {}",
            scales.len(),
            matrices * down * across
        );
        return Err(files.damaged(&scales_name(name), cause));
    }

    let table: [f32; 256] = std::array::from_fn(|code| value_of(code as u8));
    let mut values = vec![0.0; codes.len()];
    values.par_chunks_mut(cols).zip(codes.par_chunks(cols)).enumerate().for_each(|(row, (values, codes))| {
        let scales = &scales[(row / rows * down + row % rows / block_rows) * across..];
        for ((values, codes), scale) in
            values.chunks_mut(block_cols).zip(codes.chunks(block_cols)).zip(scales)
        {
            for (value, code) in values.iter_mut().zip(codes) {
                *value = table[usize::from(*code)] * scale;
            }
        }
    });
    let hash = Key::new(xxhash_rust::xxh3::xxh3_64(&codes)).with(hash_of_scales).bits();
    Ok((Tensor::from_vec(values, shape, &Cpu)?, hash))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// These are from the Open Compute Project's specification of E4M3.
    #[test]
    fn codes_have_the_values_of_the_specification() {
        let cases = [
            (0x7e, 448.0),
            (0x08, 2f32.powi(-6)),
            (0x07, 0.875 * 2f32.powi(-6)),
            (0x01, 2f32.powi(-9)),
            (0xb8, -1.0),
        ];
        for (code, value) in cases {
            assert_eq!(value_of(code), value);
        }
        assert!(value_of(0x7f).is_nan() && value_of(0xff).is_nan());
    }
}
