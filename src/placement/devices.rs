//! Opens the devices that a recipe names, with the kernels, the type and the memory that it asks for.

use std::sync::Once;

use candle_core::DType;

use crate::backend::cuda::{self, Gpu};
use crate::config::{ComputeDtype, DeviceMap, DeviceName, Kernels, Recipe};
use crate::error::Result;
use crate::ops::{Backend, Device};

/// Left free on a GPU for what the account does not see: cuBLAS's workspace, code, and gaps between buffers.
pub const RESERVED_BYTES: usize = 512 << 20;

/// The devices that `auto` chooses among, GPUs first: those of `model.max_memory`, else all GPUs, else the CPU.
pub fn usable(recipe: &Recipe) -> Vec<DeviceName> {
    if !recipe.model.max_memory.is_empty() {
        return recipe.model.max_memory.keys().copied().collect();
    }
    match cuda::count() {
        Ok(count @ 1..) => return (0..count).map(DeviceName::Cuda).collect(),
        Err(error) if cuda::IS_BUILT || cuda::survey::has_nvidia_card() => {
            static ONCE: Once = Once::new();
            ONCE.call_once(|| tracing::warn!("the CPU is used, and no GPU: {error}"));
        }
        _ => {}
    }
    vec![DeviceName::Cpu(0)]
}

/// `like` is the first replica's device in the same role, whose limit applies where `name` has none.
/// A CPU device takes one of `sharers` equal shares of the process's threads.
pub fn open(recipe: &Recipe, [name, like]: [DeviceName; 2], sharers: usize) -> Result<Device> {
    let device = match name {
        DeviceName::Cpu(index) => {
            open_cpu(recipe, index, (rayon::current_num_threads() / sharers.max(1)).max(1))?
        }
        DeviceName::Cuda(index) => open_gpu(recipe, index)?,
    };
    let (limits, available) =
        (&recipe.model.max_memory, device.card().map(|card| card.free_bytes.saturating_sub(RESERVED_BYTES)));
    let allowed = limits.get(&name).or(limits.get(&like)).map(|bytes| bytes.0);
    available.into_iter().chain(allowed).min().into_iter().for_each(|limit| device.limit_to(limit));
    Ok(device)
}

fn storage_type(asked: ComputeDtype) -> Option<DType> {
    match asked {
        ComputeDtype::Auto => None,
        ComputeDtype::F32 => Some(DType::F32),
        ComputeDtype::Bf16 => Some(DType::BF16),
        ComputeDtype::F16 => Some(DType::F16),
    }
}

fn open_cpu(recipe: &Recipe, index: usize, threads: usize) -> Result<Device> {
    let (_, asked) = recipe.compute_dtype();
    match recipe.model.kernels {
        Kernels::Portable => {
            Device::cpu(index, Some(threads), Backend::Portable, storage_type(asked).unwrap_or(DType::F32))
        }
        Kernels::Fused => {
            Device::cpu(index, Some(threads), Backend::fused(asked == ComputeDtype::F32), DType::F32)
        }
    }
}

/// Warns of the settings that have no effect on these devices.
pub fn warn_of_unused(recipe: &Recipe, devices: &[&Device]) {
    let (key, asked) = recipe.compute_dtype();
    if let Some(device) =
        devices.iter().find(|device| storage_type(asked).is_some_and(|dtype| dtype != device.dtype()))
    {
        let (setting, name, kernels) = (recipe.place_of(key), device.name(), device.kernels());
        tracing::warn!("{setting} is for GPUs; {name} uses {kernels}, which are faster there and more exact");
    }
    let is_unused = |name: &&DeviceName| devices.iter().all(|device| device.name() != name.to_string());
    if let Some(name) =
        recipe.model.max_memory.keys().find(is_unused).filter(|_| recipe.model.device_map != DeviceMap::Auto)
    {
        tracing::warn!("{} has no effect on {name}, which is not used", recipe.place_of("model.max_memory"));
    }
    if recipe.train.activation_offloading && !devices.iter().any(|device| device.can_offload()) {
        tracing::warn!(
            "{} has no effect without a GPU's kernels",
            recipe.place_of("train.activation_offloading")
        );
    }
}

fn open_gpu(recipe: &Recipe, index: usize) -> Result<Device> {
    let absent = |cause: String, hint: &str| {
        let key =
            if recipe.model.device_map == DeviceMap::Auto { "model.max_memory" } else { "model.device_map" };
        let replicas = recipe.train.data_parallel.0.filter(|count| *count > 1);
        let for_replicas = replicas.map_or(String::new(), |count| format!(" for {count} replicas"));
        recipe.error(key, format!("needs cuda:{index}{for_replicas}, but {cause}"), hint)
    };
    match cuda::count() {
        Ok(count) if index < count => {}
        Ok(count) => {
            return Err(absent(format!("this machine has {count} GPUs"), "`peft doctor` lists the devices"));
        }
        Err(error) => {
            let hint = format!("use \"cpu\", or {}", error.hint().unwrap_or("run `peft doctor`"));
            return Err(absent(error.cause().to_owned(), &hint));
        }
    }
    let (gpu, (key, asked)) = (Gpu::open(index)?, recipe.compute_dtype());
    if asked == ComputeDtype::Bf16 && !gpu.has_bf16() {
        let cause = format!("asks for bf16, which cuda:{index}, {}, does not have", gpu.card().name);
        return Err(recipe.error(key, cause, "remove it: f16 with loss scaling is then used"));
    }
    let fastest = if gpu.has_bf16() { DType::BF16 } else { DType::F16 };
    Device::cuda(index, gpu, recipe.model.kernels == Kernels::Fused, storage_type(asked).unwrap_or(fastest))
}
