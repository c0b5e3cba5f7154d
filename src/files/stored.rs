//! Where a tensor lies in a safetensors or PyTorch file.

use safetensors::tensor::TensorInfo;

pub struct Stored {
    pub info: TensorInfo,
    /// The strides in elements, if the tensor does not lie row by row. Weights from TensorFlow lie transposed.
    pub strides: Option<Vec<usize>>,
}

impl Stored {
    /// A stride of 0, or an empty axis, lets a few bytes describe a tensor of any shape.
    pub fn fits_in(&self, file_bytes: u64) -> bool {
        let most = if self.info.shape.contains(&0) { u32::MAX.into() } else { file_bytes.saturating_mul(2) };
        let elements =
            self.info.shape.iter().try_fold(1_u64, |all, size| all.checked_mul(*size.max(&1) as u64));
        elements.is_some_and(|elements| elements <= most)
    }
}
