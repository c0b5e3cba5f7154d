//! `peft report`

use std::path::PathBuf;

use clap::Args;

use super::console::print;
use crate::error::Result;

#[derive(Args)]
pub struct ReportArgs {
    /// A run, a sweep, a checkpoint or a PEFT adapter
    dir: PathBuf,
}

pub fn run(arguments: &ReportArgs) -> Result<()> {
    print(format_args!("{}\n", crate::report::write(&arguments.dir)?.display()))
}
