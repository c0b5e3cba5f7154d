//! An embedding or a language head that is trained, through an adapter or whole.

use candle_core::{DType, Device::Cpu, Tensor};
use peft_kernels::Dropout;

use super::decoding::{Decoding, Layer, multiply};
use super::dense::{Dense, dense};
use super::host;
use super::lora::{Lora, Projection};
use super::matmul::{Left, Start, accumulate, sum, sum_from};
use super::parameter::Parameter;
use super::project::project;
use super::rows::gather;
use super::tape::{Deferred, Tape, Var};
use super::value::{Value, expect_below, expect_shape, optional_buffer};
use crate::backend::calls::{AddToTable, GatherColumns, TargetLogProbs};
use crate::backend::{Accelerator, Operation, portable};
use crate::error::{Error, Result};

/// The head holds the logits of so many tokens at a time, and computes them again for its backward pass.
pub(super) const TOKEN_PART: usize = 128;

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
            Self::Whole(table) => gather(table.weight.operand(), tokens),
            Self::Adapted(lora) => {
                let reduced = gather_columns(&lora.a.value, tokens)?;
                let reduced = Left::new(&reduced);
                let adapter = reduced.times_transposed(lora.b.operand()).scaled(lora.scale);
                sum_from(Start::Large(&frozen()?), None, &[adapter])
            }
        }
    }

    /// [`Self::rows`], by generation's matmul.
    pub fn decoded_rows(self, tokens: &[u32], frozen: impl FnOnce() -> Result<Value>) -> Result<Value> {
        let Self::Adapted(lora) = self else { return self.rows(tokens, frozen) };
        let reduced = gather_columns(&lora.a.value, tokens)?;
        let frozen = frozen()?;
        let layer = Layer { scale: lora.scale, residual: Some(&frozen), ..Layer::plain(lora.b.operand()) };
        Ok(multiply(&reduced, &[layer], frozen.dtype())?.remove(0))
    }

    /// Adds to its gradients, given that of [`Self::rows`].
    pub fn backward(self, tokens: &[u32], d_rows: &Value) -> Result<()> {
        match self {
            Self::Whole(table) => add_to_gradient(&table.weight, Lines::Rows, tokens, d_rows),
            Self::Adapted(lora) => {
                let reduced = gather_columns(&lora.a.value, tokens)?;
                accumulate(&lora.b.gradient, Left::transposed(d_rows).times(&reduced).scaled(lora.scale))?;
                let d_reduced = sum(&[Left::new(d_rows).times(lora.b.operand()).scaled(lora.scale)])?;
                add_to_gradient(&lora.a, Lines::Columns, tokens, &d_reduced)
            }
        }
    }
}

/// A row for each token, which is that token's column of a table in f32.
fn gather_columns(table: &Value, tokens: &[u32]) -> Result<Value> {
    let [rank, vocabulary] = table.shape();
    expect_below("a trained embedding", tokens, vocabulary)?;
    match table.device().gpu_for(Operation::Tables) {
        Some(gpu) => Value::launched(table.device(), [tokens.len(), rank], |out| {
            gpu.gather_columns(GatherColumns { out, table: table.buffer()?, columns: tokens })
        }),
        None => host::forward([table], |[table]| table.index_select(&Tensor::new(tokens, &Cpu)?, 1)?.t()),
    }
}

/// The lines of a table that belong to tokens. The numbers are candle's axes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Lines {
    Rows = 0,
    Columns = 1,
}

/// Adds each row of `d_lines` to its token's line of the table's gradient, in order.
fn add_to_gradient(table: &Parameter, lines: Lines, tokens: &[u32], d_lines: &Value) -> Result<()> {
    let gradient = &table.gradient;
    let axis = lines as usize;
    gradient.expect_beside("a trained embedding", d_lines, [tokens.len(), gradient.shape()[1 - axis]])?;
    expect_below("a trained embedding", tokens, gradient.shape()[axis])?;
    if let Some(gpu) = gradient.device().gpu_for(Operation::Tables) {
        let by_columns = lines == Lines::Columns;
        return gpu.add_to_table(AddToTable {
            table: gradient.buffer()?,
            by_columns,
            x: d_lines.buffer()?,
            tokens,
        });
    }
    let addends = match lines {
        Lines::Rows => d_lines.widened()?,
        Lines::Columns => d_lines.widened()?.t()?,
    };
    let indices = Tensor::new(tokens, &Cpu)?.unsqueeze(1 - axis)?.broadcast_as(addends.shape())?;
    // On a CPU this is the gradient's own memory, which spares a copy of the whole table.
    let on_host = gradient.to_host()?;
    on_host.scatter_add_set(&indices.contiguous()?, &addends.contiguous()?, axis)?;
    if gradient.device().is_gpu() {
        gradient.assign(&on_host)?;
    }
    Ok(())
}

#[derive(Clone, Copy)]
pub enum TrainedHead<'a> {
    Adapted(Projection<'a>),
    Whole(&'a Dense),
}

impl<'a> TrainedHead<'a> {
    /// `x` has the tokens from number `first` on.
    pub(super) fn apply(self, tape: &mut Tape<'a>, x: &Var, first: usize) -> Result<Deferred<'a>> {
        match self {
            Self::Whole(layer) => dense(tape, x, layer).map(Deferred::from),
            Self::Adapted(layer) => {
                let dropout =
                    layer.dropout.map(|all| Dropout { token_keys: &all.token_keys[first..], ..all });
                let [logits] = project(tape, x, [Projection { dropout, ..layer }])?;
                Ok(logits.into())
            }
        }
    }

    /// All logits, before any cap.
    pub fn logits(self, hidden: &Value) -> Result<Vec<f32>> {
        Tape::run(hidden.clone(), |tape, x| self.apply(tape, &x, 0))?.to_vec()
    }

    /// [`Self::logits`] by generation's matmul. They stay on the device.
    pub fn decoded_logits(self, decoding: &Decoding, hidden: &Value) -> Result<Value> {
        match self {
            Self::Adapted(layer) => decoding.logits(hidden, layer),
            Self::Whole(Dense { weight, bias }) => {
                let layer =
                    Layer { bias: bias.as_ref().map(|bias| &bias.value), ..Layer::plain(weight.operand()) };
                Ok(multiply(hidden, &[layer], DType::F32)?.remove(0))
            }
        }
    }

    /// The targets' log-probabilities, [tokens, 1] in f32.
    pub fn log_probs(self, hidden: &Value, targets: &[u32], cap: Option<f32>) -> Result<Value> {
        expect_shape("a trained head", [targets.len(), 1], [hidden.shape()[0], 1])?;
        in_parts(hidden, |first, x| {
            let targets = &targets[first..][..x.shape()[0]];
            let logits = Tape::run(x, |tape, x| self.apply(tape, &x, first))?;
            Softmax::new(&logits, targets, cap)?.log_probs()
        })
    }

    /// Differentiates the sum of each log-probability times its factor. It adds to the head's gradients, and
    /// returns that of `hidden`.
    pub fn backward(
        self,
        hidden: &Value,
        targets: &[u32],
        cap: Option<f32>,
        factors: &[f32],
    ) -> Result<Value> {
        let [tokens, _] = hidden.shape();
        expect_shape("a trained head", [targets.len(), factors.len()], [tokens, tokens])?;
        in_parts(hidden, |first, x| {
            let these = first..first + x.shape()[0];
            let (logits, recording) = Tape::record(x, true, |tape, x| self.apply(tape, &x, first))?;
            let d_logits = Softmax::new(&logits.get()?.value, &targets[these.clone()], cap)?
                .backward(&factors[these])?;
            recording.backward(d_logits)?.ok_or_else(|| Error::failure("the head passed no gradient back"))
        })
    }
}

/// Joins what `work` makes of each part of the tokens, which it gets with the number of the part's first.
fn in_parts(hidden: &Value, work: impl Fn(usize, Value) -> Result<Value>) -> Result<Value> {
    let tokens: Vec<u32> = (0..hidden.shape()[0] as u32).collect();
    let mut parts = Vec::new();
    for rows in tokens.chunks(TOKEN_PART) {
        parts.push(work(rows[0] as usize, gather(hidden, rows)?)?);
    }
    if parts.is_empty() {
        return Err(Error::failure("a trained head got no tokens"));
    }
    Value::concatenated(&parts.iter().collect::<Vec<_>>())
}

/// The softmax over logits that are held whole.
struct Softmax<'a> {
    logits: &'a Value,
    targets: &'a [u32],
    cap: Option<f32>,
}

impl<'a> Softmax<'a> {
    fn new(logits: &'a Value, targets: &'a [u32], cap: Option<f32>) -> Result<Self> {
        expect_below("a trained head", targets, logits.shape()[1])?;
        Ok(Self { logits, targets, cap })
    }

    fn log_probs(&self) -> Result<Value> {
        let device = self.logits.device();
        if let Some(gpu) = device.gpu_for(Operation::Tables) {
            return self.on_gpu(gpu, None, &[]);
        }
        Value::adopt(device, portable::target_log_probs(&self.logits.widened()?, self.targets, self.cap)?)
    }

    /// The gradient, by the logits, of the sum of each log-probability times its factor.
    fn backward(&self, factors: &[f32]) -> Result<Value> {
        let device = self.logits.device();
        if let Some(gpu) = device.gpu_for(Operation::Tables) {
            let d_logits = Value::scratch(device, self.logits.shape())?;
            self.on_gpu(gpu, Some(&d_logits), factors)?;
            return Ok(d_logits);
        }
        let factors = Value::from_vec(device, factors.to_vec(), [factors.len(), 1])?;
        let form = |[logits]: [&Tensor; 1]| portable::target_log_probs(logits, self.targets, self.cap);
        let [d_logits] = host::backward([self.logits], &factors, form)?;
        Ok(d_logits)
    }

    /// Returns the log-probabilities.
    fn on_gpu(&self, gpu: &dyn Accelerator, d_logits: Option<&Value>, factors: &[f32]) -> Result<Value> {
        let [tokens, vocabulary] = self.logits.shape();
        let log_probs = Value::scratch_as(self.logits.device(), [tokens, 1], DType::F32)?;
        gpu.target_log_probs(TargetLogProbs {
            log_probs: log_probs.buffer()?,
            d_logits: optional_buffer(d_logits)?,
            logits: self.logits.buffer()?,
            vocabulary,
            targets: self.targets,
            factors,
            cap: self.cap,
        })?;
        Ok(log_probs)
    }
}
