//! `peft import`

use std::path::PathBuf;

use clap::Args;

use crate::error::{Error, Result};

#[derive(Args)]
pub struct ImportArgs {
    /// The other trainer's YAML file
    file: PathBuf,
    /// The recipe to create
    #[arg(long, value_name = "FILE", default_value = "lora.toml")]
    output: PathBuf,
}

pub fn run(_arguments: &ImportArgs) -> Result<()> {
    Err(Error::input("`peft import` is not built yet", "write the recipe by hand"))
}
