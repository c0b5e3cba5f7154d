//! `peft sweep`

use std::process::ExitCode;

use clap::Args;

use crate::error::{Error, Result};

#[derive(Args)]
pub struct SweepArgs {}

pub fn run(_: &SweepArgs) -> Result<ExitCode> {
    Err(Error::input("`peft sweep` is not built yet", "use `peft train`"))
}
