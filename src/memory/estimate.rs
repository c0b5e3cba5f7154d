//! The memory that a run will take on each device, from its config and its data alone.

use serde::Serialize;

use super::host;
use super::remedies::Change;
pub use super::remedies::Remedies;
use crate::adapter::{Adapter, Settings};
use crate::config::{Bytes, DeviceMap, DeviceName, Lora, Optim};
use crate::data::{JOIN_TOKENS, micro_batches};
use crate::error::{Error, Result};
use crate::model::probe::Size;
use crate::model::{Checkpointing, Footprint, Workload};
use crate::placement::Candidate;
use crate::placement::{Layout, describe_all};
use crate::train::Job;

/// The estimate's error. `peft train` tries a run that is over its limit by less.
const MARGIN_PERCENT: usize = 10;
/// The process grows by its threads' panels and stacks, and by the code that training touches.
const GROWTH_BYTES: usize = 16 << 20;

/// One device of a replica.
#[derive(Debug, Clone, Serialize)]
pub struct Load {
    pub device: DeviceName,
    /// In the words of a device map.
    pub holds: String,
    /// Numbered as in a [`Layout`].
    #[serde(skip)]
    pub parts: Vec<usize>,
    #[serde(flatten)]
    pub footprint: Footprint,
    /// On a CPU: the kernels' scratch space, and the allocator's gaps.
    pub scratch: usize,
    /// What the device's account may reach.
    pub limit: Option<usize>,
}

impl Load {
    pub fn total(&self) -> usize {
        self.footprint.total() + self.scratch
    }
}

pub struct Shortfall {
    /// A device, or the machine.
    pub holder: String,
    pub need: usize,
    pub limit: usize,
}

impl std::fmt::Display for Shortfall {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [need, limit, missing] = [self.need, self.limit, self.need - self.limit].map(Bytes);
        write!(f, "{} has {limit}, and the run needs about {need}: {missing} is missing", self.holder)
    }
}

pub struct Estimate {
    pub loads: Vec<Load>,
    /// The program, the tokenizer and the data, where a CPU trains.
    pub process: usize,
    /// What the run will do by itself to stay within the devices' limits.
    pub measures: Vec<String>,
    pub shortfall: Option<Shortfall>,
    /// The most tokens of a micro-batch.
    pub tokens: usize,
}

/// What decides a run's memory, and can be changed.
#[derive(Clone, Copy)]
struct Demand<'a> {
    work: Workload<'a>,
    keep: Checkpointing,
    optim: Optim,
    longest_row: usize,
    /// Those of a GPU.
    is_paged_out: bool,
    is_pipelined: bool,
}

impl Demand<'_> {
    fn cap_tokens(&mut self, tokens: usize) {
        let tokens = tokens.min(self.work.tokens);
        self.work.outputs = (self.work.outputs * tokens).div_ceil(self.work.tokens.max(1));
        (self.work.tokens, self.longest_row) = (tokens, self.longest_row.min(tokens));
    }
}

#[derive(Clone)]
pub struct Budget<'a> {
    pub job: &'a Job,
    outline: &'a Adapter,
    /// Those that one replica may use.
    devices: Vec<Candidate>,
    /// The replicas that this process runs.
    replicas: usize,
    largest: Size,
    largest_evaluation: usize,
    resident: usize,
    /// The machine's, where no limit on a CPU device stands in for it.
    memory: Option<usize>,
}

impl<'a> Budget<'a> {
    pub fn new(job: &'a Job, outline: &'a Adapter, devices: Vec<Candidate>, replicas: usize) -> Self {
        let (examples, size) = (&job.eval.examples, job.recipe.train.per_device_eval_batch_size);
        let rows = Vec::from_iter(0..examples.len());
        let evaluations =
            micro_batches(examples, &rows, size, None).into_iter().map(|rows| examples.token_count(rows));
        let is_unlimited = !are_all_limited(&devices);
        Self {
            largest: job.largest_batch(devices.len()),
            largest_evaluation: evaluations.max().unwrap_or(0),
            resident: host::resident_bytes().unwrap_or(0),
            memory: host::memory_bytes().filter(|_| is_unlimited),
            job,
            outline,
            devices,
            replicas,
        }
    }

    /// With less memory by the estimate's error: what fits that is safe to recommend.
    pub fn cautious(&self) -> Self {
        let less =
            |limit: usize| if limit == usize::MAX { limit } else { limit - limit / 100 * MARGIN_PERCENT };
        let devices =
            self.devices.iter().map(|device| Candidate { limit: less(device.limit), ..*device }).collect();
        Self { devices, memory: self.memory.map(less), ..self.clone() }
    }

    /// Whether the run splits its micro-batches by itself, as it does within a device's limit.
    pub fn splits_itself(&self) -> bool {
        are_all_limited(&self.devices)
    }

    pub fn longest_side(&self) -> usize {
        let (examples, limit) = (&self.job.train.examples, self.job.recipe.data.length_limit());
        examples.longest().min(limit)
    }

    /// After `changes`, and after the measures that a run takes by itself, in their order.
    pub fn estimate_after(&self, changes: &[Change]) -> Result<Estimate> {
        let rank =
            changes.iter().find_map(|change| if let Change::Rank(r) = change { Some(*r) } else { None });
        let lower = |r| {
            let settings = Settings::from_recipe(&Lora { r, ..self.job.recipe.lora.clone() });
            Adapter::blank(settings, &self.job.base.architecture.modules())
        };
        let lower = rank.map(lower).transpose()?;
        let (mut demand, mut measures) =
            (self.demand(lower.as_ref().unwrap_or(self.outline), changes), Vec::new());
        let layout = self.layout(&demand)?;
        let (has_gpu, whole) = (layout.devices().iter().any(|device| device.is_gpu()), demand.work.tokens);
        loop {
            let mut estimate = self.weigh(&layout, &demand);
            let is_over_limit = estimate.loads.iter().any(|load| self.excess(load, &demand).is_some());
            if is_over_limit && has_gpu && demand.optim.is_paged() && !demand.is_paged_out {
                demand.is_paged_out = true;
                measures.push("the optimizer's state will live in host memory".to_owned());
            } else if is_over_limit && demand.work.tokens > demand.longest_row {
                demand.cap_tokens(demand.work.tokens.div_ceil(2).max(demand.longest_row));
            } else if is_over_limit && has_gpu && demand.keep == Checkpointing::On {
                demand.keep = Checkpointing::Offloaded;
                measures.push("checkpointed activations will wait in host memory".to_owned());
            } else if is_over_limit && estimate.loads.len() > 1 && demand.is_pipelined {
                demand.is_pipelined = false;
                measures.push("fewer micro-batches will be under way at a time".to_owned());
            } else {
                let tokens = demand.work.tokens;
                measures.extend(
                    (tokens < whole).then(|| format!("micro-batches will be split at {tokens} tokens")),
                );
                estimate.measures = measures;
                return Ok(estimate);
            }
        }
    }

    pub fn estimate(&self) -> Result<Estimate> {
        self.estimate_after(&[])
    }

    fn demand<'d>(&self, adapter: &'d Adapter, changes: &[Change]) -> Demand<'d> {
        let (job, Size { tokens, outputs, rows, .. }) = (self.job, self.largest);
        let mut demand = Demand {
            work: Workload { tokens, outputs, ..job.workload(adapter) },
            keep: job.keep(),
            optim: job.recipe.train.optim,
            longest_row: job.train.examples.longest().min(tokens),
            is_paged_out: false,
            is_pipelined: true,
        };
        let (sides, mut rows) = (job.train.examples.get(0).sides().count(), rows);
        for change in changes {
            match *change {
                Change::Rows { size, .. } => rows = rows.min(size),
                Change::Checkpointing => demand.keep = Checkpointing::On,
                Change::Optim => demand.optim = Optim::PagedAdamw8bit,
                Change::Quant(quant) => demand.work.quant = quant,
                Change::Length(length) => demand.longest_row = demand.longest_row.min(sides * length),
                Change::Rank(_) => {}
            }
        }
        // A pack holds rows up to `data.max_length`.
        let unit = job.train.packs.as_ref().map_or(demand.longest_row, |packs| {
            let length =
                |change: &Change| if let Change::Length(length) = change { Some(*length) } else { None };
            changes.iter().find_map(length).unwrap_or(packs.capacity)
        });
        let rows = if job.train.packs.is_some() {
            rows.min(job.recipe.train.per_device_train_batch_size)
        } else {
            rows
        };
        demand.cap_tokens(rows.saturating_mul(unit).max(JOIN_TOKENS));
        demand
    }

    /// As a run lays the model out. Where it does not fit, the devices are all equally overfull.
    fn layout(&self, demand: &Demand) -> Result<Layout> {
        let (recipe, base) = (&self.job.recipe, &self.job.base);
        let (tokens, training) = (demand.longest_row, Some((demand.keep, demand.optim.bytes_a_weight())));
        let work = Workload { tokens, outputs: tokens, training, ..demand.work };
        let stretched = |doublings: u32| {
            let grown =
                |one: &Candidate| Candidate { limit: one.limit.saturating_mul(1 << doublings), ..*one };
            base.balance(&Vec::from_iter(self.devices.iter().map(grown)), work)
        };
        match &recipe.model.device_map {
            DeviceMap::Table(table) => Layout::from_table(table, base.architecture.blocks)
                .map_err(|error| error.at(recipe.place_of("model.device_map"))),
            _ if self.devices.len() == 1 => {
                Ok(Layout::all_on(self.devices[0].name, base.architecture.blocks))
            }
            _ => {
                (0..usize::BITS).find_map(stretched).ok_or_else(|| Error::failure("the model has no layout"))
            }
        }
    }

    fn weigh(&self, layout: &Layout, demand: &Demand) -> Estimate {
        let (base, names) = (&self.job.base, layout.devices());
        let load = |(index, name): (usize, &DeviceName)| {
            let device = self.devices.iter().find(|device| device.name == *name)?;
            let parts = Vec::from_iter((0..layout.0.len()).filter(|part| layout.0[*part] == *name));
            let state = if name.is_gpu() && demand.is_paged_out { 0 } else { demand.optim.bytes_a_weight() };
            let work = Workload { training: Some((demand.keep, state)), ..demand.work };
            let in_flight = if demand.is_pipelined { names.len() - index } else { 1 };
            let mut footprint = base.footprint(&parts, device.on_gpu_as, work, in_flight);
            let limit = Some(device.limit).filter(|limit| *limit != usize::MAX);
            if limit.is_none() {
                footprint.activations =
                    footprint.activations.max(base.inference_bytes(self.largest_evaluation));
            }
            let scratch = if name.is_gpu() { 0 } else { self.scratch(&footprint, demand) };
            let holds = describe_all(&parts, base.architecture.blocks);
            Some(Load { device: *name, holds, parts, footprint, scratch, limit })
        };
        let loads: Vec<Load> = names.iter().enumerate().filter_map(load).collect();
        let on_cpus: usize = loads.iter().filter(|load| !load.device.is_gpu()).map(Load::total).sum();
        let process = if on_cpus > 0 { self.resident + GROWTH_BYTES } else { 0 };
        let need = process + self.replicas * on_cpus;
        let of_machine = self.memory.filter(|limit| need > *limit);
        let shortfall = (loads.iter().filter_map(|load| self.excess(load, demand)))
            .chain(of_machine.map(|limit| Shortfall { holder: "this machine".to_owned(), need, limit }))
            .max_by_key(|shortfall| shortfall.need - shortfall.limit);
        Estimate { loads, process, measures: Vec::new(), shortfall, tokens: demand.work.tokens }
    }

    fn scratch(&self, footprint: &Footprint, demand: &Demand) -> usize {
        let base = &self.job.base;
        let while_training = base.inference_bytes(demand.work.tokens) / 2;
        let beside_weights = footprint.total() - footprint.weights;
        while_training.max(base.loading_bytes(demand.work.quant).saturating_sub(beside_weights))
    }

    /// A CPU's paged state lies in a file, and is not in its account.
    fn excess(&self, load: &Load, demand: &Demand) -> Option<Shortfall> {
        let is_in_file = !load.device.is_gpu() && demand.optim.is_paged();
        let need = load.footprint.total() - if is_in_file { load.footprint.optimizer } else { 0 };
        let limit = load.limit.filter(|limit| need > *limit)?;
        Some(Shortfall { holder: load.device.to_string(), need, limit })
    }
}

fn are_all_limited(devices: &[Candidate]) -> bool {
    devices.iter().all(|device| device.limit != usize::MAX)
}

impl Job {
    /// Refuses a run that clearly cannot fit. Within a device's limit and with the weights at hand, trying
    /// it tells more exactly, and costs no download.
    pub fn check_memory(&self, outline: &Adapter) -> Result<()> {
        let devices = self.placements[0].candidates();
        if are_all_limited(&devices) && self.base.has_local_weights() {
            return Ok(());
        }
        let budget = Budget::new(self, outline, devices, self.placements.len());
        let Some(shortfall) = budget.estimate()?.shortfall else { return Ok(()) };
        if shortfall.need - shortfall.limit <= shortfall.limit / 100 * MARGIN_PERCENT {
            tracing::warn!("memory may run out: {shortfall}; `peft plan` lists what would help");
            return Ok(());
        }
        Err(Error::out_of_memory(shortfall).with_hint(budget.remedies()?))
    }
}
