//! One batch's way through the model and back, a stage at a time.
//!
//! The stages are the blocks, the final norm, and a classifier's head. The last block keeps only the wanted tokens.
//! A language head is no stage: the task runs it.

use std::ops::Range;
use std::sync::OnceLock;

use super::input::{Checkpointing, Input};
use super::layers::{Balance, Cache, Context, Head, LanguageHead, Scores, Tokens, trained_table};
use super::layoutlmv2::PagePass;
use super::sentences::Pooling;
use super::transformer::Model;
use crate::adapter::Adapter;
use crate::error::{Error, Result};
use crate::ops::{self, Deferred, Device, HeadInput, Recording, Shared, Tape, Transfer, Value, Var};
use crate::placement::{Direction, PipelineSlot};

pub struct Pass<'a> {
    model: &'a Model,
    pub(super) context: Context<'a>,
}

impl<'a> Pass<'a> {
    pub fn new(model: &'a Model, adapter: Option<&'a Adapter>, input: &'a Input) -> Result<Self> {
        let shape = &model.architecture;
        let mut pass = Self::for_head(model, adapter, input);
        for device in &model.placement.devices {
            let tables = shape.ropes.iter().map(|rope| rope.tables(device, input));
            pass.context.rope_tables.push(tables.collect::<Result<_>>()?);
        }
        pass.context.lent_keys.resize_with(shape.blocks(), Default::default);
        pass.context.per_layer_inputs.resize_with(shape.blocks(), Shared::default);
        if let Some(pages) = model.pages.as_deref() {
            pass.context.pages = Some(model.placement.embedding().run(|| PagePass::new(pages, input))?);
        }
        Ok(pass)
    }

    /// A pass that can run only the language head, and so computes no RoPE tables.
    pub fn for_head(model: &'a Model, adapter: Option<&'a Adapter>, input: &'a Input) -> Self {
        let output_keys = input.outputs.iter().filter_map(|token| input.dropout_keys.get(*token as usize));
        let context = Context {
            architecture: &model.architecture,
            placement: &model.placement,
            adapter,
            input,
            cache: None,
            files: &*model.embedding.files,
            lent_keys: Vec::new(),
            per_layer_inputs: Vec::new(),
            balance: None,
            runs: OnceLock::new(),
            pages: None,
            rope_tables: Vec::new(),
            output_keys: output_keys.copied().collect(),
        };
        Self { model, context }
    }

    /// The input continues the texts in `cache`, and is added to them. It returns the logits of the input's
    /// `outputs`, before any cap, on the head's device.
    pub fn decode(mut self, cache: &'a Cache) -> Result<Value> {
        self.context.cache = Some(cache);
        // Where all stages are on one device, its threads are then woken once.
        self.device(0).run(|| {
            let hidden = self.infer()?;
            self.language_head()?.decoded_logits(&self.context, cache.decoding, &hidden)
        })
    }

    /// Has the pass find the routers' loss. `rows` has the tokens of each row, and each `group_size` of those are
    /// balanced together.
    pub fn balancing(mut self, rows: &[Vec<Range<usize>>], group_size: usize) -> Self {
        self.context.balance = Some(Balance::new(rows, group_size, self.model.architecture.blocks()));
        self
    }

    /// Between [`Self::trace`] and the backward pass, returns the routers' loss summed over the rows, and gives the
    /// backward pass `scale` times its gradient. It waits for the devices.
    pub fn router_loss(&self, scale: f64) -> Result<f64> {
        self.context.balance.as_ref().map_or(Ok(0.0), |balance| balance.finish(scale))
    }

    fn language_head(&self) -> Result<&LanguageHead> {
        match &self.model.head {
            Head::Language(head) => Ok(head),
            Head::Classifier(_) => Err(Error::input(
                "the model gives scores or embeddings, and writes no text",
                "use `peft predict`",
            )),
        }
    }

    /// All logits of the final `hidden` states. This is meant for a few tokens.
    pub fn logits(&self, hidden: &Value) -> Result<Vec<f32>> {
        self.language_head()?.logits(&self.context, hidden)
    }

    /// The log-probability of one target for each of the final `hidden` states.
    pub fn log_probs<'p>(
        &'p self,
        hidden: &'p Value,
        targets: &'p [u32],
        with_gradients: bool,
    ) -> Result<Scores<'p>> {
        self.tempered_log_probs(hidden, targets, 1.0, with_gradients)
    }

    /// The same, where the logits are divided by `temperature`.
    pub fn tempered_log_probs<'p>(
        &'p self,
        hidden: &'p Value,
        targets: &'p [u32],
        temperature: f32,
        with_gradients: bool,
    ) -> Result<Scores<'p>> {
        self.language_head()?.log_probs(&self.context, hidden, targets, temperature, with_gradients)
    }

    /// The language head with the final `hidden` states, for an operation that takes all logits.
    pub fn head_input<'p>(&'p self, hidden: &'p Value) -> Result<HeadInput<'p>> {
        Ok(HeadInput { head: self.language_head()?.trained_or_frozen(&self.context), hidden })
    }

    fn stages(&self) -> usize {
        let classifier_stages = if matches!(self.model.head, Head::Classifier(_)) { 1 } else { 0 };
        self.model.blocks.len() + 1 + classifier_stages
    }

    fn stage<'p>(&'p self, stage: usize, tape: &mut Tape<'p>, x: Var) -> Result<Deferred<'p>> {
        if stage < self.model.blocks.len() {
            return self.block_stage(stage, tape, x);
        }
        let output = match &self.model.head {
            Head::Classifier(head) if stage > self.model.blocks.len() => {
                head.forward(tape, &self.context, x)?
            }
            _ => self.final_hidden_states(tape, x)?,
        };
        Ok(output.into())
    }

    fn block_stage<'p>(&'p self, stage: usize, tape: &mut Tape<'p>, mut x: Var) -> Result<Deferred<'p>> {
        let blocks = &self.model.blocks;
        if self.begins_with_sum(stage) {
            x = blocks[stage - 1].normalize_sum(tape, &x)?;
        }
        let wanted = self.context.tokens_after(stage);
        if self.begins_with_sum(stage + 1) {
            blocks[stage].forward_to_sum(tape, &self.context, x, wanted)
        } else {
            blocks[stage].forward(tape, &self.context, x, wanted)
        }
    }

    /// An encoder's block ends with a norm, whose backward pass needs the block's last matmul. The next block's stage
    /// takes that norm over, where it is on the same device. Then a checkpoint is the matmul's result, and running a
    /// block again skips it.
    fn begins_with_sum(&self, stage: usize) -> bool {
        let devices = self.model.placement.stages();
        (1..self.model.blocks.len()).contains(&stage) && devices[stage - 1] == devices[stage]
    }

    fn final_hidden_states<'p>(&'p self, tape: &mut Tape<'p>, mut x: Var) -> Result<Var> {
        let context = &self.context;
        if let Some(pages) = &context.pages
            && context.architecture.summarizes_pages()
        {
            let rate = context.architecture.dropout.embedding;
            let dropout = context.dropout(rate, "embedding", "summary", Tokens::All);
            return pages.summarize(tape, &x, dropout);
        }
        let pools = context.architecture.pooling() == Some(Pooling::Mean);
        if context.balance.is_some() && !pools {
            x = ops::select_rows(tape, &x, &context.input.outputs)?;
        }
        if let Some(norm) = &self.model.final_norm {
            x = ops::normalize(tape, &x, norm)?;
        }
        if pools {
            let rows = context.input.segments.iter().map(|segment| segment.queries.clone());
            x = ops::mean_rows(tape, &x, &Vec::from_iter(rows))?;
        }
        Ok(x)
    }

    fn device(&self, stage: usize) -> &Device {
        self.model.placement.stage(stage)
    }

    /// Takes `x` to a stage's device, when its turn there has come.
    fn send(&self, x: Value, stage: usize, direction: Direction, slot: &mut PipelineSlot) -> Result<Value> {
        let stage = stage.min(self.model.blocks.len() + 1);
        // It leaves before the turn ends, or it would queue behind the next micro-batch's work.
        let transfer = x.depart(self.device(stage))?;
        slot.wait_for(stage, direction)?;
        transfer.arrive(self.device(stage))
    }

    fn run(&self, stage: usize, x: Value) -> Result<Value> {
        let decoding = self.context.cache.map(|cache| cache.decoding);
        self.device(stage).run(|| Tape::run_with(decoding, x, |tape, x| self.stage(stage, tape, x)))
    }

    fn record(&self, stage: usize, x: Value, input_gradient: bool) -> Result<(Deferred<'_>, Recording<'_>)> {
        Tape::record(x, input_gradient, |tape, x| self.stage(stage, tape, x))
    }

    pub(super) fn embed(&self) -> Result<Value> {
        self.model.embedding.forward(&self.context, &self.model.head)
    }

    /// Returns the input of the stage `end`.
    fn run_up_to(&self, end: usize, slot: &mut PipelineSlot) -> Result<Value> {
        slot.wait_for(0, Direction::Forward)?;
        let mut x = self.send(self.embed()?, 0, Direction::Forward, slot)?;
        for stage in 0..end {
            x = self.run(stage, x)?;
            x = self.send(x, stage + 1, Direction::Forward, slot)?;
        }
        Ok(x)
    }

    /// The final hidden states of the input's `outputs`, or a classifier's logits, on the head's device.
    pub fn infer(&self) -> Result<Value> {
        self.run_up_to(self.stages(), &mut PipelineSlot::free())
    }

    /// Gives what [`Self::infer`] gives, from the last block's output, on one device.
    pub(super) fn finish(&self, x: Value) -> Result<Value> {
        (self.model.blocks.len()..self.stages()).try_fold(x, |x, stage| self.run(stage, x))
    }

    /// No gradient is needed before this stage, because nothing is trained there.
    fn first_trained_stage(&self) -> usize {
        let first =
            self.context.adapter.and_then(|adapter| self.model.architecture.first_trained_block(adapter));
        first.unwrap_or(self.model.blocks.len() + 1)
    }

    /// Gives what [`Self::infer`] gives, and keeps what the backward pass needs. `checkpointing_of` is asked
    /// about each block that could be run again.
    pub fn trace(
        &self,
        mut checkpointing_of: impl FnMut(usize) -> Checkpointing,
        slot: &mut PipelineSlot,
    ) -> Result<(Value, Trace<'_>)> {
        let trains_embedding = trained_table(&self.context).is_some();
        let first = self.first_trained_stage();
        let mut saved = Vec::new();
        let mut x = self.run_up_to(first, slot)?;
        for stage in first..self.stages() {
            let device = self.device(stage);
            // The last block's backward pass comes first, so running it again would save no memory.
            let is_recomputable = stage + 1 < self.model.blocks.len();
            let checkpointing = if is_recomputable { checkpointing_of(stage) } else { Checkpointing::Off };
            if checkpointing != Checkpointing::Off {
                let (input, output) = if checkpointing == Checkpointing::Offloaded {
                    x.clone().offload_during(|| self.run(stage, x))?
                } else {
                    (Transfer::Here(x.clone()), self.run(stage, x)?)
                };
                saved.push(Saved::Input(input));
                x = output;
            } else {
                let input_gradient = trains_embedding || stage > first;
                let (output, recording) = device.run(|| self.record(stage, x, input_gradient))?;
                saved.push(Saved::Recording(recording));
                x = device.run(|| output.get())?.value;
            }
            x = self.send(x, stage + 1, Direction::Forward, slot)?;
        }
        Ok((x, Trace { pass: self, first, saved }))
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
    /// Each stage from `first` on has an entry.
    saved: Vec<Saved<'a>>,
}

impl Trace<'_> {
    /// Adds to the adapter's gradients, given the gradient of the final hidden states.
    pub fn backward(self, d_hidden: Value, slot: &mut PipelineSlot) -> Result<()> {
        let Self { pass, first, mut saved } = self;
        let table = trained_table(&pass.context);
        let mut gradient = Some(d_hidden);
        while let Some(entry) = saved.pop() {
            let stage = first + saved.len();
            let device = pass.device(stage);
            let d_output = gradient.ok_or_else(|| Error::failure("a block passed no gradient back"))?;
            let d_output = pass.send(d_output, stage, Direction::Backward, slot)?;
            gradient = device.run(|| match entry {
                Saved::Recording(recording) => recording.backward(d_output),
                Saved::Input(x) => {
                    let input_gradient = table.is_some() || stage > first;
                    let x = x.arrive(device)?;
                    // An offloaded input returns while the block after it is at work. The only one left
                    // does not, or offloading would save a shallow model nothing.
                    if let [_, .., Saved::Input(next)] = &mut saved[..] {
                        next.prefetch(device)?;
                    }
                    let (_, recording) = pass.record(stage, x, input_gradient)?;
                    recording.backward(d_output)
                }
            })?;
        }
        if let Some(table) = table {
            let gradient = gradient.ok_or_else(|| Error::failure("no gradient reached the embedding"))?;
            pass.model.embedding.backward(&pass.context, &pass.model.head, table, gradient)?;
        }
        Ok(())
    }
}
