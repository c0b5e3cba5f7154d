//! Data parallelism: replicas that each take some of a step's rows, and sum their gradients.

mod launcher;
mod local;
#[cfg(feature = "mpi")]
mod mpi;
mod sums;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::launcher::LaunchInfo;
pub use self::local::Rendezvous;
pub use self::sums::GradientSums;
use super::task::MetricSums;
use crate::error::{Error, Result};
use crate::placement::LocalRank;

/// One replica's link to the others. All of them must make the same calls in the same order.
pub trait ProcessGroup: Sync {
    fn rank(&self) -> usize;
    fn size(&self) -> usize;
    /// Replaces `values` by their sum over the replicas, the same to the bit on each.
    fn sum(&self, values: &mut [f32]) -> Result<()>;
    /// Every replica's bytes, in the order of their ranks.
    fn gather_bytes(&self, own: &[u8]) -> Result<Vec<Vec<u8>>>;
}

impl dyn ProcessGroup + '_ {
    /// The leader alone writes files and reports progress.
    pub fn is_leader(&self) -> bool {
        self.rank() == 0
    }

    pub fn gather<T: Serialize + DeserializeOwned>(&self, own: &T) -> Result<Vec<T>> {
        let all = self.gather_bytes(&serde_json::to_vec(own).map_err(Error::failure)?)?;
        let unreadable = |_| {
            Error::failure("the ranks do not understand each other")
                .with_hint("run one version of peft on all")
        };
        all.iter().map(|bytes| serde_json::from_slice(bytes).map_err(unreadable)).collect()
    }

    /// In the order of the ranks. NaN and infinities carry over.
    pub fn total(&self, own: &MetricSums) -> Result<MetricSums> {
        let (all, mut total) =
            (self.gather(&own.0.iter().map(|sum| sum.to_bits()).collect::<Vec<_>>())?, MetricSums::default());
        all.into_iter().for_each(|sums| total.add(sums.into_iter().map(f64::from_bits)));
        Ok(total)
    }
}

/// The processes that a launcher such as `mpirun` started.
pub trait LaunchedGroup: ProcessGroup {
    fn local_rank(&self) -> LocalRank;
    /// Ends in good order; every rank must call it.
    fn finish(self: Box<Self>);
    /// Ends all ranks at once.
    fn abort(&self, status: u8) -> !;
}

/// Joins the other ranks, if a launcher started this process as one of several.
pub fn join() -> Result<Option<Box<dyn LaunchedGroup>>> {
    let Some(launch) = launcher::detect(|name| std::env::var(name).ok())? else { return Ok(None) };
    #[cfg(feature = "mpi")]
    return mpi::join(&launch).map(Some);
    #[cfg(not(feature = "mpi"))]
    Err(Error::input(
        format!("{launch}, but this build has no MPI: each would train alone, into the same folder"),
        "build with `--features mpi`; on one machine, leave the launcher out and set `train.data_parallel`",
    ))
}
