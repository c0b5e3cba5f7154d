//! The memory that a run will take on each device, from its config and its data alone.

use std::mem::discriminant;

use serde::Serialize;

use super::activation_budget::{ActivationBudget, Bounds, host_share};
use super::available::available_bytes;
use super::change::Change;
use super::hardware::Hardware;
use super::host;
use super::ladder::{Measure, Pressure, StepPlan};
use crate::adapter::{Adapter, Settings};
use crate::config::{Bytes, DeviceMap, DeviceName, Kernels, Lora, Optim, Recipe};
use crate::data::{Dataset, JOIN_TOKENS, micro_batches};
use crate::error::{Error, Result};
use crate::model::probe::Size;
use crate::model::{Base, Checkpointing, Family, Footprint, Workload};
use crate::placement::{Candidate, Layout, describe_all, most_in_flight};

/// The estimate's error. `peft train` tries a run that is over its limit by less.
const MARGIN_PERCENT: usize = 10;
/// The process grows by its threads' panels and stacks, and by the code that training touches.
const GROWTH_BYTES: usize = 16 << 20;

/// The inputs that a run's memory depends on.
#[derive(Clone, Copy)]
pub struct Needs<'a> {
    pub recipe: &'a Recipe,
    pub base: &'a Base,
    pub train: &'a Dataset,
    pub eval: &'a Dataset,
    /// Only the adapter's shapes are used.
    pub adapter: &'a Adapter,
    /// The memory of the program, the tokenizer and the data.
    pub process_bytes: usize,
}

impl<'a> Needs<'a> {
    /// The workload of the longest row, which decides the layout: a micro-batch can be split down to it.
    pub fn longest_row(&self) -> Workload<'a> {
        let settings = &self.recipe.train;
        let checkpointing = StepPlan::new(settings, 1).checkpointing;
        let tokens = self.train.examples.longest();
        Workload {
            adapter: Some(self.adapter),
            quant: self.base.quant,
            tokens,
            outputs: tokens,
            training: Some((checkpointing, settings.optim.bytes_a_weight())),
        }
    }

    /// Lays the model out as a run does. Where it does not fit, the devices are all equally overfull.
    fn layout(&self, hardware: &Hardware, work: Workload) -> Result<Layout> {
        let blocks = self.base.architecture.blocks();
        if let DeviceMap::Table(table) = &self.recipe.model.device_map {
            let layout = Layout::from_table(table, blocks, &Family::containers());
            return layout.map_err(|error| error.at(self.recipe.place_of("model.device_map")));
        }
        let mut candidates: Vec<Candidate> = hardware.devices.iter().map(|device| device.role).collect();
        if let [only] = candidates[..] {
            return Ok(Layout::all_on(only.name, blocks));
        }
        for _ in 0..usize::BITS {
            if let Some(layout) = self.base.balance(&candidates, work) {
                return Ok(layout);
            }
            for candidate in &mut candidates {
                candidate.limit = candidate.limit.saturating_mul(2);
            }
        }
        Err(Error::failure("the model has no layout"))
    }
}

/// How many devices of a layout work on micro-batches. A device that holds only the embedding does not count.
fn pipeline_depth(layout: &Layout) -> usize {
    layout.devices().iter().filter(|device| layout.0[1..].contains(device)).count()
}

/// The memory of one device of a replica.
#[derive(Debug, Clone, Serialize)]
pub struct Load {
    pub device: String,
    #[serde(skip)]
    is_gpu: bool,
    /// The parts of the model on the device, in the words of a device map.
    pub holds: String,
    /// The same parts, numbered as in a [`Layout`].
    #[serde(skip)]
    pub parts: Vec<usize>,
    #[serde(flatten)]
    pub footprint: Footprint,
    /// A CPU also needs the kernels' scratch space, and the allocator's gaps.
    pub scratch: usize,
    /// The most that the device may allocate.
    pub limit: Option<usize>,
    /// How many of its blocks the largest micro-batch runs again.
    pub recomputed_blocks: usize,
    #[serde(skip)]
    pub activation_budget: ActivationBudget,
}

impl Load {
    pub fn total(&self) -> usize {
        self.footprint.total() + self.scratch
    }

    fn shortfall(&self, optim: Optim) -> Option<Shortfall> {
        let mut need = self.footprint.total();
        // A CPU's paged state lies in a file, and does not count against its limit.
        if !self.is_gpu && optim.is_paged() {
            need -= self.footprint.optimizer;
        }
        let limit = self.limit.filter(|limit| need > *limit)?;
        Some(Shortfall { holder: self.device.clone(), need, limit })
    }
}

pub struct Shortfall {
    /// The device that is too small, or the machine.
    holder: String,
    need: usize,
    limit: usize,
}

impl Shortfall {
    fn missing(&self) -> usize {
        self.need - self.limit
    }

    /// Whether so little is missing that the estimate may be wrong.
    pub fn is_within_margin(&self) -> bool {
        self.missing() <= margin_of(self.limit)
    }
}

impl std::fmt::Display for Shortfall {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [need, limit, missing] = [self.need, self.limit, self.missing()].map(Bytes);
        write!(f, "{} has {limit}, and the run needs about {need}: {missing} is missing", self.holder)
    }
}

fn margin_of(limit: usize) -> usize {
    limit / 100 * MARGIN_PERCENT
}

pub struct Estimate {
    pub loads: Vec<Load>,
    /// The memory of the program, the tokenizer and the data. It counts only where a CPU trains.
    pub process: usize,
    /// What the run will do by itself to stay within the devices' limits, in that order.
    pub measures: Vec<Measure>,
    pub shortfall: Option<Shortfall>,
    /// The most tokens of a micro-batch.
    pub tokens: usize,
    /// How many devices the pipeline has.
    pub depth: usize,
    /// How a step is run, after the measures.
    pub plan: StepPlan,
}

/// The largest micro-batch, under the settings that a [`Change`] or a [`Measure`] can alter.
#[derive(Clone, Copy)]
struct Demand<'a> {
    work: Workload<'a>,
    plan: StepPlan,
    optim: Optim,
    longest_row: usize,
}

impl<'a> Demand<'a> {
    fn cap_tokens(&mut self, tokens: usize) {
        let tokens = tokens.min(self.work.tokens);
        self.work.outputs = (self.work.outputs * tokens).div_ceil(self.work.tokens.max(1));
        self.work.tokens = tokens;
        self.longest_row = self.longest_row.min(tokens);
    }

    fn on_device(&self, is_gpu: bool) -> Workload<'a> {
        let state_bytes = if is_gpu && self.plan.is_paged_out { 0 } else { self.optim.bytes_a_weight() };
        Workload { training: Some((self.plan.checkpointing, state_bytes)), ..self.work }
    }

    fn size(&self) -> Size {
        Size { tokens: self.work.tokens, outputs: self.work.outputs, ..Size::default() }
    }

    fn of_longest_row(&self) -> Workload<'a> {
        Workload { tokens: self.longest_row, outputs: self.longest_row, ..self.on_device(false) }
    }
}

/// A run's needs, set against the memory that it has.
#[derive(Clone)]
pub struct Budget<'a> {
    pub needs: Needs<'a>,
    pub hardware: Hardware,
    largest_batch: Size,
    largest_evaluation_tokens: usize,
    available_bytes: usize,
    /// The machine's memory is a limit only where some CPU device has none of its own.
    machine_bytes: Option<usize>,
}

impl<'a> Budget<'a> {
    /// `largest_batch` finds the run's largest micro-batch on a pipeline of so many devices.
    pub fn new(
        needs: Needs<'a>,
        hardware: Hardware,
        largest_batch: impl FnOnce(usize) -> Size,
    ) -> Result<Self> {
        let depth = pipeline_depth(&needs.layout(&hardware, needs.longest_row())?);
        let examples = &needs.eval.examples;
        let rows = Vec::from_iter(0..examples.len());
        let batches = micro_batches(examples, &rows, needs.recipe.train.per_device_eval_batch_size, None);
        Ok(Self {
            largest_batch: largest_batch(depth),
            largest_evaluation_tokens: batches
                .iter()
                .map(|rows| examples.token_count(rows))
                .max()
                .unwrap_or(0),
            available_bytes: available_bytes(),
            machine_bytes: if hardware.is_limited() { None } else { host::memory_bytes() },
            needs,
            hardware,
        })
    }

    /// The same budget with less memory by the estimate's error. What fits that is safe to recommend.
    pub(super) fn cautious(&self) -> Self {
        let mut budget = self.clone();
        let device_limits = budget.hardware.devices.iter_mut().map(|device| &mut device.role.limit);
        for limit in device_limits.chain(&mut budget.machine_bytes) {
            if *limit != usize::MAX {
                *limit -= margin_of(*limit);
            }
        }
        budget
    }

    /// Whether the run fits even if the estimate is too low by its error.
    pub fn fits_safely(&self) -> Result<bool> {
        Ok(self.cautious().estimate()?.shortfall.is_none())
    }

    pub fn estimate(&self) -> Result<Estimate> {
        self.estimate_after(&[])
    }

    /// The estimate after `changes` to the recipe, and after the measures that the run then takes by itself.
    pub(super) fn estimate_after(&self, changes: &[Change]) -> Result<Estimate> {
        let smaller_adapter = self.adapter_after(changes)?;
        let mut demand = self.demand(smaller_adapter.as_ref().unwrap_or(self.needs.adapter), changes);
        let layout = self.needs.layout(&self.hardware, demand.of_longest_row())?;
        demand.plan.depth = pipeline_depth(&layout);

        let mut measures: Vec<Measure> = Vec::new();
        loop {
            let loads = self.loads(&layout, &demand);
            let is_over_limit = loads.iter().any(|load| load.shortfall(demand.optim).is_some());
            let pressure = self.pressure(&loads, &demand);
            let measure = if is_over_limit { demand.plan.tighten(pressure) } else { None };
            let Some(mut measure) = measure else {
                return Ok(self.conclude(loads, &demand, measures, &layout));
            };
            if let Measure::SplitBatches { max_tokens } = &mut measure {
                // A row is never split.
                *max_tokens = demand.longest_row.max(*max_tokens);
                demand.cap_tokens(*max_tokens);
            }
            // Of a measure that is taken again, only the last value is of interest.
            measures.retain(|earlier| discriminant(earlier) != discriminant(&measure));
            measures.push(measure);
        }
    }

    fn pressure(&self, loads: &[Load], demand: &Demand) -> Pressure {
        // The portable optimizer keeps its state on the host from the start.
        let is_fused = self.needs.recipe.model.kernels == Kernels::Fused;
        let has_state = |load: &Load| is_fused && load.is_gpu && load.footprint.optimizer > 0;
        Pressure {
            // Blocks keep their activations only in memory that is left over.
            has_kept_blocks: false,
            batch_tokens: demand.work.tokens,
            is_splittable: demand.work.tokens > demand.longest_row,
            has_pageable_state: demand.optim.is_paged() && loads.iter().any(has_state),
            can_offload: loads.iter().any(|load| load.is_gpu),
        }
    }

    /// The adapter's shapes, if `changes` lower its rank.
    fn adapter_after(&self, changes: &[Change]) -> Result<Option<Adapter>> {
        for change in changes {
            if let Change::Rank(r) = *change {
                let settings = Settings::from_recipe(&Lora { r, ..self.needs.recipe.lora.clone() });
                return Adapter::blank(settings, &self.needs.base.architecture.modules()).map(Some);
            }
        }
        Ok(None)
    }

    fn demand<'d>(&'d self, adapter: &'d Adapter, changes: &[Change]) -> Demand<'d> {
        let Needs { recipe, train, .. } = self.needs;
        let Size { tokens, outputs, mut rows, .. } = self.largest_batch;
        let mut demand = Demand {
            work: Workload { adapter: Some(adapter), tokens, outputs, ..self.needs.longest_row() },
            plan: StepPlan::new(&recipe.train, 1),
            optim: recipe.train.optim,
            longest_row: train.examples.longest().min(tokens),
        };
        let mut pack_capacity = train.packs.as_ref().map(|packs| packs.capacity);
        for change in changes {
            match *change {
                Change::Rows { size, .. } => rows = rows.min(size),
                Change::Checkpointing => demand.plan.checkpointing = Checkpointing::On,
                Change::Optim => demand.optim = Optim::PagedAdamw8bit,
                Change::Quant(quant) => demand.work.quant = quant,
                Change::Length(length) => {
                    let sides = train.examples.get(0).sides().count();
                    // The limit holds for each of a chat's sequences, which together may be several times as long.
                    let sequences =
                        train.examples.longest().div_ceil(train.examples.summary().longest.max(1));
                    demand.longest_row = demand.longest_row.min(sides.max(sequences) * length);
                    // A pack holds rows up to `data.max_length`.
                    pack_capacity = pack_capacity.map(|_| length);
                }
                Change::Rank(_) => {}
            }
        }
        let most_tokens = match pack_capacity {
            Some(capacity) => rows.min(recipe.train.per_device_train_batch_size).saturating_mul(capacity),
            None => rows.saturating_mul(demand.longest_row),
        };
        demand.cap_tokens(most_tokens.max(JOIN_TOKENS));
        demand
    }

    fn loads(&self, layout: &Layout, demand: &Demand) -> Vec<Load> {
        layout.devices().into_iter().filter_map(|name| self.load(name, layout, demand)).collect()
    }

    /// What a CPU device will find to be its share of the host's memory, once all replicas are loaded.
    fn host_share(&self, layout: &Layout, demand: &Demand) -> usize {
        let on_cpus = Vec::from_iter((0..layout.0.len()).filter(|part| !layout.0[*part].is_gpu()));
        let footprint = self.needs.base.footprint(&on_cpus, None, demand.work, 1);
        let loaded = self.hardware.replicas * (footprint.weights + footprint.adapters);
        let is_working_cpu = |name: &&DeviceName| !name.is_gpu() && layout.0[1..].contains(name);
        let cpus = layout.devices().iter().filter(is_working_cpu).count();
        host_share(self.available_bytes.saturating_sub(loaded), self.hardware.replicas * cpus)
    }

    fn load(&self, name: DeviceName, layout: &Layout, demand: &Demand) -> Option<Load> {
        let base = self.needs.base;
        let device = self.hardware.devices.iter().find(|device| device.role.name == name)?;
        let is_gpu = name.is_gpu();
        let parts = Vec::from_iter((0..layout.0.len()).filter(|part| layout.0[*part] == name));
        let on_gpu_as = device.role.on_gpu_as;
        let work = demand.on_device(is_gpu);
        let most_in_flight = most_in_flight(&layout.0[1..], &name);
        let mut footprint = base.footprint(&parts, on_gpu_as, work, demand.plan.depth.min(most_in_flight));
        let limit = Some(device.role.limit).filter(|limit| *limit != usize::MAX);
        let bounds =
            Bounds { limit, host_share: if is_gpu { None } else { Some(self.host_share(layout, demand)) } };
        let activations = base.activations(&parts, on_gpu_as, work);
        let activation_budget =
            ActivationBudget::new(activations, footprint, demand.optim, bounds, most_in_flight);
        // Within a limit, evaluation halves its batches until they fit.
        if limit.is_none() {
            let evaluating = base.inference_bytes(self.largest_evaluation_tokens);
            footprint.activations = footprint.activations.max(evaluating);
        }
        Some(Load {
            device: device.name.clone(),
            is_gpu,
            holds: describe_all(&parts, base.architecture.blocks()),
            scratch: if is_gpu { 0 } else { self.scratch(&footprint, demand) },
            parts,
            footprint,
            limit,
            recomputed_blocks: activation_budget.recomputed_blocks(demand.size(), demand.plan),
            activation_budget,
        })
    }

    fn scratch(&self, footprint: &Footprint, demand: &Demand) -> usize {
        let base = self.needs.base;
        let while_training = base.kernel_scratch_bytes(demand.work.tokens);
        let beside_weights = footprint.total() - footprint.weights;
        while_training.max(base.loading_bytes(demand.work.quant).saturating_sub(beside_weights))
    }

    fn conclude(
        &self,
        mut loads: Vec<Load>,
        demand: &Demand,
        measures: Vec<Measure>,
        layout: &Layout,
    ) -> Estimate {
        let on_cpus: usize = loads.iter().filter(|load| !load.is_gpu).map(Load::total).sum();
        let process = if on_cpus > 0 { self.needs.process_bytes + GROWTH_BYTES } else { 0 };

        let mut shortfalls = Vec::from_iter(loads.iter().filter_map(|load| load.shortfall(demand.optim)));
        let need = process + self.hardware.replicas * on_cpus;
        if let Some(limit) = self.machine_bytes
            && need > limit
        {
            shortfalls.push(Shortfall { holder: "this machine".to_owned(), need, limit });
        }
        // Whether the run fits is settled by now. Under `"auto"`, blocks keep their activations in what is left.
        for load in &mut loads {
            let kept_blocks = load.activation_budget.kept_blocks(demand.size(), demand.plan);
            let with_kept = load.activation_budget.activation_bytes(demand.size(), demand.plan, kept_blocks);
            load.footprint.activations = load.footprint.activations.max(with_kept);
        }
        Estimate {
            loads,
            process,
            measures,
            shortfall: shortfalls.into_iter().max_by_key(Shortfall::missing),
            tokens: demand.work.tokens,
            depth: pipeline_depth(layout),
            plan: demand.plan,
        }
    }
}
