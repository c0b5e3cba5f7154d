//! The devices that a plan is for: one replica's, and the number of replicas.

use candle_core::DType;

use crate::adapter::Adapter;
use crate::config::{Bytes, ComputeDtype, DeviceMap, DeviceName, Replicas};
use crate::error::{Error, Result};
use crate::placement::Candidate;
use crate::placement::{Layout, devices};
use crate::train::Job;

const MAX_GPUS: usize = 256;
/// What a GPU's driver and its context take of the memory that is printed on the box.
const CONTEXT_BYTES: usize = 768 << 20;

/// The memory of each GPU of another machine.
pub struct Gpus(Vec<usize>);

impl Gpus {
    pub fn parse(text: &str) -> Result<Self> {
        let group = |group: &str| {
            let (count, memory) = group.split_once(['x', 'X', '×', '*']).unwrap_or(("1", group));
            let count = count.trim().parse().ok().filter(|count| (1..=MAX_GPUS).contains(count))?;
            // A number with no unit would be bytes, and is never meant so.
            let Bytes(bytes) = serde_json::from_value(memory.into())
                .ok()
                .filter(|_| memory.contains(char::is_alphabetic))?;
            Some(vec![bytes; count])
        };
        let memories = text.split(',').map(group).collect::<Option<Vec<_>>>().map(|groups| groups.concat());
        memories.filter(|memories| memories.len() <= MAX_GPUS).map(Self).ok_or_else(|| {
            let hint = format!("give up to {MAX_GPUS} GPUs and their memory, such as 2x24GiB or 24GiB,12GiB");
            Error::input(format!("`--gpus {text}` is not a list of GPUs"), hint)
        })
    }
}

/// Places the job, unless `auto` finds no layout that fits.
pub(super) fn here(job: &mut Job, outline: &Adapter) -> Result<(Vec<Candidate>, usize)> {
    match job.place(outline, None) {
        Ok(placements) => {
            let (devices, replicas) = (placements[0].candidates(), placements.len());
            job.settle_on(placements, replicas);
            Ok((devices, replicas))
        }
        Err(error) if error.is_out_of_memory() => {
            let open =
                |name| devices::open(&job.recipe, [name; 2], 1).map(|device| Candidate::of(name, &device));
            let all = devices::usable(&job.recipe).into_iter().map(open).collect::<Result<_>>()?;
            share_out(job, outline, all)
        }
        Err(error) => Err(error),
    }
}

pub(super) fn elsewhere(
    job: &mut Job,
    outline: &Adapter,
    Gpus(memories): &Gpus,
) -> Result<(Vec<Candidate>, usize)> {
    let (limits, is_f32) = (&job.recipe.model.max_memory, job.recipe.compute_dtype().1 == ComputeDtype::F32);
    let gpu = |(index, memory): (usize, &usize)| {
        let (name, free) =
            (DeviceName::Cuda(index), memory.saturating_sub(CONTEXT_BYTES + devices::RESERVED_BYTES));
        let limit = limits.get(&name).map_or(free, |allowed| free.min(allowed.0)).max(1);
        Candidate { name, limit, on_gpu_as: Some(if is_f32 { DType::F32 } else { DType::BF16 }) }
    };
    let cpu = |name| Candidate {
        name,
        limit: limits.get(&name).map_or(usize::MAX, |bytes| bytes.0),
        on_gpu_as: None,
    };
    let gpus: Vec<_> = memories.iter().enumerate().map(gpu).collect();
    let named = match &job.recipe.model.device_map {
        DeviceMap::Auto => {
            let cpus = limits.keys().filter(|name| !name.is_gpu()).map(|name| cpu(*name));
            let allowed = gpus
                .into_iter()
                .filter(|gpu| limits.keys().all(|name| !name.is_gpu()) || limits.contains_key(&gpu.name));
            let all: Vec<_> = allowed.chain(cpus).collect();
            if !all.iter().any(|device| device.name.is_gpu()) {
                return Err(job.recipe.error(
                    "model.max_memory",
                    "names none of the GPUs of `--gpus`",
                    "remove it, or add \"cuda:0\"",
                ));
            }
            return share_out(job, outline, all);
        }
        DeviceMap::One(name) => vec![*name],
        DeviceMap::Table(table) => Layout::from_table(table, job.base.architecture.blocks)
            .map_err(|error| error.at(job.recipe.place_of("model.device_map")))?
            .devices(),
    };
    let replicas = job.recipe.train.data_parallel.0.unwrap_or(1);
    let indices = || named.iter().filter(|name| name.is_gpu()).map(|name| name.index());
    let needed =
        indices().min().zip(indices().max()).map(|(first, last)| first + (last + 1 - first) * replicas);
    if needed.is_none_or(|needed| needed > gpus.len()) {
        let cause = format!("needs {} GPUs, but `--gpus` has {}", needed.unwrap_or(0), gpus.len());
        return Err(job.recipe.error("model.device_map", cause, "add `--set model.device_map=auto`"));
    }
    let devices =
        named.iter().map(|name| if name.is_gpu() { gpus[name.index()] } else { cpu(*name) }).collect();
    job.recipe.train.data_parallel = Replicas(Some(replicas));
    Ok((devices, replicas))
}

/// As `auto` does: a replica on each GPU if the first one holds the model.
fn share_out(job: &mut Job, outline: &Adapter, all: Vec<Candidate>) -> Result<(Vec<Candidate>, usize)> {
    let (gpus, cpus): (Vec<_>, Vec<_>) = all.into_iter().partition(|device| device.name.is_gpu());
    let fits_on_one = !gpus.is_empty() && job.base.balance(&gpus[..1], job.workload(outline)).is_some();
    let replicas = job.recipe.train.data_parallel.0.unwrap_or(if fits_on_one { gpus.len() } else { 1 });
    if (1..replicas).contains(&gpus.len()) {
        let cause = format!("asks for {replicas} replicas, but there are {} GPUs", gpus.len());
        return Err(job.recipe.error("train.data_parallel", cause, "lower it"));
    }
    job.recipe.train.data_parallel = Replicas(Some(replicas));
    // The replica with the least memory decides.
    let shares = gpus.chunks_exact((gpus.len() / replicas).max(1)).take(replicas);
    let poorest = shares.min_by_key(|share| share.iter().map(|gpu| gpu.limit as u128).sum::<u128>());
    Ok(([poorest.unwrap_or_default(), &cpus].concat(), replicas))
}
