//! `peft combine`

use std::path::PathBuf;

use clap::Args;

use crate::error::{Error, Result};

#[derive(Args)]
pub struct CombineArgs {
    /// Runs, checkpoints or PEFT adapters of one base
    #[arg(long, value_name = "DIR", required = true, num_args = 1..)]
    from: Vec<PathBuf>,
}

pub fn run(_arguments: &CombineArgs) -> Result<()> {
    Err(Error::input("`peft combine` is not built yet", "use PEFT's `add_weighted_adapter`"))
}
