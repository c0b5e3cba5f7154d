//! One batch's way through the model and back, a stage at a time.

use std::path::PathBuf;

use super::Model;
use super::layers::block::{Block, LayerKvCache};
use super::layers::embedding;
use super::layers::head::{self, Head};
use super::layoutlmv2::PagePass;
use crate::adapter::Adapter;
use crate::error::{Error, Result};
use crate::ops::{self, Deferred, Device, Recording, RopeTables, Tape, Transfer, Value, Var};
use crate::placement::Lane;
use peft_kernels::random::Key;
use peft_kernels::{Dropout, Segment};

/// Segments of tokens laid end to end.
#[derive(Debug, Default)]
pub struct Input {
    pub tokens: Vec<u32>,
    pub positions: Vec<u32>,
    /// For each token, how long its row is.
    pub row_lengths: Vec<u32>,
    /// Empty where all are 0.
    pub token_types: Vec<u32>,
    pub segments: Vec<Segment>,
    /// The tokens whose final hidden states are wanted.
    pub outputs: Vec<u32>,
    /// A key for each token; empty where dropout is off.
    pub dropout_keys: Vec<u32>,
    /// Of pages: a box for each token, and an image for each segment.
    pub boxes: Vec<[u16; 4]>,
    pub images: Vec<PathBuf>,
}

/// What a forward pass keeps for the backward pass.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Checkpointing {
    Off,
    /// Each block's input, from which it is run again.
    On,
    Offloaded,
}

/// The keys and values of a text so far.
pub struct Cache(pub Vec<LayerKvCache>);

pub struct Pass<'a> {
    pub(super) model: &'a Model,
    pub(super) adapter: Option<&'a Adapter>,
    pub(super) input: &'a Input,
    pub(super) cache: Option<&'a Cache>,
    pub(super) pages: Option<PagePass<'a>>,
    /// For each of the model's devices and ropes.
    rotations: Vec<Vec<RopeTables>>,
    /// The dropout keys of the input's `outputs`.
    output_keys: Vec<u32>,
}

impl<'a> Pass<'a> {
    pub fn new(model: &'a Model, adapter: Option<&'a Adapter>, input: &'a Input) -> Result<Self> {
        let shape = &model.architecture;
        let rotations =
            |device| shape.ropes.iter().map(|rope| rope.rotation(device, shape.head_dim, input)).collect();
        let rotations = model.placement.devices.iter().map(rotations).collect::<Result<_>>()?;
        let of_pages = |pages| model.placement.embedding().run(|| PagePass::new(pages, input));
        let pages = model.pages.as_deref().map(of_pages).transpose()?;
        Ok(Self { rotations, pages, ..Self::for_head(model, adapter, input) })
    }

    /// Only for the language head, which needs no rotations.
    pub fn for_head(model: &'a Model, adapter: Option<&'a Adapter>, input: &'a Input) -> Self {
        let output_keys = input
            .outputs
            .iter()
            .filter_map(|token| input.dropout_keys.get(*token as usize))
            .copied()
            .collect();
        Self { model, adapter, input, cache: None, pages: None, rotations: Vec::new(), output_keys }
    }

    pub(super) fn rotation_at(&self, stage: usize, has_window: bool) -> Option<&RopeTables> {
        let rotations = &self.rotations[self.model.placement.stages()[stage]];
        if has_window { rotations.last() } else { rotations.first() }
    }

    /// The input continues the text in `cache`, and is added to it.
    pub fn continuing(self, cache: &'a Cache) -> Self {
        Self { cache: Some(cache), ..self }
    }

    /// A module's path and a `role` there name the mask.
    pub(super) fn dropout(&self, rate: Option<f32>, module: &str, role: &str) -> Option<Dropout<'_>> {
        let token_keys = &self.input.dropout_keys;
        let rate = rate.filter(|rate| *rate > 0.0 && !token_keys.is_empty())?;
        Some(Dropout {
            rate,
            token_keys,
            module_key: Key::new(0).named(&[module, role].concat()).bits() as u32,
        })
    }

    /// The same dropout, for a matrix that has only the rows of the input's `outputs`.
    pub(super) fn for_outputs(&self, dropout: Dropout) -> Dropout<'_> {
        Dropout { rate: dropout.rate, token_keys: &self.output_keys, module_key: dropout.module_key }
    }

    /// The stages are the blocks, the final norm of the wanted tokens, and a classifier's head. A language
    /// head is the objective's to run.
    fn stages(&self) -> usize {
        self.model.blocks.len() + 1 + usize::from(matches!(self.model.head, Head::Classifier(_)))
    }

    fn stage<'p>(&'p self, stage: usize, tape: &mut Tape<'p>, x: Var) -> Result<Deferred<'p>> {
        match (self.model.blocks.get(stage), &self.model.head) {
            (Some(block), _) => block.forward(tape, self, x),
            (None, Head::Classifier(frozen)) if stage > self.model.blocks.len() => {
                Ok(head::classify(frozen, tape, self, x)?.into())
            }
            (None, _) if let Some(pages) = &self.pages => {
                let dropout = self.dropout(self.model.architecture.dropout.embedding, "embedding", "summary");
                Ok(pages.summarize(tape, &x, dropout)?.into())
            }
            (None, _) => {
                let wanted = ops::select_rows(tape, &x, &self.input.outputs)?;
                Ok(self
                    .model
                    .final_norm
                    .iter()
                    .try_fold(wanted, |wanted, norm| ops::normalize(tape, &wanted, norm))?
                    .into())
            }
        }
    }

    fn device(&self, stage: usize) -> &Device {
        self.model.placement.stage(stage)
    }

    /// Takes `x` to a stage's device, when its turn there has come.
    fn carry(&self, x: Value, stage: usize, backward: bool, lane: &mut Lane) -> Result<Value> {
        let stage = stage.min(self.model.blocks.len() + 1);
        // It leaves before the turn ends, or it would queue behind the next micro-batch's work.
        let transfer = x.depart(self.device(stage))?;
        lane.reach(stage, backward)?;
        transfer.arrive(self.device(stage))
    }

    fn run(&self, stage: usize, x: Value) -> Result<Value> {
        self.device(stage).run(|| Tape::run(x, |tape, x| self.stage(stage, tape, x)))
    }

    fn record(&self, stage: usize, x: Value, input_gradient: bool) -> Result<(Deferred<'_>, Recording<'_>)> {
        Tape::record(x, input_gradient, |tape, x| self.stage(stage, tape, x))
    }

    /// The input of the stage `end`.
    fn run_up_to(&self, end: usize, lane: &mut Lane) -> Result<Value> {
        lane.reach(0, false)?;
        let x = self.carry(self.model.embedding.forward(self)?, 0, false, lane)?;
        (0..end).try_fold(x, |x, stage| self.carry(self.run(stage, x)?, stage + 1, false, lane))
    }

    /// The final hidden states of the input's `outputs`, or a classifier's logits, on the head's device.
    pub fn infer(&self) -> Result<Value> {
        self.run_up_to(self.stages(), &mut Lane::free())
    }

    /// As [`Self::infer`], from the last block's output, on one device.
    pub(super) fn finish(&self, x: Value) -> Result<Value> {
        (self.model.blocks.len()..self.stages()).try_fold(x, |x, stage| self.run(stage, x))
    }

    /// As [`Self::infer`], keeping what the backward pass needs.
    pub fn trace(&self, keep: Checkpointing, lane: &mut Lane) -> Result<(Value, Trace<'_>)> {
        let blocks = &self.model.blocks;
        // No gradient is needed before the first block that has an adapter.
        let is_adapted =
            |block: &Block| self.adapter.is_some_and(|adapter| adapter.weights_under(&block.path) > 0);
        let embeds = embedding::trained(self).is_some();
        let first = if embeds { 0 } else { blocks.iter().position(is_adapted).unwrap_or(blocks.len() + 1) };
        let mut trace = Trace { pass: self, first, saved: Vec::new() };
        let mut x = self.run_up_to(first, lane)?;
        for stage in first..self.stages() {
            // The last block's backward pass comes first, so running it again would save no memory.
            if keep != Checkpointing::Off && stage + 1 < blocks.len() {
                let input = if keep == Checkpointing::Offloaded {
                    x.clone().offload()?
                } else {
                    Transfer::Here(x.clone())
                };
                trace.saved.push(Saved::Input(input));
                x = self.run(stage, x)?;
            } else {
                let (output, recording) =
                    self.device(stage).run(|| self.record(stage, x, embeds || stage > first))?;
                trace.saved.push(Saved::Recording(recording));
                x = self.device(stage).run(|| output.get())?.value;
            }
            x = self.carry(x, stage + 1, false, lane)?;
        }
        Ok((x, trace))
    }
}

enum Saved<'a> {
    Input(Transfer),
    Recording(Recording<'a>),
}

/// What a forward pass left for the backward pass.
pub struct Trace<'a> {
    pass: &'a Pass<'a>,
    first: usize,
    /// For each stage from `first` on.
    saved: Vec<Saved<'a>>,
}

impl Trace<'_> {
    /// Adds to the adapter's gradients, given the gradient of the final hidden states.
    pub fn backward(self, d_hidden: Value, lane: &mut Lane) -> Result<()> {
        let Self { pass, first, saved } = self;
        let (mut gradient, table) = (Some(d_hidden), embedding::trained(pass));
        for (offset, saved) in saved.into_iter().enumerate().rev() {
            let (stage, device) = (first + offset, pass.device(first + offset));
            let d_output = gradient.ok_or_else(|| Error::failure("a block passed no gradient back"))?;
            let d_output = pass.carry(d_output, stage, true, lane)?;
            gradient = device.run(|| match saved {
                Saved::Recording(recording) => recording.backward(d_output),
                Saved::Input(x) => {
                    let (_, recording) =
                        pass.record(stage, x.arrive(device)?, table.is_some() || offset > 0)?;
                    recording.backward(d_output)
                }
            })?;
        }
        let lost = || Error::failure("no gradient reached the embedding");
        table.map_or(Ok(()), |table| pass.model.embedding.backward(pass, table, gradient.ok_or_else(lost)?))
    }
}
