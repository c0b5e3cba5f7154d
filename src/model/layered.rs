//! One pass through a model of which only a block at a time is in memory.

use std::sync::Arc;

use candle_core::DType;

use super::input::Input;
use super::layers::Block;
use super::load::{Base, Loader};
use super::pass::Pass;
use super::transformer::Model;
use crate::adapter::Adapter;
use crate::error::Result;
use crate::files::tensors::Tensors;
use crate::ops::{Backend, Device, Tape};
use crate::placement::Placement;
use peft_kernels::random::Key;

/// The logits of the input's `outputs`, on the CPU and in f32. `files` hold the tensors of `base`.
pub fn logits(
    base: &Base,
    files: Arc<dyn Tensors>,
    adapter: Option<&Adapter>,
    input: &Input,
) -> Result<Vec<f32>> {
    let device = Device::cpu(0, None, Backend::fused(true), DType::F32)?;
    let blocks = base.architecture.blocks();
    let model = Model::load_first(0, base, files.clone(), &Placement::all_on(device.clone(), blocks))?;
    let adapter = adapter.map(|adapter| model.adopt(adapter)).transpose()?;
    let pass = Pass::new(&model, adapter.as_ref(), input)?;
    let mut loader = Loader { base, device: device.clone(), files: &*files, fingerprint: Key::new(0) };
    let mut x = pass.embed()?;
    for index in 0..blocks {
        let block = device.run(|| Block::load(&mut loader, index))?;
        let wanted = pass.context.tokens_after(index);
        x = device.run(|| Tape::run(x, |tape, x| block.forward(tape, &pass.context, x, wanted)))?;
    }
    let outputs = pass.finish(x)?;
    if base.architecture.writes_text() { pass.logits(&outputs) } else { outputs.to_vec() }
}
