//! How many replicas a run has, and whose memory decides whether it fits.

use crate::config::Recipe;
use crate::model::{Base, Workload};
use crate::placement::{Candidate, Placement};

/// A device of one replica.
#[derive(Debug, Clone)]
pub struct ReplicaDevice {
    /// The device's own name. A device map names only the first replica's devices.
    pub name: String,
    /// The device's memory, under the name that the device map has for its role.
    pub role: Candidate,
}

impl From<Candidate> for ReplicaDevice {
    fn from(role: Candidate) -> Self {
        Self { name: role.name.to_string(), role }
    }
}

/// The replicas of one process. All run the same steps, so the one with the least memory stands for them.
#[derive(Debug, Clone)]
pub struct Hardware {
    pub replicas: usize,
    /// The index of the replica with the least memory.
    pub smallest: usize,
    /// The devices that this replica may use.
    pub devices: Vec<ReplicaDevice>,
}

impl Hardware {
    /// `all` has each replica's devices.
    pub fn new(all: Vec<Vec<ReplicaDevice>>) -> Self {
        let memory =
            |devices: &[ReplicaDevice]| devices.iter().map(|one| one.role.limit as u128).sum::<u128>();
        let replicas = all.len();
        let numbered = all.into_iter().enumerate();
        let (smallest, devices) = numbered.min_by_key(|(_, devices)| memory(devices)).unwrap_or_default();
        Self { replicas, smallest, devices }
    }

    pub fn of_placements(placements: &[Placement]) -> Self {
        let devices_of = |placement: &Placement| {
            let pairs = placement.devices.iter().zip(placement.candidates());
            pairs.map(|(device, role)| ReplicaDevice { name: device.name().to_owned(), role }).collect()
        };
        Self::new(placements.iter().map(devices_of).collect())
    }

    /// Whether every device has a limit, so that running out of memory is an error that a run can recover from.
    pub fn is_limited(&self) -> bool {
        self.devices.iter().all(|device| device.role.limit != usize::MAX)
    }
}

/// The replicas of `train.data_parallel`. Under `auto`, each of the `gpus` that `device_map = "auto"` chooses
/// among gets a replica if the first one holds the whole model. Otherwise there is one replica.
pub fn replica_count(
    recipe: &Recipe,
    base: &Base,
    work: Workload,
    first_gpu: Option<Candidate>,
    gpus: usize,
) -> usize {
    if let Some(count) = recipe.train.data_parallel.0 {
        return count;
    }
    let fits_on_one = first_gpu.is_some_and(|gpu| base.balance(&[gpu], work).is_some());
    if fits_on_one { gpus } else { 1 }
}
