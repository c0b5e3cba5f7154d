//! GPUs that sum their gradients among themselves.

use super::{Device, Parameter};
use crate::backend::cuda::{Communicator, Gpu};
use crate::error::{Error, Result};

pub struct Ring(Box<dyn Communicator>, Device);

fn gpu_of(device: &Device) -> Result<&Gpu> {
    device.gpu().ok_or_else(|| Error::failure("not all replicas use a GPU's kernels there"))
}

impl Ring {
    /// What tells the device's card from all others; an error if it cannot join a ring.
    pub fn card_of(device: &Device) -> Result<String> {
        let gpu = gpu_of(device)?;
        gpu.require_nccl().map(|()| gpu.card().uuid.clone())
    }

    /// One member makes it, and all join with it.
    pub fn new_id(device: &Device) -> Result<Vec<u8>> {
        gpu_of(device)?.new_ring_id()
    }

    /// Waits for all members.
    pub fn join(device: &Device, id: &[u8], rank: usize, size: usize) -> Result<Self> {
        Ok(Self(gpu_of(device)?.join_ring(id, rank, size)?, device.clone()))
    }

    pub fn sum_gradients(&self, parameters: &[&Parameter]) -> Result<()> {
        parameters.iter().try_for_each(|one| self.1.expect_same("a ring", one.gradient.device()))?;
        gpu_of(&self.1)?
            .sum_in_ring(&*self.0, &parameters.iter().map(|one| one.gradient.tensor()).collect::<Vec<_>>())
    }

    /// Sums known values over `devices`, and fails unless each gets the right result.
    pub fn check(devices: &[Device]) -> Result<()> {
        let (id, size) = (Self::new_id(&devices[0])?, devices.len());
        let ramp = |factor: usize| (0..1000).map(|index| (index * factor) as f32).collect::<Vec<_>>();
        // What can fail comes first, so that no member waits for one that has left.
        let parameters = devices.iter().enumerate().map(|(rank, device)| {
            let parameter = Parameter::new(device, ramp(0), [1, 1000])?;
            parameter.gradient.overwrite(&ramp(rank + 1)).map(|()| parameter)
        });
        let parameters = parameters.collect::<Result<Vec<_>>>()?;
        let sums = crate::threads::together(size, |rank| {
            let ring = Self::join(&devices[rank], &id, rank, size)?;
            ring.sum_gradients(&[&parameters[rank]])?;
            parameters[rank].gradient.to_vec()
        })?;
        let is_right = sums.iter().all(|sum| *sum == ramp(size * (size + 1) / 2));
        is_right.then_some(()).ok_or_else(|| Error::failure("its sums are wrong"))
    }
}
