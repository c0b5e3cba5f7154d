//! An embedding or a language head that is trained, through an adapter or whole.

use candle_core::{D, Tensor};

use super::matmul::{Left, accumulate, sum};
use super::rowwise::gather;
use super::{Deferred, Dense, Lora, Parameter, Projection, Tape, Value, Var, dense, portable, project};
use crate::error::{Error, Result};
use peft_kernels::Dropout;

/// The head holds the logits of so many tokens at a time, and computes them again for its backward pass.
const TOKEN_PART: usize = 128;

#[derive(Clone, Copy)]
pub enum TrainedEmbedding<'a> {
    /// A is [rank, vocabulary], and B [channels, rank].
    Adapted(&'a Lora),
    Whole(&'a Dense),
}

impl TrainedEmbedding<'_> {
    /// The tokens' vectors. `frozen` gives those of the base.
    pub fn rows(self, tokens: &[u32], frozen: impl FnOnce() -> Result<Value>) -> Result<Value> {
        match self {
            Self::Whole(Dense { weight, .. }) => {
                gather(weight.value.device(), weight.operand().tensor(), tokens)
            }
            Self::Adapted(lora) => {
                let reduced = columns_of_a(lora, tokens)?;
                let reduced = Left::new(&reduced);
                sum(Some(&frozen()?), &[reduced.times_transposed(lora.b.operand()).scaled(lora.scale)])
            }
        }
    }

    /// Adds to its gradients, given that of [`Self::rows`].
    pub fn backward(self, tokens: &[u32], d_rows: &Value) -> Result<()> {
        match self {
            Self::Whole(Dense { weight, .. }) => scatter(weight, 0, tokens, &d_rows.widened()?),
            Self::Adapted(lora) => {
                let reduced = columns_of_a(lora, tokens)?;
                accumulate(&lora.b.gradient, Left::transposed(d_rows).times(&reduced).scaled(lora.scale))?;
                let d_reduced = sum(None, &[Left::new(d_rows).times(lora.b.operand()).scaled(lora.scale)])?;
                scatter(&lora.a, 1, tokens, &d_reduced.widened()?.t()?)
            }
        }
    }
}

/// As [tokens, rank].
fn columns_of_a(lora: &Lora, tokens: &[u32]) -> Result<Value> {
    portable::forward([&lora.a.value], |[a]| a.index_select(&Tensor::new(tokens, a.device())?, 1)?.t())
}

/// Adds each of `gradients`' lines along `axis` to the line of its token, in place and in order.
fn scatter(table: &Parameter, axis: usize, tokens: &[u32], gradients: &Tensor) -> Result<()> {
    let devices =
        Tensor::new(tokens, gradients.device())?.unsqueeze(1 - axis)?.broadcast_as(gradients.shape())?;
    Ok(table.gradient.tensor().scatter_add_set(&devices.contiguous()?, &gradients.contiguous()?, axis)?)
}

#[derive(Clone, Copy)]
pub enum TrainedHead<'a> {
    Adapted(Projection<'a>),
    Whole(&'a Dense),
}

impl<'a> TrainedHead<'a> {
    /// `x` has the tokens from number `first` on.
    fn apply(self, tape: &mut Tape<'a>, x: &Var, first: usize) -> Result<Deferred<'a>> {
        match self {
            Self::Whole(layer) => dense(tape, x, layer).map(Deferred::from),
            Self::Adapted(layer) => {
                let dropout =
                    layer.dropout.map(|all| Dropout { token_keys: &all.token_keys[first..], ..all });
                project(tape, x, [Projection { dropout, ..layer }]).map(|[logits]| logits.into())
            }
        }
    }

    /// All logits, before any cap.
    pub fn logits(self, hidden: &Value) -> Result<Vec<f32>> {
        Tape::run(hidden.clone(), |tape, x| self.apply(tape, &x, 0))?.to_vec()
    }

    /// The targets' log-probabilities, [tokens, 1] in f32.
    pub fn log_probs(self, hidden: &Value, targets: &[u32], cap: Option<f32>) -> Result<Value> {
        in_parts(hidden, |first, x| {
            let targets = &targets[first..][..x.shape()[0]];
            let logits = Tape::run(x, |tape, x| self.apply(tape, &x, first))?;
            Value::adopt(hidden.device(), chosen_log_probs(&logits.widened()?, targets, cap)?)
        })
    }

    /// Of the sum of each log-probability times its factor: adds to the head's gradients, and returns that
    /// of `hidden`.
    pub fn backward(
        self,
        hidden: &Value,
        targets: &[u32],
        cap: Option<f32>,
        factors: &[f32],
    ) -> Result<Value> {
        in_parts(hidden, |first, x| {
            let these = first..first + x.shape()[0];
            let factors =
                Value::from_vec(hidden.device(), factors[these.clone()].to_vec(), [these.len(), 1])?;
            let (logits, recording) = Tape::record(x, true, |tape, x| self.apply(tape, &x, first))?;
            let form = |[logits]: [&Tensor; 1]| chosen_log_probs(logits, &targets[these], cap);
            let [d_logits] = portable::backward([&logits.get()?.value], &factors, form)?;
            recording.backward(d_logits)?.ok_or_else(|| Error::failure("the head passed no gradient back"))
        })
    }
}

/// Joins what `work` makes of each part of the tokens, which it gets with the number of its first.
fn in_parts(hidden: &Value, work: impl Fn(usize, Value) -> Result<Value>) -> Result<Value> {
    let (device, tokens): (_, Vec<u32>) = (hidden.device(), (0..hidden.shape()[0] as u32).collect());
    let run = |rows: &[u32]| work(rows[0] as usize, gather(device, hidden.tensor(), rows)?);
    let parts = tokens.chunks(TOKEN_PART).map(run).collect::<Result<Vec<_>>>()?;
    match &parts[..] {
        // candle would return a view of it, which may not outlive its buffer.
        [only] => Ok(only.clone()),
        _ => Value::adopt(device, Tensor::cat(&parts.iter().map(Value::tensor).collect::<Vec<_>>(), 0)?),
    }
}

fn chosen_log_probs(logits: &Tensor, targets: &[u32], cap: Option<f32>) -> candle_core::Result<Tensor> {
    let capped = cap.map(f64::from).map_or(Ok(logits.clone()), |cap| (logits / cap)?.tanh()? * cap)?;
    let shifted = capped.broadcast_sub(&capped.max_keepdim(D::Minus1)?.detach())?;
    let chosen = shifted.gather(&Tensor::new(targets, logits.device())?.unsqueeze(1)?, 1)?;
    chosen - shifted.exp()?.sum_keepdim(D::Minus1)?.log()?
}
