//! How replicas talk to each other.

use serde::Serialize;
use serde::de::DeserializeOwned;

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

    /// Every replica's value, in the order of their ranks.
    pub fn gather<T: Serialize + DeserializeOwned>(&self, own: &T) -> Result<Vec<T>> {
        let all = self.gather_bytes(&serde_json::to_vec(own).map_err(Error::failure)?)?;
        let unreadable = |_| {
            Error::failure("the ranks do not understand each other")
                .with_hint("run one version of peft on all")
        };
        all.iter().map(|bytes| serde_json::from_slice(bytes).map_err(unreadable)).collect()
    }

    /// Floats travel as their bits, since JSON has no NaN and no infinity.
    pub fn gather_floats(&self, own: &[f64]) -> Result<Vec<Vec<f64>>> {
        let bits: Vec<u64> = own.iter().map(|value| value.to_bits()).collect();
        let all = self.gather(&bits)?;
        Ok(all.into_iter().map(|bits| bits.into_iter().map(f64::from_bits).collect()).collect())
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
