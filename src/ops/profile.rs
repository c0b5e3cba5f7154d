//! Where a device's time goes.

use std::sync::{MutexGuard, PoisonError};
use std::time::Instant;

use super::{Backend, Device};
use peft_kernels::cpu::matmul;

/// No work of one kind runs inside that of another, so their times add up.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Work {
    /// Products with the base's weights, and the adapters' terms that are summed with them.
    Frozen,
    Adapters,
    Attention,
    Head,
    /// Norms, rotations, activations, sums and dropout.
    Rows,
    Optimizer,
}

impl Work {
    pub const ALL: [Self; 6] =
        [Self::Frozen, Self::Adapters, Self::Attention, Self::Head, Self::Rows, Self::Optimizer];
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Spent {
    pub seconds: f64,
    /// The multiplications and additions of matrix products.
    pub operations: f64,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Profile([Spent; Work::ALL.len()]);

impl Profile {
    pub fn of(&self, work: Work) -> Spent {
        self.0[work as usize]
    }

    pub fn add(&mut self, work: Work, more: Spent) {
        self.0[work as usize].seconds += more.seconds;
        self.0[work as usize].operations += more.operations;
    }
}

/// Enters the time until it is dropped in a device's profile.
pub(super) struct Timer<'a> {
    device: &'a Device,
    work: Work,
    operations: usize,
    began: Instant,
}

impl Drop for Timer<'_> {
    fn drop(&mut self) {
        // A GPU has only queued the work. If it has failed, its next use says so.
        self.device.candle().synchronize().ok();
        let spent = Spent { seconds: self.began.elapsed().as_secs_f64(), operations: self.operations as f64 };
        self.device.profile_in_use().iter_mut().for_each(|profile| profile.add(self.work, spent));
    }
}

impl Device {
    fn profile_in_use(&self) -> MutexGuard<'_, Option<Profile>> {
        self.profile().lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns what was spent since the last call. Nothing is timed before the first.
    pub fn take_profile(&self) -> Profile {
        self.profile_in_use().replace(Profile::default()).unwrap_or_default()
    }

    pub(super) fn time(&self, work: Work, operations: usize) -> Option<Timer<'_>> {
        let is_on = self.profile_in_use().is_some();
        is_on.then(|| Timer { device: self, work, operations, began: Instant::now() })
    }

    /// The operations a second that a CPU's product kernel reaches on operands in the nearest cache.
    pub fn measure_peak(&self) -> Option<f64> {
        let &Backend::Cpu { isa, integers } = self.backend() else { return None };
        Some(self.run(|| matmul::measure_peak(isa, integers)))
    }
}
