//! `peft report`

use std::path::PathBuf;

use clap::Args;

use super::console::print;
use crate::error::Result;
use crate::report;

/// Several runs have no one folder, so their page goes into the current one.
const COMPARISON_FILE: &str = "comparison.html";

#[derive(Args)]
pub struct ReportArgs {
    /// A run, a sweep, a checkpoint or a PEFT adapter; several are compared on one page
    #[arg(value_name = "DIR", required = true)]
    folders: Vec<PathBuf>,
    /// The page to write [default: DIR/report.html, or comparison.html for several]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn run(ReportArgs { folders, output }: &ReportArgs) -> Result<()> {
    let path = if let ([folder], None) = (&folders[..], output) {
        report::write(folder)?
    } else {
        let output = output.clone().unwrap_or(COMPARISON_FILE.into());
        report::write_to(folders, &output)?;
        output
    };
    print(format_args!("{}\n", path.display()))
}
