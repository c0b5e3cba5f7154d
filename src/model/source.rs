//! What any kind of model file must offer.

use candle_core::{CpuStorage, DType, Storage, Tensor};

use crate::error::{Error, Result};
use crate::files::tensors::Tensors;
use crate::ops::Packed;

/// A base model's tensors under the names of the living model. One that is quantized can be read like any other.
pub trait Source: Tensors {
    fn names(&self) -> Vec<&str>;

    fn shape(&self, name: &str) -> Option<&[usize]>;

    /// Checks that a tensor is there with the right shape, and returns the type in which it is read.
    fn expect(&self, name: &str, shape: &[usize]) -> Result<DType>;

    /// The name that a tensor has in a merge.
    fn original_name<'a>(&'a self, name: &'a str) -> &'a str {
        name
    }

    /// A quantized matrix as it is stored, or that of each expert, and their hash. Each is [outputs, inputs], and
    /// an expert's gates come before its ups.
    fn packed(&self, name: &str) -> Result<Option<(Vec<Packed>, u64)>>;

    /// The hash that reading a table would give. It holds a few rows at a time, and checks that they are finite.
    fn hash_table(&self, name: &str) -> Result<u64>;

    /// An error in the contents of a tensor.
    fn damaged(&self, name: &str, cause: &str) -> Error;

    fn check_finite(&self, name: &str, values: &Tensor) -> Result<()> {
        if is_finite(values) { Ok(()) } else { Err(not_finite(self, name)) }
    }
}

pub fn not_finite(source: &(impl Source + ?Sized), name: &str) -> Error {
    let hint = format!("the base model's `{name}` is damaged: get the model again, or redo what wrote it");
    source.damaged(name, "it holds a NaN or an infinity").with_hint(hint)
}

/// Runs `read` on the bytes of a whole tensor of floats.
pub fn with_bytes<T>(tensor: &Tensor, read: impl FnOnce(&[u8]) -> T) -> T {
    let (storage, _) = tensor.storage_and_layout();
    read(match &*storage {
        Storage::Cpu(CpuStorage::BF16(values)) => bytemuck::cast_slice(values),
        Storage::Cpu(CpuStorage::F16(values)) => bytemuck::cast_slice(values),
        Storage::Cpu(CpuStorage::F32(values)) => bytemuck::cast_slice(values),
        _ => &[],
    })
}

/// Whether no element is NaN or infinite. Quantizing would hide such an element, or spread it over its block.
fn is_finite(tensor: &Tensor) -> bool {
    // These are the bits of the exponents of all elements in 16 bytes.
    let exponents = match tensor.dtype() {
        DType::BF16 => u128::MAX / 0xffff * 0x7f80,
        DType::F16 => u128::MAX / 0xffff * 0x7c00,
        _ => u128::MAX / 0xffff_ffff * 0x7f80_0000,
    };
    // Adding 1 to an exponent carries into the sign's bit only if all its bits are set.
    let ones = exponents & !(exponents << 1);
    let signs = exponents + ones;
    with_bytes(tensor, |bytes| {
        let (words, rest) = bytes.as_chunks();
        let mut last = [0; 16];
        last[..rest.len()].copy_from_slice(rest);
        let mut carries = (u128::from_le_bytes(last) & exponents) + ones;
        for word in words {
            carries |= (u128::from_le_bytes(*word) & exponents) + ones;
        }
        carries & signs == 0
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_element_that_is_not_finite_is_found_at_any_place_in_any_type() {
        for dtype in [DType::F32, DType::F16, DType::BF16] {
            let tensor = |values: &[f32]| Tensor::new(values, &candle_core::Device::Cpu)?.to_dtype(dtype);
            let finite: Vec<f32> = [65504.0, -65504.0, 0.0, -1e-7].into_iter().cycle().take(19).collect();
            assert!(is_finite(&tensor(&finite).unwrap()));
            for place in 0..finite.len() {
                for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
                    let mut values = finite.clone();
                    values[place] = bad;
                    assert!(!is_finite(&tensor(&values).unwrap()), "{dtype:?}: {bad} at {place}");
                }
            }
        }
    }
}
