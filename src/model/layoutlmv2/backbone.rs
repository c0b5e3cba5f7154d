//! The frozen visual backbone, in plain candle operations on the host. It has no backward pass.

use candle_core::{DType, Device::Cpu, Result, Tensor};

use super::page_image::SIDE;
use super::reader::Reader;
use super::resnet::{Bottleneck, ConvShape, NORM_PARTS, ResNet};

const NORM_EPSILON: f64 = 1e-5;

/// A convolution, with its frozen batch norm folded in.
pub struct Conv {
    weight: Tensor,
    /// [1, outputs, 1, 1]
    bias: Tensor,
    stride: usize,
    groups: usize,
}

impl Conv {
    pub fn load(reader: &mut Reader, shape: &ConvShape) -> crate::error::Result<Self> {
        let mut read = |name: &str| reader.read(&format!("{}.{name}", shape.path));
        let mut weight = read("weight")?;
        let bias = if shape.has_norm {
            let [gain, shift, mean, variance] = NORM_PARTS.map(|part| read(&format!("norm.{part}")));
            let scale = (gain? / (variance? + NORM_EPSILON)?.sqrt()?)?;
            weight = weight.broadcast_mul(&scale.reshape(((), 1, 1, 1))?)?;
            (shift? - (mean? * scale)?)?
        } else {
            read("bias")?
        };
        Ok(Self { weight, bias: bias.reshape((1, (), 1, 1))?, stride: shape.stride, groups: shape.groups })
    }

    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        x.conv2d(&self.weight, self.weight.dim(2)? / 2, self.stride, 1, self.groups)?
            .broadcast_add(&self.bias)
    }
}

impl Bottleneck<Conv> {
    fn apply(&self, x: Tensor) -> Result<Tensor> {
        let [narrow, mix, widen] = &self.path;
        let change = widen.apply(&mix.apply(&narrow.apply(&x)?.relu()?)?.relu()?)?;
        let residual = match &self.shortcut {
            Some(shortcut) => shortcut.apply(&x)?,
            None => x,
        };
        (change + residual)?.relu()
    }
}

impl ResNet<Conv> {
    /// From [SIDE, SIDE, 3] in RGB to [cells, channels], for a `grid` of [rows, columns].
    pub fn features(&self, pixels: Vec<u8>, grid: [usize; 2]) -> Result<Tensor> {
        let x = self.stem.apply(&self.normalized(pixels)?)?.relu()?;
        // After the ReLU, a border of zeros cannot change a maximum.
        let mut x = x.pad_with_zeros(2, 1, 1)?.pad_with_zeros(3, 1, 1)?.max_pool2d_with_stride(3, 2)?;
        let mut levels = Vec::new();
        for stage in &self.stages {
            x = stage.blocks.iter().try_fold(x, |x, block| block.apply(x))?;
            levels.push(stage.lateral.apply(&x)?);
        }
        let finest = levels[..levels.len() - 1]
            .iter()
            .rev()
            .try_fold(levels[levels.len() - 1].clone(), |coarser, level| {
                level + coarser.upsample_nearest2d(level.dim(2)?, level.dim(3)?)?
            })?;
        pool(&self.output.apply(&finest)?.squeeze(0)?, grid)
    }

    /// [1, 3, SIDE, SIDE] in BGR.
    fn normalized(&self, pixels: Vec<u8>) -> Result<Tensor> {
        let rgb = Tensor::from_vec(pixels, (1, SIDE, SIDE, 3), &Cpu)?.to_dtype(DType::F32)?;
        let [mean, std] = [&self.pixel_mean, &self.pixel_std].map(|values| Tensor::new(values, &Cpu));
        let bgr = rgb.index_select(&Tensor::new(&[2u32, 1, 0], &Cpu)?, 3)?;
        bgr.broadcast_sub(&mean?)?.broadcast_div(&std?)?.permute((0, 3, 1, 2))?.contiguous()
    }
}

/// PyTorch's adaptive average of [channels, height, width]: cells overlap where they do not divide it.
fn pool(map: &Tensor, [rows, columns]: [usize; 2]) -> Result<Tensor> {
    let part = |x: &Tensor, axis: usize, index: usize, count: usize| {
        let len = x.dim(axis)?;
        let start = index * len / count;
        x.narrow(axis, start, ((index + 1) * len).div_ceil(count) - start)
    };
    let cell = |at: usize| {
        part(&part(map, 1, at / columns, rows)?, 2, at % columns, columns)?.flatten_from(1)?.mean(1)
    };
    Tensor::stack(&(0..rows * columns).map(cell).collect::<Result<Vec<_>>>()?, 0)
}
