//! The head: from hidden states to the log-probabilities of their targets, never holding all logits.

use candle_core::{D, DType, Tensor};

use super::matmul::{Left, sum};
use super::value::with_mats;
use super::weight::RowRange;
use super::{Backend, Operation, Value, Weight, Work, scale_rows};
use crate::backend::cuda::Gpu;
use crate::error::{Error, Result};
use peft_kernels::cpu::matmul::{self, IntegerRows, Right, Rows, Start, Term};
use peft_kernels::cpu::rowwise::{RunningSoftmax, absorb_logits};
use peft_kernels::cpu::{Isa, Mat, MatMut};

/// The CPU's form takes the vocabulary in parts, and so reads the head once whatever the batch.
pub(super) const VOCABULARY_PART: usize = 1536;
/// The portable form takes the tokens in parts.
pub(super) const TOKEN_PART: usize = 128;
/// So does the GPU's. With fewer rows, a product waits for the head's bytes instead of computing.
pub(super) const GPU_TOKEN_PART: usize = 512;

pub struct LogProbs {
    /// [tokens, 1], in f32.
    pub values: Value,
    /// Each token's gradient of its value by its hidden state, [tokens, channels]. A loss that is a
    /// function of the values has only to scale these rows.
    pub(super) gradients: Option<Value>,
}

impl LogProbs {
    /// The gradient, by the hidden states, of the sum of each value times its factor.
    pub fn gradient(&self, factors: &[f32]) -> Result<Value> {
        scale_rows(
            self.gradients.as_ref().ok_or_else(|| Error::failure("the head kept no gradients"))?,
            factors,
        )
    }
}

/// The matrix, and the cap of its logits: they become `cap × tanh(logit / cap)`.
type Head<'a> = (&'a Weight, Option<f32>);

/// The memory that [`target_log_probs`] and its caller take, besides the head itself.
pub fn head_bytes(tokens: usize, [vocabulary, channels]: [usize; 2], on_gpu_as: Option<DType>) -> usize {
    let element = on_gpu_as.map_or(4, |dtype| dtype.size_in_bytes());
    let on_gpu = |_| tokens.min(GPU_TOKEN_PART) * vocabulary * (4 + element);
    on_gpu_as.map_or(tokens * VOCABULARY_PART * 4, on_gpu) + 4 * tokens * channels * element
}

/// All logits, for the few tokens from which text is generated.
pub fn logits(hidden: &Value, head: &Weight) -> Result<Vec<f32>> {
    sum(None, &[Left::new(hidden).times_transposed(head)])?.to_vec()
}

pub fn target_log_probs(
    hidden: &Value,
    (head, cap): Head,
    targets: &[u32],
    with_gradients: bool,
) -> Result<LogProbs> {
    let device = hidden.device();
    device.expect_same("the head", head.device())?;
    let products = 1 + usize::from(with_gradients);
    let _timer = device.time(Work::Head, products * 2 * hidden.tensor().elem_count() * head.shape()[0]);
    let (isa, integers) = match device.backend_for(Operation::Head) {
        Backend::Portable => return reference(hidden, (head, cap), targets, with_gradients),
        Backend::Gpu(gpu) => return on_gpu(gpu, hidden, (head, cap), targets, with_gradients),
        Backend::Cpu { isa, integers } => (*isa, *integers),
    };
    let [tokens, channels] = hidden.shape();
    let logits = Value::scratch(device, [tokens, VOCABULARY_PART])?;
    let gradients = Value::scratch(device, [tokens, if with_gradients { channels } else { 0 }])?;
    let locked = head.lock()?;
    let fused = Fused { isa, integers, head: &locked.matrix()?, cap, targets };
    let values = with_mats([hidden], |[hidden]| {
        logits.write(|logits| gradients.write(|gradients| fused.run(hidden, logits, gradients)))?
    })?;
    let values = Value::from_vec(device, values, [tokens, 1])?;
    Ok(LogProbs { values, gradients: with_gradients.then_some(gradients) })
}

fn on_gpu(
    gpu: &Gpu,
    hidden: &Value,
    (head, cap): Head,
    targets: &[u32],
    with_gradients: bool,
) -> Result<LogProbs> {
    let (device, tokens) = (hidden.device(), targets.len());
    let part_shape = [tokens.min(GPU_TOKEN_PART), head.shape()[0]];
    let (head, targets) = (head.expanded()?, gpu.upload(targets)?);
    let values = Value::scratch_as(device, [tokens, 1], DType::F32)?;
    let logits = Value::scratch_as(device, part_shape, DType::F32)?;
    let wanted = |shape| with_gradients.then(|| Value::scratch(device, shape)).transpose();
    let (d_logits, gradients) = (wanted(part_shape)?, wanted(hidden.shape())?);
    // It lifts probabilities down to 1e-8 above f16's subnormals.
    let magnify = 4096.0;
    for first in (0..tokens).step_by(GPU_TOKEN_PART) {
        let count = GPU_TOKEN_PART.min(tokens - first);
        let (these, top) =
            (|all: &Tensor| all.narrow(0, first, count), |part: &Value| part.tensor().narrow(0, 0, count));
        let (logits, d_logits) = (top(&logits)?, d_logits.as_ref().map(top).transpose()?);
        gpu.multiply(&logits, false, [(&these(hidden.tensor())?, false), (head.tensor(), true)], 1.0)?;
        let gradient = (d_logits.as_ref(), device.dtype());
        gpu.target_log_probs(&these(values.tensor())?, gradient, [&logits, &these(&targets)?], magnify, cap)?;
        if let (Some(d_logits), Some(gradients)) = (d_logits, &gradients) {
            let factors = [(&d_logits, false), (head.tensor(), false)];
            gpu.multiply(&these(gradients.tensor())?, false, factors, magnify.recip())?;
        }
    }
    Ok(LogProbs { values, gradients })
}

struct Fused<'a> {
    isa: Isa,
    integers: bool,
    head: &'a dyn Rows,
    cap: Option<f32>,
    targets: &'a [u32],
}

impl Fused<'_> {
    /// `gradients` is empty when they are not wanted.
    fn run(&self, hidden: Mat, logits: &mut [f32], gradients: &mut [f32]) -> Vec<f32> {
        let (isa, tokens, [vocabulary, channels]) = (self.isa, hidden.rows(), self.head.shape());
        let round = |left: Mat| self.integers.then(|| IntegerRows::new(isa, left));
        let multiply = |out: MatMut, start, left: Mat, rounded: &Option<IntegerRows>, right: Right| {
            let left = rounded.as_ref().map_or(matmul::Left::Float(left), matmul::Left::Integer);
            matmul::multiply(isa, out, start, &[Term { left, right, scale: 1.0 }]);
        };
        let mut states: Vec<_> =
            self.targets.iter().map(|target| RunningSoftmax::new(*target as usize, self.cap)).collect();
        let rounded_hidden = round(hidden);
        gradients.fill(0.0);
        for first in (0..vocabulary).step_by(VOCABULARY_PART) {
            let part = RowRange(self.head, first..vocabulary.min(first + VOCABULARY_PART));
            let width = part.1.len();
            let logits = &mut logits[..tokens * width];
            multiply(
                MatMut::new(logits, tokens, width),
                Start::Zero,
                hidden,
                &rounded_hidden,
                Right::Transposed(&part),
            );
            absorb_logits(isa, &mut states, logits, first, gradients);
            if !gradients.is_empty() {
                let weights = Mat::new(logits, tokens, width);
                multiply(
                    MatMut::new(gradients, tokens, channels),
                    Start::Kept,
                    weights,
                    &round(weights),
                    Right::Straight(&part),
                );
            }
        }
        // The target's own term is added in f32: it is far larger than the others, or cancels them.
        let mut target_row = vec![0.0; channels];
        for ((gradient, state), target) in gradients.chunks_mut(channels).zip(&states).zip(self.targets) {
            self.head.read_row(isa, *target as usize, 0, &mut target_row);
            state.finish_gradient(gradient, &target_row);
        }
        states.iter().map(RunningSoftmax::log_prob).collect()
    }
}

fn reference(hidden: &Value, (head, cap): Head, targets: &[u32], with_gradients: bool) -> Result<LogProbs> {
    let head = head.expand()?;
    let (mut values, mut gradients) = (Vec::new(), Vec::new());
    for (index, targets) in targets.chunks(TOKEN_PART).enumerate() {
        let states = hidden.tensor().narrow(0, index * TOKEN_PART, targets.len())?.to_dtype(DType::F32)?;
        // Starting the graph at the logits spares autograd the head's own gradient.
        let logits = candle_core::Var::from_tensor(&states.matmul(&head.t()?)?)?;
        let capped = cap
            .map(f64::from)
            .map_or(Ok(logits.as_tensor().clone()), |cap| (logits.as_tensor() / cap)?.tanh()? * cap)?;
        let shifted = capped.broadcast_sub(&capped.max_keepdim(D::Minus1)?.detach())?;
        let chosen = shifted.gather(&Tensor::new(targets, head.device())?.unsqueeze(1)?, 1)?;
        let log_probs = (chosen - shifted.exp()?.sum_keepdim(D::Minus1)?.log()?)?;
        values.push(log_probs.detach());
        if with_gradients && let Some(d_logits) = log_probs.sum_all()?.backward()?.get(&logits) {
            gradients.push(d_logits.matmul(&head)?.detach());
        }
    }
    let gradients =
        with_gradients.then(|| Value::rounded(hidden.device(), &Tensor::cat(&gradients, 0)?)).transpose()?;
    Ok(LogProbs { values: Value::adopt(hidden.device(), Tensor::cat(&values, 0)?)?, gradients })
}
