//! GPUs that sum their gradients among themselves.

use std::sync::Arc;

use candle_core::DType;

use super::device::Device;
use super::parameter::Parameter;
use crate::backend::{Accelerator, Communicator};
use crate::error::{Error, Result};

pub struct Ring {
    device: Device,
    communicator: Box<dyn Communicator>,
}

fn gpu_of(device: &Device) -> Result<&Arc<dyn Accelerator>> {
    device.accelerator().ok_or_else(|| Error::failure("not all replicas use a GPU there"))
}

impl Ring {
    /// What tells the device's GPU from all others. It is an error if the device cannot join a ring.
    pub fn gpu_id(device: &Device) -> Result<String> {
        let gpu = gpu_of(device)?;
        gpu.collectives()?;
        Ok(gpu.info().uuid.clone())
    }

    /// One member makes the identifier, and all join with it.
    pub fn new_id(device: &Device) -> Result<Vec<u8>> {
        gpu_of(device)?.collectives()?.new_ring_id()
    }

    /// Waits for all members, and tries a sum, because a library that does not suit the GPU may fail only then.
    pub fn join(device: &Device, id: &[u8], rank: usize, size: usize) -> Result<Self> {
        let gpu = gpu_of(device)?;
        let trial = gpu.allocate([1, 1], DType::F32)?;
        gpu.clear(&trial)?;
        let communicator = gpu.collectives()?.join_ring(id, rank, size)?;
        communicator.sum(&[&trial])?;
        gpu.synchronize()?;
        Ok(Self { device: device.clone(), communicator })
    }

    /// Replaces each gradient by its sum over the ring, and waits for all members.
    pub fn sum_gradients(&self, parameters: &[&Parameter]) -> Result<()> {
        let mut buffers = Vec::new();
        for parameter in parameters {
            self.device.expect_same("a ring", parameter.gradient.device())?;
            buffers.push(parameter.gradient.buffer()?);
        }
        self.communicator.sum(&buffers)?;
        // An allocation before the sum ends could deadlock. The gradient norm is read next, so this costs no time.
        gpu_of(&self.device)?.synchronize()
    }

    /// Sums known values over `devices`, and fails unless each gets the right result.
    pub fn check(devices: &[Device]) -> Result<()> {
        const LEN: usize = 1000;
        let ramp = |slope: usize| (0..LEN).map(|index| (index * slope) as f32).collect::<Vec<_>>();
        let id = Self::new_id(&devices[0])?;
        let size = devices.len();
        // What can fail comes first, so that no member waits for one that has left.
        let mut parameters = Vec::new();
        for (rank, device) in devices.iter().enumerate() {
            let parameter = Parameter::new(device, ramp(0), [1, LEN])?;
            parameter.gradient.overwrite(&ramp(rank + 1))?;
            parameters.push(parameter);
        }
        let sums = crate::threads::together(size, |rank| {
            let ring = Self::join(&devices[rank], &id, rank, size)?;
            ring.sum_gradients(&[&parameters[rank]])?;
            parameters[rank].gradient.to_vec()
        })?;
        if sums.iter().any(|sum| *sum != ramp(size * (size + 1) / 2)) {
            return Err(Error::failure("its sums are wrong"));
        }
        Ok(())
    }
}
