//! An estimate of the memory that each part of a model takes, and the layout that balances it.

use std::ops::Range;

use candle_core::DType;

use super::architecture::HEAD;
use super::device_map::{Layout, OUTER_PARTS};
use super::{Base, Keep};
use crate::adapter::{Adapter, Kind};
use crate::config::{DeviceName, Quant};
use crate::ops::{self, Format};

/// What a model will be used for.
#[derive(Clone, Copy)]
pub struct Workload<'a> {
    pub adapter: Option<&'a Adapter>,
    /// Of the longest row: a micro-batch can be split down to that.
    pub tokens: usize,
    /// What training keeps, and the bytes of optimizer state for each trained weight.
    pub training: Option<(Keep, usize)>,
}

#[derive(Debug, Clone, Copy)]
pub struct Candidate {
    pub name: DeviceName,
    pub limit: usize,
    /// The storage type of a GPU.
    pub on_gpu_as: Option<DType>,
}

impl Base {
    /// What the frozen matrices of `parts`, numbered as in a [`Layout`], take under `quant`.
    pub fn weight_bytes(
        &self,
        parts: impl Iterator<Item = usize>,
        quant: Quant,
        on_gpu_as: Option<DType>,
    ) -> usize {
        let is_16_bit = |key: &&str| self.config[key].as_str().is_some_and(|name| name.ends_with("16"));
        let stored = if ["dtype", "torch_dtype"].iter().any(is_16_bit) { DType::BF16 } else { DType::F32 };
        let shape = &self.architecture;
        let block: usize = (shape.linears(0).iter())
            .map(|module| self.format_under(quant).bytes(module.shape, stored, on_gpu_as))
            .sum();
        let frozen = shape.head_modules().into_iter().filter(|module| module.kind != Kind::Classifier);
        let head: usize = frozen.map(|module| Format::Dense.bytes(module.shape, stored, on_gpu_as)).sum();
        // The embedding is the head, or stays on disk.
        parts
            .map(|part| {
                if (1..=shape.blocks).contains(&part) {
                    block
                } else {
                    usize::from(part == shape.blocks + 2) * head
                }
            })
            .sum()
    }

    /// The most that `parts` take on a device, while `in_flight` micro-batches await their backward pass.
    pub fn footprint(
        &self,
        parts: Range<usize>,
        on_gpu_as: Option<DType>,
        work: Workload,
        in_flight: usize,
    ) -> usize {
        let (shape, element) = (&self.architecture, on_gpu_as.map_or(4, |dtype| dtype.size_in_bytes()));
        let blocks = parts.start.max(1) - 1..parts.end.min(shape.blocks + 1).saturating_sub(1);
        let (queries, keys) = (shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim);
        let tokens = work.tokens + shape.pages.as_ref().map_or(0, |pages| pages.cells());
        let of_channels = |channels: usize| tokens * channels * element;
        // What a block's backward pass needs, and what that pass adds.
        let recorded = of_channels(4 * shape.hidden + 2 * queries + 2 * keys + 3 * shape.intermediate);
        let transient = of_channels(3 * shape.hidden + queries + 2 * keys + 2 * shape.intermediate);
        let has_head = shape.labels.is_none() && parts.contains(&(shape.blocks + 2));
        let of_head =
            usize::from(has_head) * ops::head_bytes(work.tokens, [shape.vocabulary, shape.hidden], on_gpu_as);
        // The head is done before a block's backward pass begins.
        let transient = transient.saturating_sub(of_head);
        let (kept, working, weight_bytes) = match work.training {
            Some((Keep::Everything, state)) => (recorded, transient, 8 + state),
            Some((Keep::Inputs, state)) => (of_channels(shape.hidden), recorded + transient, 8 + state),
            Some((Keep::InputsOnHost, state)) => (0, recorded + transient, 8 + state),
            // The keys and values of a text that is being generated.
            None => (of_channels(2 * keys), recorded, 8),
        };
        let trained =
            |block| work.adapter.map_or(0, |adapter| adapter.weights_under(&shape.block_path(block)));
        let tables = [(0, shape.path(shape.names.tokens)), (shape.blocks + 2, HEAD.to_owned())];
        let of_tables = (tables.iter().filter(|(part, _)| parts.contains(part)))
            .map(|(_, path)| work.adapter.map_or(0, |adapter| adapter.weights_under(path)));
        let adapters = blocks.clone().map(trained).chain(of_tables).sum::<usize>()
            * (weight_bytes + if element == 2 { 2 } else { 0 });
        let widest = shape.linears(0).iter().map(|module| module.shape[0] * module.shape[1]).max();
        let expanded =
            if on_gpu_as.is_some() && self.quant != Quant::None { widest.unwrap_or(0) * element } else { 0 };
        let of_blocks =
            if blocks.is_empty() { 0 } else { blocks.len() * kept * in_flight + working + expanded };
        self.weight_bytes(parts, self.quant, on_gpu_as) + adapters + of_blocks + of_head
    }

    /// Fills the candidates in turn, each up to its `budget`.
    fn fill(
        &self,
        candidates: &[Candidate],
        work: Workload,
        budget: impl Fn(&Candidate) -> usize,
    ) -> Option<Layout> {
        let (count, mut layout) = (self.architecture.blocks + OUTER_PARTS, Vec::new());
        for (index, candidate) in candidates.iter().enumerate() {
            let (start, in_flight) = (layout.len(), candidates.len() - index);
            let fits = |end: &usize| {
                self.footprint(start..*end, candidate.on_gpu_as, work, in_flight) <= budget(candidate)
            };
            // The embedding is of no use without a block, nor the final norm without the head.
            let ends = (start + 1..=count).filter(|end| *end != 1 && *end != count - 1);
            layout.resize(ends.take_while(fits).last().unwrap_or(start), candidate.name);
        }
        (layout.len() == count).then_some(Layout(layout))
    }

    /// One device if the model fits on it. Else the GPUs, each equally full; CPUs take what is left over.
    pub fn balance(&self, candidates: &[Candidate], work: Workload) -> Option<Layout> {
        let gpus = candidates.iter().take_while(|candidate| candidate.on_gpu_as.is_some()).count();
        let first = if gpus > 0 { &candidates[..gpus] } else { candidates };
        let alone = first.chunks(1).find_map(|one| self.fill(one, work, |one| one.limit));
        let evenly = || {
            let at_share = |permille: usize| self.fill(first, work, |one| one.limit / 1000 * permille);
            let shares: Vec<usize> = (1..=1000).collect();
            at_share(shares.partition_point(|share| at_share(*share).is_none()).min(999) + 1)
        };
        alone.or_else(evenly).or_else(|| self.fill(candidates, work, |one| one.limit))
    }
}
