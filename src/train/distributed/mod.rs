//! Data parallelism: replicas that each take some of a step's rows, and sum their gradients.

mod group;
mod launcher;
mod local;
#[cfg(feature = "mpi")]
mod mpi;
mod sums;

pub use self::group::{LaunchedGroup, ProcessGroup};
pub use self::launcher::LaunchInfo;
pub use self::local::Rendezvous;
pub use self::sums::GradientSums;
use crate::error::Result;

/// Joins the other ranks, if a launcher started this process as one of several.
pub fn join() -> Result<Option<Box<dyn LaunchedGroup>>> {
    let Some(launch) = launcher::detect(|name| std::env::var(name).ok())? else { return Ok(None) };
    #[cfg(feature = "mpi")]
    return mpi::join(&launch).map(Some);
    #[cfg(not(feature = "mpi"))]
    Err(crate::error::Error::input(
        format!("{launch}, but this build has no MPI: each would train alone, into the same folder"),
        "build with `--features mpi`; on one machine, leave the launcher out and set `train.data_parallel`",
    ))
}
