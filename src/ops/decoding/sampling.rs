//! From logits to tokens, on the logits' device.

use candle_core::DType;
use peft_kernels::Draw;
use peft_kernels::cpu::{Isa, sampling as cpu};

use crate::backend::Operation;
use crate::backend::calls::{NO_TOKEN, Sample};
use crate::backend::cpu::Locked;
use crate::error::Result;
use crate::ops::device::Backend;
use crate::ops::value::{Value, expect_below, expect_shape};

/// A token for each row, unless its logits are not finite. With a `cap`, they first become `cap × tanh(logit / cap)`.
pub fn sample(logits: &Value, cap: Option<f32>, draws: &[Draw]) -> Result<Vec<Option<u32>>> {
    let device = logits.device();
    let [rows, vocabulary] = logits.shape();
    expect_shape("sampling", [draws.len(), 1], [rows, 1])?;
    for draw in draws {
        expect_below("sampling", draw.seen, vocabulary)?;
    }
    let on_host = |isa| Ok(cpu::sample(isa, Locked::new(&logits.widened()?)?.mat()?, cap, draws));
    match device.backend_for(Operation::Decoding) {
        Backend::Portable => on_host(Isa::PORTABLE),
        Backend::Cpu { isa, .. } => on_host(*isa),
        Backend::Gpu(gpu) => {
            let tokens = Value::scratch_as(device, [1, rows], DType::U32)?;
            let scratch = Value::scratch_as(device, logits.shape(), DType::F32)?;
            gpu.sample(Sample {
                tokens: tokens.buffer()?,
                scratch: scratch.buffer()?,
                logits: logits.buffer()?,
                cap,
                draws,
            })?;
            let tokens: Vec<u32> = tokens.to_host()?.flatten_all()?.to_vec1()?;
            Ok(tokens.into_iter().map(|token| Some(token).filter(|token| *token != NO_TOKEN)).collect())
        }
    }
}
