//! Arguments, progress and printing.

mod args;
mod console;
mod doctor;
mod generate;
mod init;
mod inspect;
mod train;

use std::process::ExitCode;

use candle_core::DType;
use clap::Parser;

use self::args::{Cli, Command, ModelFormat, SourceArgs, WeightType};
use crate::config::{Layers, Quant, Recipe};
use crate::error::Result;
use crate::export::{self, MergeBase};
use crate::train::Existing;
use crate::train::bundle::Bundle;

/// Runs the `peft` command with this process's arguments.
///
/// The status is 0 when done, 2 for bad usage or input, 130 when a signal stopped training after a
/// checkpoint was saved, and 1 for anything else.
pub fn main() -> ExitCode {
    let command = Cli::parse().command;
    console::start_logging();
    run(command).unwrap_or_else(|error| {
        let lacks_remedy = error.is_out_of_memory() && error.hint().is_none();
        let error = if lacks_remedy {
            error.with_hint(
                "raise `model.max_memory`, free the device, or use less: a lower `lora.r`, a shorter text",
            )
        } else {
            error
        };
        tracing::error!("{error}");
        ExitCode::from(if error.is_bad_input() { 2 } else { 1 })
    })
}

fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Init { dir } => init::run(&dir)?,
        Command::Train { recipe, resume, overwrite } => {
            let existing = match (resume, overwrite) {
                (true, _) => Existing::Resume,
                (_, true) => Existing::Overwrite,
                _ => Existing::Refuse,
            };
            return train::run(recipe.recipe()?, existing);
        }
        Command::Doctor { json } => return doctor::run(json),
        Command::Preview { recipe, rows, json } => inspect::preview(&recipe.recipe()?, rows, json)?,
        Command::Eval { recipe, from, json } => inspect::eval(&recipe, from.as_deref(), json)?,
        Command::Generate { source, prompt, max_new_tokens } => {
            generate::run(&open(&source, std::convert::identity)?, prompt, max_new_tokens)?
        }
        Command::Merge { source, output, format: ModelFormat::Safetensors, dtype, base } => {
            let dtype = dtype.map(|dtype| match dtype {
                WeightType::F32 => DType::F32,
                WeightType::F16 => DType::F16,
                WeightType::Bf16 => DType::BF16,
            });
            let bundle = open(&source, Recipe::without_devices)?;
            export::merge(&bundle, &output, dtype, base)?;
            if bundle.recipe.model.quant != Quant::None {
                tracing::info!(
                    "{}",
                    match base {
                        MergeBase::Original =>
                            "merged into the original weights; --base dequantized takes those that training saw",
                        MergeBase::Dequantized =>
                            "merged into the dequantized weights, which training saw; --base original takes the published ones",
                    }
                );
            }
            console::print(format_args!("wrote {}\n", output.display()))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn open(source: &SourceArgs, adjust: fn(Recipe) -> Recipe) -> Result<Bundle> {
    Bundle::open(&source.from, Layers::default(), source.overrides()?, adjust)
}
