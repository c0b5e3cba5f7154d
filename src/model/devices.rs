//! Opens the devices that a recipe names, with the kernels, the type and the memory that it asks for.

use candle_core::DType;

use crate::config::{ComputeDtype, DeviceMap, DeviceName, Kernels, Recipe};
use crate::error::Result;
use crate::kernels::cuda::{self, Gpu};
use crate::ops::{Form, Place};

/// Left free on a GPU for what the account does not see: cuBLAS's workspace, code, and gaps between buffers.
const RESERVED_BYTES: usize = 512 << 20;

/// The device of `model.device_map`; for `auto`, the first GPU if there is one.
pub fn choose(recipe: &Recipe) -> DeviceName {
    match (&recipe.model.device_map, cuda::count()) {
        (DeviceMap::One(name), _) => *name,
        (DeviceMap::Auto, Ok(1..)) => DeviceName::Cuda(0),
        (DeviceMap::Auto, Err(error)) if cuda::IS_BUILT || cuda::survey::has_nvidia_card() => {
            tracing::warn!("the CPU is used, and no GPU: {error}");
            DeviceName::Cpu(0)
        }
        (DeviceMap::Auto, _) => DeviceName::Cpu(0),
    }
}

pub fn open(recipe: &Recipe, name: DeviceName) -> Result<Place> {
    let place = match name {
        DeviceName::Cpu(index) => open_cpu(recipe, index)?,
        DeviceName::Cuda(index) => open_gpu(recipe, index)?,
    };
    let available = place.card().map(|card| card.free_bytes.saturating_sub(RESERVED_BYTES));
    let allowed = recipe.model.max_memory.get(&name).map(|bytes| bytes.0);
    available.into_iter().chain(allowed).min().into_iter().for_each(|limit| place.limit_to(limit));
    Ok(place)
}

fn storage_type(asked: ComputeDtype) -> Option<DType> {
    match asked {
        ComputeDtype::Auto => None,
        ComputeDtype::F32 => Some(DType::F32),
        ComputeDtype::Bf16 => Some(DType::BF16),
        ComputeDtype::F16 => Some(DType::F16),
    }
}

fn open_cpu(recipe: &Recipe, index: usize) -> Result<Place> {
    let (key, asked) = recipe.compute_dtype();
    if recipe.model.kernels == Kernels::Portable {
        return Place::cpu(index, None, Form::Portable, storage_type(asked).unwrap_or(DType::F32));
    }
    let place = Place::cpu(index, None, Form::fused(asked == ComputeDtype::F32), DType::F32)?;
    if let ComputeDtype::Bf16 | ComputeDtype::F16 = asked {
        let (setting, kernels) = (recipe.place_of(key), place.kernels());
        tracing::warn!(
            "{setting} is for GPUs; {} uses {kernels}, which are faster there and more exact",
            place.name()
        );
    }
    Ok(place)
}

fn open_gpu(recipe: &Recipe, index: usize) -> Result<Place> {
    let absent = |cause: String, hint: &str| {
        recipe.error("model.device_map", format!("names cuda:{index}, but {cause}"), hint)
    };
    match cuda::count() {
        Ok(count) if index < count => {}
        Ok(count) => {
            return Err(absent(format!("this machine has {count} GPUs"), "`peft doctor` lists the devices"));
        }
        Err(error) => {
            let hint = format!("set it to \"cpu\", or {}", error.hint().unwrap_or("run `peft doctor`"));
            return Err(absent(error.cause().to_owned(), &hint));
        }
    }
    let (gpu, (key, asked)) = (Gpu::open(index)?, recipe.compute_dtype());
    if asked == ComputeDtype::Bf16 && !gpu.has_bf16() {
        let cause = format!("asks for bf16, which cuda:{index}, {}, does not have", gpu.card().name);
        return Err(recipe.error(key, cause, "remove it: f16 with loss scaling is then used"));
    }
    let fastest = if gpu.has_bf16() { DType::BF16 } else { DType::F16 };
    Place::cuda(index, gpu, recipe.model.kernels == Kernels::Fused, storage_type(asked).unwrap_or(fastest))
}
