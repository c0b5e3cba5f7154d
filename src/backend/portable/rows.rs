//! Operations that treat each token's row by itself.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use candle_core::{D, Device::Cpu, Result, Tensor};
use peft_kernels::{Activation, Dropout, Norm};

use crate::backend::calls::Squash;

pub fn drop_out(x: &Tensor, dropout: Dropout) -> Result<Tensor> {
    let (rows, cols) = x.dims2()?;
    let factors = (0..rows).flat_map(|row| (0..cols).map(dropout.factors(row)));
    x * Tensor::from_iter(factors, &Cpu)?.reshape((rows, cols))?
}

pub fn normalize(x: &Tensor, norm: Norm, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let x = if norm.centred { x.broadcast_sub(&x.mean_keepdim(D::Minus1)?)? } else { x.clone() };
    let spread = (x.sqr()?.mean_keepdim(D::Minus1)? + f64::from(norm.epsilon))?.sqrt()?;
    let weighted = x.broadcast_div(&spread)?.broadcast_mul(weight)?;
    match bias {
        Some(bias) => weighted.broadcast_add(bias),
        None => Ok(weighted),
    }
}

/// The inputs are the rows, the cosines and the sines.
pub fn rotate([x, cos, sin]: [&Tensor; 3], direction: f32) -> Result<Tensor> {
    let (tokens, half) = cos.dims2()?;
    let cos = cos.unsqueeze(1)?;
    let sin = (sin * f64::from(direction))?.unsqueeze(1)?;
    let heads = x.reshape((tokens, (), 2 * half))?;
    let low = heads.narrow(2, 0, half)?;
    let high = heads.narrow(2, half, half)?;
    let turned_low = (low.broadcast_mul(&cos)? - high.broadcast_mul(&sin)?)?;
    let turned_high = (high.broadcast_mul(&cos)? + low.broadcast_mul(&sin)?)?;
    Tensor::cat(&[turned_low, turned_high], 2)?.reshape(x.shape())
}

/// The GELUs are spelt out, because candle's own gradients of them have constants of only six digits.
pub fn activation(x: &Tensor, activation: Activation) -> Result<Tensor> {
    match activation {
        Activation::Silu => x.silu(),
        Activation::Gelu => (((x * FRAC_1_SQRT_2)?.erf()? + 1.0)? * x)? * 0.5,
        Activation::GeluTanh => {
            let inner = ((x + ((x.sqr()? * x)? * 0.044_715)?)? * FRAC_2_PI.sqrt())?;
            ((inner.tanh()? + 1.0)? * x)? * 0.5
        }
    }
}

pub fn squash(x: &Tensor, kind: Squash) -> Result<Tensor> {
    match kind {
        Squash::Tanh => x.tanh(),
        Squash::Relu => x.relu(),
    }
}

/// [tokens, 1]: the log-probability of each token's target.
pub fn target_log_probs(logits: &Tensor, targets: &[u32], cap: Option<f32>) -> Result<Tensor> {
    let capped = match cap.map(f64::from) {
        Some(cap) => ((logits / cap)?.tanh()? * cap)?,
        None => logits.clone(),
    };
    let shifted = capped.broadcast_sub(&capped.max_keepdim(D::Minus1)?.detach())?;
    let chosen = shifted.gather(&Tensor::new(targets, &Cpu)?.unsqueeze(1)?, 1)?;
    chosen - shifted.exp()?.sum_keepdim(D::Minus1)?.log()?
}
