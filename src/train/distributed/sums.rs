//! Sums the adapters' gradients over the replicas: by NCCL between GPUs, else through host memory.

use super::group::ProcessGroup;
use crate::adapter::Adapter;
use crate::error::Result;
use crate::ops::{Device, Parameter, Ring};

pub struct GradientSums<'a> {
    group: &'a dyn ProcessGroup,
    by_ring: Vec<(Ring, Vec<&'a Parameter>)>,
    by_host: Vec<&'a Parameter>,
}

impl<'a> GradientSums<'a> {
    /// The n-th devices of all replicas form a ring, if they are distinct GPUs with the same parameters.
    pub fn new(group: &'a dyn ProcessGroup, adapter: &'a Adapter) -> Result<Self> {
        let mut sums = Self { group, by_ring: Vec::new(), by_host: Vec::new() };
        if group.size() == 1 {
            return Ok(sums);
        }
        let groups = adapter.parameters_by_device();
        let outline = |(device, parameters): &(&Device, Vec<(String, &Parameter)>)| {
            let names: String = parameters.iter().map(|(name, _)| name.as_str()).collect();
            (
                xxhash_rust::xxh3::xxh3_64(names.as_bytes()),
                Ring::card_of(device).map_err(|error| error.cause().to_owned()),
            )
        };
        let outlines = group.gather(&groups.iter().map(outline).collect::<Vec<_>>())?;
        let mut ringed = Vec::new();
        for (index, (device, parameters)) in groups.into_iter().enumerate() {
            let cards = outlines.iter().map(|replica| match replica.get(index) {
                Some((names, card)) if *names == outlines[group.rank()][index].0 => card.clone(),
                _ => Err("the replicas have different maps".to_owned()),
            });
            let refusal = match cards.collect::<Result<std::collections::BTreeSet<String>, String>>() {
                Ok(cards) if cards.len() == group.size() => None,
                Ok(_) => Some("some replicas share a GPU".to_owned()),
                Err(cause) => Some(cause),
            };
            let Some(refusal) = refusal else {
                let id = if group.is_leader() { Ring::new_id(device)? } else { Vec::new() };
                let ring = Ring::join(device, &group.gather_bytes(&id)?[0], group.rank(), group.size())?;
                ringed.extend(parameters.iter().map(|(name, _)| name.clone()));
                sums.by_ring.push((ring, parameters.into_iter().map(|(_, parameter)| parameter).collect()));
                continue;
            };
            if device.is_gpu() && group.is_leader() {
                tracing::warn!(
                    "the gradients on {} are summed through host memory, which is slower: {refusal}",
                    device.name()
                );
            }
        }
        // In the adapter's own order, which is the same under any map.
        sums.by_host = adapter
            .parameters()
            .into_iter()
            .filter(|(name, _)| !ringed.contains(name))
            .map(|(_, one)| one)
            .collect();
        Ok(sums)
    }

    pub fn sum(&self) -> Result<()> {
        self.by_ring.iter().try_for_each(|(ring, parameters)| ring.sum_gradients(parameters))?;
        if self.by_host.is_empty() {
            return Ok(());
        }
        let mut all = Vec::with_capacity(self.by_host.iter().map(|parameter| parameter.len()).sum());
        self.by_host
            .iter()
            .try_for_each(|parameter| parameter.gradient.to_vec().map(|values| all.extend(values)))?;
        self.group.sum(&mut all)?;
        let mut rest = &all[..];
        self.by_host
            .iter()
            .try_for_each(|one| one.gradient.overwrite(rest.split_off(..one.len()).unwrap_or_default()))
    }
}
