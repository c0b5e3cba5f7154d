//! Sums the adapters' gradients over the replicas: in a ring of GPUs where there is one, else through host memory.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::group::ProcessGroup;
use crate::adapter::Adapter;
use crate::error::Result;
use crate::ops::{Device, Parameter, Ring};

pub struct GradientSums<'a> {
    group: &'a dyn ProcessGroup,
    by_ring: Vec<(Ring, Vec<&'a Parameter>)>,
    by_host: Vec<&'a Parameter>,
}

/// What a replica tells the others about one of its devices.
#[derive(Serialize, Deserialize)]
struct DeviceOutline {
    /// A hash of the names of the parameters there.
    parameters: u64,
    /// The GPU's identity, or why the device cannot join a ring.
    gpu: Result<String, String>,
}

impl DeviceOutline {
    fn of(device: &Device, parameters: &[(String, &Parameter)]) -> Self {
        let names: String = parameters.iter().map(|(name, _)| name.as_str()).collect();
        Self {
            parameters: xxhash_rust::xxh3::xxh3_64(names.as_bytes()),
            gpu: Ring::gpu_id(device).map_err(|error| error.cause().to_owned()),
        }
    }
}

/// Devices number `index` of all replicas form a ring if they are distinct GPUs with the same parameters. The
/// error says why they do not.
fn check_ring(replicas: &[Vec<DeviceOutline>], index: usize, own: &DeviceOutline) -> Result<(), String> {
    let mut gpus = BTreeSet::new();
    for devices in replicas {
        let Some(device) = devices.get(index).filter(|device| device.parameters == own.parameters) else {
            return Err("the replicas have different maps".to_owned());
        };
        gpus.insert(device.gpu.clone()?);
    }
    if gpus.len() < replicas.len() {
        return Err("some replicas share a GPU".to_owned());
    }
    Ok(())
}

/// The inner error says why some replica could not join. All replicas then agree to do without the ring.
fn join_ring(group: &dyn ProcessGroup, device: &Device) -> Result<Result<Ring, String>> {
    let own_id = if group.is_leader() { Ring::new_id(device)? } else { Vec::new() };
    let id = &group.gather_bytes(&own_id)?[0];
    let ring = Ring::join(device, id, group.rank(), group.size()).map_err(|error| error.to_string());
    let failures = group.gather(&ring.as_ref().err().cloned())?;
    Ok(failures.into_iter().flatten().next().map_or(ring, Err))
}

impl<'a> GradientSums<'a> {
    pub fn new(group: &'a dyn ProcessGroup, adapter: &'a Adapter) -> Result<Self> {
        let mut sums = Self { group, by_ring: Vec::new(), by_host: Vec::new() };
        if group.size() == 1 {
            return Ok(sums);
        }
        let by_device = adapter.parameters_by_device();
        let outlines: Vec<_> =
            by_device.iter().map(|(device, parameters)| DeviceOutline::of(device, parameters)).collect();
        let replicas = group.gather(&outlines)?;

        let mut in_rings = BTreeSet::new();
        for (index, (device, parameters)) in by_device.into_iter().enumerate() {
            let ring = match check_ring(&replicas, index, &outlines[index]) {
                Ok(()) => join_ring(group, device)?,
                Err(cause) => Err(cause),
            };
            let ring = match ring {
                Ok(ring) => ring,
                Err(cause) => {
                    if device.is_gpu() && group.is_leader() {
                        let name = device.name();
                        tracing::warn!(
                            "the gradients on {name} are summed through host memory, which is slower: {cause}"
                        );
                    }
                    continue;
                }
            };
            let (names, parameters): (Vec<_>, Vec<_>) = parameters.into_iter().unzip();
            in_rings.extend(names);
            sums.by_ring.push((ring, parameters));
        }
        // The rest are summed in the adapter's own order, which is the same under any map.
        let others = adapter.parameters().into_iter().filter(|(name, _)| !in_rings.contains(name));
        sums.by_host = others.map(|(_, parameter)| parameter).collect();
        Ok(sums)
    }

    pub fn sum(&self) -> Result<()> {
        for (ring, parameters) in &self.by_ring {
            ring.sum_gradients(parameters)?;
        }
        if self.by_host.is_empty() {
            return Ok(());
        }
        let mut all = Vec::with_capacity(self.by_host.iter().map(|parameter| parameter.len()).sum());
        for parameter in &self.by_host {
            all.extend(parameter.gradient.to_vec()?);
        }
        self.group.sum(&mut all)?;
        let mut start = 0;
        for parameter in &self.by_host {
            parameter.gradient.overwrite(&all[start..][..parameter.len()])?;
            start += parameter.len();
        }
        Ok(())
    }
}
