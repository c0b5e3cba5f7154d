//! How long a device takes for each part of a step, measured on one block of each kind, with random weights.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use candle_core::{DType, Device::Cpu, Tensor};

use super::architecture::Architecture;
use super::input::Input;
use super::layers::{Block, Classifier, Context, Embedding, Head, Tokens};
use super::load::{Base, Loader};
use super::parts::{Layer, Mixer};
use super::pass::Pass;
use super::transformer::Model;
use crate::adapter::{Adapter, Module};
use crate::error::{Error, Result};
use crate::files::tensors::Tensors;
use crate::ops::{self, AdamW, Deferred, Device, Format, Tape, Value, Var, Weight, Work};
use crate::placement::Placement;
use peft_kernels::random::Key;
use peft_kernels::{AdamStep, Segment};

/// A block's training, which is most of a step, is timed for this long, and anything else for a shorter time.
const LONG: Duration = Duration::from_millis(2000);
const SHORT: Duration = Duration::from_millis(200);
const MAX_TRIES: usize = 30;
/// On a CPU, a block's weights times the tokens tried are at most this: a second or so.
const MAX_MULTIPLICATIONS: usize = 20_000_000_000;
const MAX_TOKENS: usize = 4096;
/// The head's time is linear in the vocabulary, of which this much is tried.
const MAX_VOCABULARY: usize = 6144;

/// What a micro-batch's time and memory depend on.
#[derive(Debug, Clone, Copy, Default)]
pub struct Size {
    pub rows: usize,
    pub tokens: usize,
    pub outputs: usize,
    /// The number of pairs of a query and an earlier key.
    pub pairs: usize,
}

impl Size {
    pub fn of(input: &Input, rows: usize) -> Self {
        let pairs = |segment: &Segment| {
            segment.queries.len() * (segment.parent.len() + segment.queries.len().div_ceil(2))
        };
        Self {
            rows,
            tokens: input.tokens.len(),
            outputs: input.outputs.len(),
            pairs: input.segments.iter().map(pairs).sum(),
        }
    }
}

/// Seconds, as a function of a micro-batch. The fixed part is that of expanding the weights.
#[derive(Debug, Clone, Copy, Default)]
pub struct Cost {
    fixed: f64,
    a_token: f64,
    a_pair: f64,
}

impl Cost {
    pub fn of(&self, tokens: usize, pairs: usize) -> f64 {
        self.fixed + self.a_token * tokens as f64 + self.a_pair * pairs as f64
    }

    fn add(&mut self, other: Self, share: f64) {
        self.fixed += share * other.fixed;
        self.a_token += share * other.a_token;
        self.a_pair += share * other.a_pair;
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Costs {
    /// Where blocks differ, these three are their mean.
    pub block_forward: Cost,
    /// All of a block's passes in training, when it keeps its activations.
    pub block_kept: Cost,
    /// The same, when it is run again for its backward pass.
    pub block_recomputed: Cost,
    /// The share of the last block's matmuls that is done only for the outputs.
    pub outputs_only_share: f64,
    /// This includes its gradient. Its tokens are the outputs.
    pub head: Cost,
    pub optimizer_a_weight: f64,
}

/// How the run that is timed trains.
#[derive(Debug, Clone, Copy)]
pub struct Training {
    /// Whether most blocks are recomputed. Their way is timed for longer.
    pub mostly_recomputes: bool,
    pub has_8bit_state: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Passes {
    Forward,
    Kept,
    Recomputed,
}

/// Stands in for a model's files.
struct Noise {
    shapes: BTreeMap<String, Vec<usize>>,
    dtype: DType,
}

fn noise(shape: &[usize], dtype: DType) -> Result<Tensor> {
    let len: usize = shape.iter().product();
    // One stretch, repeated: drawing a large model's block would take longer than running it.
    let stretch = len.clamp(1, 65_521);
    let bound = if shape.len() == 1 { 1.0 } else { 0.05 };
    let drawn = Tensor::from_vec(Key::new(0).uniform(stretch, bound), stretch, &Cpu)?.to_dtype(dtype)?;
    Ok(Tensor::cat(&vec![&drawn; len.div_ceil(stretch).max(1)], 0)?.narrow(0, 0, len)?.reshape(shape)?)
}

impl Tensors for Noise {
    fn contains(&self, name: &str) -> bool {
        self.shapes.contains_key(name)
    }

    fn read_hashed(&self, name: &str) -> Result<(Tensor, u64)> {
        let shape =
            self.shapes.get(name).ok_or_else(|| Error::failure(format!("the model has no `{name}`")))?;
        Ok((noise(shape, self.dtype)?, 0))
    }

    fn read_rows(&self, name: &str, rows: &[u32]) -> Result<Tensor> {
        noise(
            &[rows.len(), self.shapes.get(name).and_then(|shape| shape.last().copied()).unwrap_or(0)],
            self.dtype,
        )
    }
}

/// `tokens` in rows of `length`.
fn input_of(tokens: usize, length: usize) -> Input {
    let rows = (0..tokens).step_by(length).map(|first| first..tokens.min(first + length));
    Input {
        tokens: vec![0; tokens],
        positions: (0..tokens).map(|at| (at % length) as u32).collect(),
        row_lengths: vec![length as u32; tokens],
        segments: rows.map(|row| Segment { queries: row.clone(), keys: row, parent: 0..0 }).collect(),
        dropout_keys: (0..tokens as u32).collect(),
        ..Input::default()
    }
}

/// The work of a block amid others, in the order in which a pass does it.
fn stage<'a>(block: &'a Block, tape: &mut Tape<'a>, context: &'a Context, x: Var) -> Result<Deferred<'a>> {
    let x = block.normalize_sum(tape, &x)?;
    block.forward_to_sum(tape, context, x, Tokens::All)
}

/// The mean seconds that `work` takes outside attention, and in it. The first of several tries only warms up.
fn time(
    device: &Device,
    patience: Duration,
    mut work: impl FnMut() -> Result<()> + Send,
) -> Result<[f64; 2]> {
    let began = Instant::now();
    let mut tries = Vec::new();
    while tries.is_empty() || (began.elapsed() < patience && tries.len() < MAX_TRIES) {
        let (_, start) = (device.take_profile(), Instant::now());
        device.run(&mut work)?;
        let attention = device.take_profile().of(Work::Attention).seconds;
        tries.push([start.elapsed().as_secs_f64() - attention, attention]);
    }
    let warm = &tries[usize::from(tries.len() > 1)..];
    Ok([0, 1].map(|part| warm.iter().map(|one| one[part]).sum::<f64>() / warm.len() as f64))
}

/// The line through the times of few tokens and of `many`. `seconds` also returns the pairs that it tried.
fn fit(
    many: usize,
    patience: Duration,
    seconds: impl Fn(usize, Duration) -> Result<([f64; 2], usize)>,
) -> Result<Cost> {
    let few = (many / 8).max(1);
    let (([of_few, _], _), ([of_many, attention], pairs)) =
        (seconds(few, patience / 4)?, seconds(many, patience)?);
    let slope = (of_many - of_few) / (many - few).max(1) as f64;
    let fixed = (of_many - slope * many as f64).clamp(0.0, of_many);
    Ok(Cost { fixed, a_token: (of_many - fixed) / many as f64, a_pair: attention / pairs.max(1) as f64 })
}

/// `typical` is the run's mean micro-batch. Reads no file, provided that `base` is not prequantized.
pub fn measure(
    base: &Base,
    adapter: &Adapter,
    device: &Device,
    typical: Size,
    training: Training,
) -> Result<Costs> {
    let shape = &base.architecture;
    // An account of its own has no limit.
    let device = &device.variant(device.backend().clone(), device.dtype());
    let files = Arc::new(Noise { shapes: shape.tensors().into_iter().collect(), dtype: base.stored_type() });
    let model = Model {
        architecture: shape.clone(),
        placement: Placement::all_on(device.clone(), shape.blocks()),
        fingerprint: 0,
        table_fingerprint: 0,
        embedding: Embedding { files, device: device.clone(), new_rows: None, is_head: false, norm: None },
        pages: None,
        blocks: Vec::new(),
        final_norm: None,
        head: Head::Classifier(Classifier::default()),
        teacher: None,
    };
    let mut costs = Costs::default();
    let mut most_tokens = MAX_TOKENS;
    for blocks in kinds_of(shape) {
        // The first block may compute the per-layer inputs too, and so stands for its kind only if it is alone.
        let index = blocks
            .iter()
            .copied()
            .max_by_key(|block| adapter.weights_under(&shape.block_path(*block)))
            .unwrap_or(0);
        let probe = BlockProbe::new(base, &model, adapter, index)?;
        let share = blocks.len() as f64 / shape.blocks() as f64;
        let [for_kept, for_recomputed] =
            if training.mostly_recomputes { [SHORT, LONG] } else { [LONG, SHORT] };
        costs.block_forward.add(probe.cost(typical, Passes::Forward, SHORT)?, share);
        costs.block_kept.add(probe.cost(typical, Passes::Kept, for_kept)?, share);
        costs.block_recomputed.add(probe.cost(typical, Passes::Recomputed, for_recomputed)?, share);
        costs.optimizer_a_weight =
            costs.optimizer_a_weight.max(of_optimizer(&probe.adapter, device, training.has_8bit_state)?);
        most_tokens = most_tokens.min(probe.most_tokens());
    }
    if shape.writes_text() {
        let states = |tokens| states(device, tokens, shape.hidden);
        costs.head = of_head(base, device, typical.outputs.clamp(1, most_tokens), &states)?;
    }
    if !shape.summarizes_rows() && shape.router_loss.is_none() {
        let last = shape.blocks() - 1;
        let mixer_inputs = &shape.linears(last)[..shape.layers[last].mixer.input_count()];
        let before_mixing: usize = mixer_inputs.iter().map(Module::len).sum();
        costs.outputs_only_share = 1.0 - before_mixing as f64 / used_weights(shape, last) as f64;
    }
    Ok(costs)
}

/// The blocks, in groups that cost about the same.
fn kinds_of(shape: &Architecture) -> Vec<Vec<usize>> {
    let outline = |block: usize| {
        let mut layer: Layer = shape.layers[block].clone();
        if let Mixer::Attention(attention) = &mut layer.mixer {
            attention.window = None;
            attention.rope = None;
        }
        (layer.mixer, layer.feed_forward)
    };
    let mut kinds: Vec<Vec<usize>> = Vec::new();
    for block in 0..shape.blocks() {
        match kinds.iter_mut().find(|kind| outline(kind[0]) == outline(block)) {
            Some(kind) => kind.push(block),
            None => kinds.push(vec![block]),
        }
    }
    kinds
}

/// The weights of a block that each token meets.
fn used_weights(shape: &Architecture, block: usize) -> usize {
    let chosen = shape.layers[block].mixture().map_or(1, |mixture| mixture.chosen);
    shape.linears(block).iter().map(|module| module.len() * module.count().min(chosen)).sum()
}

fn states(device: &Device, tokens: usize, width: usize) -> Result<Value> {
    Value::activations(device, &noise(&[tokens, width], DType::F32)?)
}

/// One block with random weights, and its share of the adapter.
struct BlockProbe<'a> {
    model: &'a Model,
    index: usize,
    block: Block,
    adapter: Adapter,
}

impl<'a> BlockProbe<'a> {
    fn new(base: &Base, model: &'a Model, adapter: &Adapter, index: usize) -> Result<Self> {
        let device = model.placement.head();
        let mut loader =
            Loader { base, device: device.clone(), files: &*model.embedding.files, fingerprint: Key::new(0) };
        let block = device.run(|| Block::load(&mut loader, index))?;
        let adapter = adapter.placed_under(&model.architecture.block_path(index), |_| device)?;
        Ok(Self { model, index, block, adapter })
    }

    fn most_tokens(&self) -> usize {
        if self.model.placement.head().is_gpu() {
            return MAX_TOKENS;
        }
        (MAX_MULTIPLICATIONS / used_weights(&self.model.architecture, self.index).max(1))
            .clamp(64, MAX_TOKENS)
    }

    fn cost(&self, typical: Size, passes: Passes, patience: Duration) -> Result<Cost> {
        let device = self.model.placement.head();
        let length = (2 * typical.pairs / typical.tokens.max(1)).max(1);
        fit(typical.tokens.clamp(1, self.most_tokens()), patience, |tokens, patience| {
            let input = input_of(tokens, length);
            let x = states(device, tokens, self.model.architecture.hidden)?;
            let pass = Pass::new(self.model, Some(&self.adapter), &input)?;
            self.stand_in_for_earlier_blocks(&pass.context)?;
            let seconds = time(device, patience, || {
                if passes != Passes::Kept {
                    Tape::run(x.clone(), |tape, x| stage(&self.block, tape, &pass.context, x))?;
                }
                if passes != Passes::Forward {
                    let (output, recording) =
                        Tape::record(x.clone(), true, |tape, x| stage(&self.block, tape, &pass.context, x))?;
                    if passes == Passes::Kept {
                        output.get()?;
                    }
                    recording.backward(x.clone())?;
                }
                Ok(())
            })?;
            Ok((seconds, Size::of(&input, 1).pairs))
        })
    }

    /// Gives the block what it would take from them.
    fn stand_in_for_earlier_blocks(&self, context: &Context) -> Result<()> {
        let shape = &self.model.architecture;
        let noise = |width| states(self.model.placement.head(), context.input.tokens.len(), width);
        if let Some(inputs) = shape.per_layer_inputs {
            context.per_layer_inputs[self.index].set(noise(inputs.width)?);
        }
        if let Some(attention) = shape.layers[self.index].attention()
            && let Some(lender) = attention.lender()
        {
            for slot in &context.lent_keys[lender] {
                slot.set(noise(attention.key_width())?);
            }
        }
        Ok(())
    }
}

fn of_head(
    base: &Base,
    device: &Device,
    outputs: usize,
    states: &dyn Fn(usize) -> Result<Value>,
) -> Result<Cost> {
    let shape = &base.architecture;
    let rows = base.architecture.vocabulary.min(MAX_VOCABULARY);
    let head = Weight::new(device, noise(&[rows, shape.hidden], base.stored_type())?, Format::Dense)?;
    let Cost { fixed, a_token, .. } = fit(outputs, 2 * SHORT, |tokens, patience| {
        let (hidden, targets) = (states(tokens)?, vec![0; tokens]);
        Ok((
            time(device, patience, || {
                ops::target_log_probs(&hidden, (&head, shape.logit_cap), &targets, true).map(drop)
            })?,
            0,
        ))
    })?;
    let parts = shape.vocabulary as f64 / rows as f64;
    Ok(Cost { fixed: fixed * parts, a_token: a_token * parts, a_pair: 0.0 })
}

fn of_optimizer(adapter: &Adapter, device: &Device, eight_bit: bool) -> Result<f64> {
    let parameters = Vec::from_iter(adapter.parameters().into_iter().map(|(_, parameter)| parameter));
    if parameters.is_empty() {
        return Ok(0.0);
    }
    let step = AdamStep {
        gradient_scale: 1.0,
        betas: [0.9; 2],
        beta_complements: [0.1; 2],
        epsilon: 1e-8,
        decay: 1.0,
        step_size: 1e-4,
        variance_correction: 1.0,
    };
    let mut optimizer = AdamW::new(device, &parameters, eight_bit, None)?;
    let [seconds, _] =
        time(device, SHORT, || optimizer.squared_gradient_norm().and_then(|_| optimizer.update(&step)))?;
    Ok(seconds / adapter.trained_weights() as f64)
}
