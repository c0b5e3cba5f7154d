//! Launches `rowwise.cu` and `softmax.cu`. Outputs come first; matrices have the shape of the first.

use candle_core::Tensor;

use super::driver::Argument::{self, Int, Real, Word};
use super::program::{File, width_for};
use super::{Geometry, Gpu, size};
use crate::error::Result;
use peft_kernels::{Activation, Dropout, Norm};

impl Gpu {
    /// Each of these kernels takes its output first, and the number of columns last.
    fn over_rows(
        &self,
        kernel: &str,
        out: &Tensor,
        width: Option<usize>,
        arguments: &[Argument],
    ) -> Result<()> {
        let (rows, cols) = out.dims2()?;
        let width = width.unwrap_or(width_for(cols));
        let arguments = [&[out.into()], arguments, &[size(cols)?]].concat();
        self.launch(
            (File::Rowwise { width }, out.dtype()),
            kernel,
            Geometry::rows(rows, cols / width)?,
            &arguments,
        )
    }

    /// The sum of those that are given; `bias` is one row of f32.
    pub fn add(&self, out: &Tensor, [a, b, bias]: [Option<&Tensor>; 3]) -> Result<()> {
        self.over_rows("add", out, None, &[a.into(), b.into(), bias.into()])
    }

    pub fn dropout(&self, out: &Tensor, x: &Tensor, dropout: Dropout) -> Result<()> {
        let (keys, module) = (self.upload(&dropout.token_keys[..out.dim(0)?])?, Word(dropout.module_key));
        let arguments = [x.into(), (&keys).into(), module, Word(dropout.threshold()), Real(dropout.kept())];
        self.over_rows("dropout", out, None, &arguments)
    }

    pub fn scale_rows(&self, out: &Tensor, x: &Tensor, factors: &[f32]) -> Result<()> {
        self.over_rows("scale_rows", out, None, &[x.into(), (&self.upload(factors)?).into()])
    }

    /// `out[i] = x[rows[i]]`
    pub fn gather(&self, out: &Tensor, x: &Tensor, rows: &[u32]) -> Result<()> {
        self.sum_rows(out, x, &(0..=rows.len() as u32).collect::<Vec<_>>(), rows)
    }

    /// The backward pass of [`Self::gather`]: `out[rows[i]] += x[i]`, from zero and in order.
    pub fn scatter(&self, out: &Tensor, x: &Tensor, rows: &[u32]) -> Result<()> {
        let mut sources: Vec<u32> = (0..rows.len() as u32).collect();
        sources.sort_by_key(|source| rows[*source as usize]);
        let start_of = |row| sources.partition_point(|source| rows[*source as usize] < row) as u32;
        self.sum_rows(out, x, &(0..=out.dim(0)? as u32).map(start_of).collect::<Vec<_>>(), &sources)
    }

    fn sum_rows(&self, out: &Tensor, x: &Tensor, starts: &[u32], sources: &[u32]) -> Result<()> {
        let (starts, sources) = (self.upload(starts)?, self.upload(sources)?);
        self.over_rows("sum_rows", out, None, &[x.into(), (&starts).into(), (&sources).into()])
    }

    pub fn normalize(
        &self,
        out: &Tensor,
        [x, weight]: [&Tensor; 2],
        bias: Option<&Tensor>,
        norm: Norm,
    ) -> Result<()> {
        let arguments = [x.into(), weight.into(), bias.into(), Int(norm.centred.into()), Real(norm.epsilon)];
        self.over_rows("normalize", out, None, &arguments)
    }

    pub fn normalize_backward(&self, dx: &Tensor, [dy, x, weight]: [&Tensor; 3], norm: Norm) -> Result<()> {
        let arguments = [dy.into(), x.into(), weight.into(), Int(norm.centred.into()), Real(norm.epsilon)];
        self.over_rows("normalize_backward", dx, None, &arguments)
    }

    pub fn rotate(&self, out: &Tensor, [x, cos, sin]: [&Tensor; 3], direction: f32) -> Result<()> {
        let half = cos.dim(1)?;
        let arguments = [x.into(), cos.into(), sin.into(), Real(direction), size(half)?];
        self.over_rows("rotate", out, Some(width_for(half)), &arguments)
    }

    pub fn activate(
        &self,
        out: &Tensor,
        gate: &Tensor,
        up: Option<&Tensor>,
        activation: Activation,
    ) -> Result<()> {
        self.over_rows("activate", out, None, &[gate.into(), up.into(), Int(activation as i32)])
    }

    /// `up` is the gradient to fill, and the input.
    pub fn activate_backward(
        &self,
        [d_gate, dy, gate]: [&Tensor; 3],
        up: Option<(&Tensor, &Tensor)>,
        activation: Activation,
    ) -> Result<()> {
        let (d_up, up) = up.unzip();
        let arguments = [d_up.into(), dy.into(), gate.into(), up.into(), Int(activation as i32)];
        self.over_rows("activate_backward", d_gate, None, &arguments)
    }

    /// `logits` and `log_probs` are f32. `d_logits` gets `magnify` times the gradient.
    pub fn target_log_probs(
        &self,
        log_probs: &Tensor,
        (d_logits, dtype): (Option<&Tensor>, candle_core::DType),
        [logits, targets]: [&Tensor; 2],
        magnify: f32,
        cap: Option<f32>,
    ) -> Result<()> {
        let (tokens, vocabulary) = logits.dims2()?;
        // A chunk has few rows, so each needs many threads to keep the memory busy.
        let geometry = Geometry::blocks(tokens, (vocabulary / 16).min(1024))?;
        let arguments = [
            log_probs.into(),
            d_logits.into(),
            logits.into(),
            targets.into(),
            Real(magnify),
            Real(cap.unwrap_or(0.0)),
            size(vocabulary)?,
        ];
        self.launch((File::Softmax, dtype), "target_log_probs", geometry, &arguments)
    }
}
