//! Launches `rowwise.cu` and `softmax.cu`.

use crate::backend::buffer::Buffer;
use crate::backend::calls::*;
use crate::backend::cuda::driver::Argument::{self, Int, Real, Word};
use crate::backend::cuda::driver::Geometry;
use crate::backend::cuda::gpu::Gpu;
use crate::backend::cuda::program::{File, Program, width_for};
use crate::error::Result;

/// Each kernel of `rowwise.cu` takes its output first, and the number of columns that it loops over last.
fn launch_with_width(
    gpu: &Gpu,
    kernel: &str,
    out: &Buffer,
    cols: usize,
    width: usize,
    others: &[Argument],
) -> Result<()> {
    let program = Program { file: File::Rowwise { width }, dtype: out.dtype() };
    let arguments = [&[out.into()], others, &[Argument::size(cols)?]].concat();
    gpu.launch(program, kernel, Geometry::rows(out.rows(), cols / width)?, &arguments)
}

fn launch(gpu: &Gpu, kernel: &str, out: &Buffer, others: &[Argument]) -> Result<()> {
    launch_with_width(gpu, kernel, out, out.cols(), width_for(out.cols()), others)
}

/// These kernels may fill only a part of each row, and so take the rows' length second.
fn launch_over(gpu: &Gpu, kernel: &str, out: &Buffer, cols: usize, others: &[Argument]) -> Result<()> {
    let width = width_for(cols).min(width_for(out.cols()));
    let others = [&[Argument::size(out.cols())?], others].concat();
    launch_with_width(gpu, kernel, out, cols, width, &others)
}

pub fn add(gpu: &Gpu, Add { out, a, b, b_scale, bias }: Add) -> Result<()> {
    launch_over(gpu, "add", out, a.cols(), &[a.into(), b.into(), Real(b_scale), bias.into()])
}

pub fn drop_out(gpu: &Gpu, DropOut { out, x, dropout }: DropOut) -> Result<()> {
    let keys = &gpu.table(&dropout.token_keys[..out.rows()])?;
    let arguments =
        [x.into(), keys.into(), Word(dropout.module_key), Word(dropout.threshold()), Real(dropout.kept())];
    launch(gpu, "dropout", out, &arguments)
}

pub fn scale_rows(gpu: &Gpu, ScaleRows { out, x, factors }: ScaleRows) -> Result<()> {
    let factors = &gpu.table(factors)?;
    launch(gpu, "scale_rows", out, &[x.into(), factors.into()])
}

pub fn weigh_rows(gpu: &Gpu, WeighRows { out, x, factors }: WeighRows) -> Result<()> {
    launch(gpu, "weigh_rows", out, &[x.into(), factors.into()])
}

pub fn dot_rows(gpu: &Gpu, DotRows { out, a, b }: DotRows) -> Result<()> {
    launch_with_width(gpu, "dot_rows", out, a.cols(), width_for(a.cols()), &[a.into(), b.into()])
}

pub fn scale_columns(gpu: &Gpu, ScaleColumns { out, x, gains, bias, residual }: ScaleColumns) -> Result<()> {
    launch(gpu, "scale_columns", out, &[x.into(), gains.into(), residual.into(), bias.into()])
}

pub fn mix_rows(gpu: &Gpu, MixRows { out, x, mixing }: MixRows) -> Result<()> {
    let starts = &gpu.table(&mixing.starts)?;
    let sources = &gpu.table(&mixing.sources)?;
    let weights = mixing.weights.as_ref().map(|weights| gpu.table(weights)).transpose()?;
    launch(gpu, "mix_rows", out, &[x.into(), starts.into(), sources.into(), weights.as_ref().into()])
}

pub fn sum_rows(gpu: &Gpu, SumRows { out, x, sources }: SumRows) -> Result<()> {
    let per_row = sources.len() / out.rows().max(1);
    let starts = &gpu.table(&Vec::from_iter((0..=out.rows()).map(|row| (row * per_row) as u32)))?;
    launch(gpu, "mix_rows", out, &[x.into(), starts.into(), sources.into(), Argument::Null])
}

pub fn convolve(gpu: &Gpu, Convolve { out, x, mixing, taps, filter, bias }: Convolve) -> Result<()> {
    let starts = &gpu.table(&mixing.starts)?;
    let sources = &gpu.table(&mixing.sources)?;
    let taps = &gpu.table(taps)?;
    let arguments = [x.into(), starts.into(), sources.into(), taps.into(), filter.into(), bias.into()];
    launch(gpu, "convolve", out, &arguments)
}

pub fn normalize(gpu: &Gpu, Normalize { out, x, weight, bias, norm }: Normalize) -> Result<()> {
    let arguments = [x.into(), weight.into(), bias.into(), Int(norm.centred.into()), Real(norm.epsilon)];
    launch_over(gpu, "normalize", out, x.cols(), &arguments)
}

pub fn normalize_backward(gpu: &Gpu, call: NormalizeBackward) -> Result<()> {
    let NormalizeBackward { dx, dy, x, weight, norm, d_residual } = call;
    let arguments =
        [dy.into(), d_residual.into(), x.into(), weight.into(), Int(norm.centred.into()), Real(norm.epsilon)];
    launch(gpu, "normalize_backward", dx, &arguments)
}

pub fn rotate(gpu: &Gpu, Rotate { out, x, cos, sin, head_dim, direction }: Rotate) -> Result<()> {
    let half = cos.cols();
    let arguments =
        [x.into(), cos.into(), sin.into(), Real(direction), Argument::size(half)?, Argument::size(head_dim)?];
    launch_with_width(gpu, "rotate", out, out.cols(), width_for(half).min(width_for(head_dim)), &arguments)
}

pub fn activate(gpu: &Gpu, Activate { out, gate, up, activation }: Activate) -> Result<()> {
    launch(gpu, "activate", out, &[gate.into(), up.into(), Int(activation as i32)])
}

pub fn activate_backward(gpu: &Gpu, call: ActivateBackward) -> Result<()> {
    let ActivateBackward { d_gate, d_up, dy, gate, up, activation } = call;
    let arguments = [d_up.into(), dy.into(), gate.into(), up.into(), Int(activation as i32)];
    launch(gpu, "activate_backward", d_gate, &arguments)
}

pub fn activate_joined(gpu: &Gpu, ActivateJoined { out, joined, activation }: ActivateJoined) -> Result<()> {
    launch_over(gpu, "activate_joined", out, joined.cols() / 2, &[joined.into(), Int(activation as i32)])
}

pub fn activate_joined_backward(gpu: &Gpu, call: ActivateJoinedBackward) -> Result<()> {
    let ActivateJoinedBackward { d_joined, dy, joined, activation } = call;
    let arguments = [dy.into(), joined.into(), Int(activation as i32)];
    launch_over(gpu, "activate_joined_backward", d_joined, dy.cols(), &arguments)
}

pub fn target_log_probs(gpu: &Gpu, call: TargetLogProbs) -> Result<()> {
    let TargetLogProbs { log_probs, d_logits, logits, vocabulary, targets, factors, cap } = call;
    let dtype = d_logits.unwrap_or(logits).dtype();
    let (stored_logits, wide_logits) =
        if logits.dtype() == dtype { (Some(logits), None) } else { (None, Some(logits)) };
    let targets = &gpu.table(targets)?;
    let factors = d_logits.map(|_| gpu.table(factors)).transpose()?;
    let arguments = [
        log_probs.into(),
        d_logits.into(),
        stored_logits.into(),
        wide_logits.into(),
        targets.into(),
        factors.as_ref().into(),
        Real(cap.unwrap_or(0.0)),
        Argument::size(vocabulary)?,
        Argument::size(logits.cols())?,
    ];
    // There are few rows at a time, so each needs many threads to keep the memory busy.
    let geometry = Geometry::blocks(logits.rows(), (vocabulary / 16).min(1024))?;
    gpu.launch(Program { file: File::Softmax, dtype }, "target_log_probs", geometry, &arguments)
}

pub fn diverge(gpu: &Gpu, Diverge { results, d_logits, student, teacher, settings }: Diverge) -> Result<()> {
    let [student_cap, teacher_cap] = settings.caps.map(|cap| Real(cap.unwrap_or(0.0)));
    let [student_weight, teacher_weight] = settings.weights().map(Real);
    let arguments = [
        results.into(),
        d_logits.into(),
        student.into(),
        teacher.into(),
        student_cap,
        teacher_cap,
        Real(settings.temperature),
        Real(settings.beta),
        student_weight,
        teacher_weight,
        Real(settings.scale),
        Argument::size(settings.vocabulary)?,
        Argument::size(student.cols())?,
        Argument::size(teacher.cols())?,
    ];
    let geometry = Geometry::blocks(student.rows(), (settings.vocabulary / 16).min(1024))?;
    gpu.launch(Program { file: File::Softmax, dtype: student.dtype() }, "diverge", geometry, &arguments)
}
