//! Operations that treat each token's row by itself.

use peft_kernels::Divergence;
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use candle_core::{D, Device::Cpu, Result, Tensor};
use peft_kernels::{Activation, Dropout, Norm, SparseRows};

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
pub fn rotate([x, cos, sin]: [&Tensor; 3], head_dim: usize, direction: f32) -> Result<Tensor> {
    let (tokens, half) = cos.dims2()?;
    let cos = cos.unsqueeze(1)?;
    let sin = (sin * f64::from(direction))?.unsqueeze(1)?;
    let heads = x.reshape((tokens, (), head_dim))?;
    let low = heads.narrow(2, 0, half)?;
    let high = heads.narrow(2, half, half)?;
    let turned_low = (low.broadcast_mul(&cos)? - high.broadcast_mul(&sin)?)?;
    let turned_high = (high.broadcast_mul(&cos)? + low.broadcast_mul(&sin)?)?;
    let mut parts = vec![turned_low, turned_high];
    if head_dim > 2 * half {
        parts.push(heads.narrow(2, 2 * half, head_dim - 2 * half)?);
    }
    Tensor::cat(&parts, 2)?.reshape(x.shape())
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
        Activation::Sigmoid => sigmoid(x),
        // A copy would not pass a gradient back.
        Activation::Identity => x * 1.0,
        Activation::ClampedSwiglu => {
            let gate = clamped(x, f32::NEG_INFINITY, Activation::LIMIT)?;
            sigmoid(&(&gate * f64::from(Activation::SLOPE))?)? * gate
        }
    }
}

pub fn gated(gate: &Tensor, up: &Tensor, kind: Activation) -> Result<Tensor> {
    let factor = match kind {
        Activation::ClampedSwiglu => (clamped(up, -Activation::LIMIT, Activation::LIMIT)? + 1.0)?,
        _ => up.clone(),
    };
    activation(gate, kind)? * factor
}

/// By way of tanh, whose gradient stays finite.
pub(super) fn sigmoid(x: &Tensor) -> Result<Tensor> {
    (x * 0.5)?.tanh()?.affine(0.5, 0.5)
}

/// A value at a bound passes its whole gradient, as in PyTorch. candle's `clamp` would halve it.
fn clamped(x: &Tensor, least: f32, most: f32) -> Result<Tensor> {
    let bounded = x.detach().clamp(least, most)?;
    bounded.eq(x)?.where_cond(x, &bounded)
}

/// Each entry's row of the sparse matrix.
pub(super) fn rows_of_entries(mixing: &SparseRows) -> Result<Tensor> {
    let rows = (0..mixing.rows()).flat_map(|row| mixing.entries_of(row).map(move |_| row as u32));
    Tensor::from_iter(rows, &Cpu)
}

/// `mixing · x`
pub fn mix_rows(x: &Tensor, mixing: &SparseRows) -> Result<Tensor> {
    let zeros = Tensor::zeros((mixing.rows(), x.dim(1)?), x.dtype(), &Cpu)?;
    if mixing.sources.is_empty() {
        return Ok(zeros);
    }
    let mut terms = x.index_select(&Tensor::new(&mixing.sources[..], &Cpu)?, 0)?;
    if let Some(weights) = &mixing.weights {
        terms = terms.broadcast_mul(&Tensor::new(&weights[..], &Cpu)?.unsqueeze(1)?)?;
    }
    zeros.index_add(&rows_of_entries(mixing)?, &terms, 0)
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

/// [tokens, 1] each: the divergence of the `student`'s softmax from the `teacher`'s, and the student's entropy.
pub fn divergence(student: &Tensor, teacher: &Tensor, settings: Divergence) -> Result<[Tensor; 2]> {
    let log_softmax = |logits: &Tensor, cap: Option<f32>| {
        let mut logits = logits.narrow(1, 0, settings.vocabulary)?;
        if let Some(cap) = cap.map(f64::from) {
            logits = ((logits / cap)?.tanh()? * cap)?;
        }
        let shifted = logits.broadcast_sub(&logits.max_keepdim(D::Minus1)?.detach())?;
        let shifted = (shifted / f64::from(settings.temperature))?;
        shifted.broadcast_sub(&shifted.exp()?.sum_keepdim(D::Minus1)?.log()?)
    };
    let student = log_softmax(student, settings.caps[0])?;
    let teacher = log_softmax(teacher, settings.caps[1])?;
    let kl = |own: &Tensor, other: &Tensor| (own.exp()? * (own - other)?)?.sum_keepdim(D::Minus1);
    let beta = f64::from(settings.beta);
    let divergence = if beta == 0.0 {
        kl(&teacher, &student)?
    } else if beta == 1.0 {
        kl(&student, &teacher)?
    } else {
        let mixture = ((student.exp()? * (1.0 - beta))? + (teacher.exp()? * beta)?)?;
        // The floor keeps the logarithm's own gradient finite.
        let mixture = (mixture + 1e-30)?.log()?;
        ((kl(&teacher, &mixture)? * beta)? + (kl(&student, &mixture)? * (1.0 - beta))?)?
    };
    Ok([divergence, (student.exp()? * &student)?.sum_keepdim(D::Minus1)?.neg()?])
}
