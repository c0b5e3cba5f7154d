//! `peft push`

use std::path::PathBuf;

use clap::Args;

use crate::error::{Error, Result};

#[derive(Args)]
pub struct PushArgs {
    /// A run, a checkpoint, a PEFT adapter or a merged model
    #[arg(long, value_name = "DIR")]
    from: PathBuf,
}

pub fn run(_arguments: &PushArgs) -> Result<()> {
    Err(Error::input("`peft push` is not built yet", "use `hf upload`"))
}
