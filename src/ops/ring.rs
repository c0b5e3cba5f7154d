//! GPUs that sum their gradients among themselves.

use super::{Parameter, Place};
use crate::backend::cuda::{Communicator, Gpu};
use crate::error::{Error, Result};

pub struct Ring(Box<dyn Communicator>, Place);

fn gpu_of(place: &Place) -> Result<&Gpu> {
    place.gpu().ok_or_else(|| Error::failure("not all replicas use a GPU's kernels there"))
}

impl Ring {
    /// What tells the place's card from all others; an error if it cannot join a ring.
    pub fn card_of(place: &Place) -> Result<String> {
        let gpu = gpu_of(place)?;
        gpu.require_nccl().map(|()| gpu.card().uuid.clone())
    }

    /// One member makes it, and all join with it.
    pub fn new_id(place: &Place) -> Result<Vec<u8>> {
        gpu_of(place)?.new_ring_id()
    }

    /// Waits for all members.
    pub fn join(place: &Place, id: &[u8], rank: usize, size: usize) -> Result<Self> {
        Ok(Self(gpu_of(place)?.join_ring(id, rank, size)?, place.clone()))
    }

    pub fn sum_gradients(&self, parameters: &[&Parameter]) -> Result<()> {
        parameters.iter().try_for_each(|one| self.1.expect_same("a ring", one.gradient.place()))?;
        gpu_of(&self.1)?
            .sum_in_ring(&*self.0, &parameters.iter().map(|one| one.gradient.tensor()).collect::<Vec<_>>())
    }

    /// Sums known values over `places`, and fails unless each gets the right result.
    pub fn check(places: &[Place]) -> Result<()> {
        let (id, size) = (Self::new_id(&places[0])?, places.len());
        let ramp = |factor: usize| (0..1000).map(|index| (index * factor) as f32).collect::<Vec<_>>();
        // What can fail comes first, so that no member waits for one that has left.
        let parameters = places.iter().enumerate().map(|(rank, place)| {
            let parameter = Parameter::new(place, ramp(0), [1, 1000])?;
            parameter.gradient.overwrite(&ramp(rank + 1)).map(|()| parameter)
        });
        let parameters = parameters.collect::<Result<Vec<_>>>()?;
        let sums = crate::threads::together(size, |rank| {
            let ring = Self::join(&places[rank], &id, rank, size)?;
            ring.sum_gradients(&[&parameters[rank]])?;
            parameters[rank].gradient.to_vec()
        })?;
        let is_right = sums.iter().all(|sum| *sum == ramp(size * (size + 1) / 2));
        is_right.then_some(()).ok_or_else(|| Error::failure("its sums are wrong"))
    }
}
