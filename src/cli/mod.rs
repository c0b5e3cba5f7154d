//! Arguments, progress and printing.

mod args;
mod combine;
mod console;
mod doctor;
mod eval;
mod generate;
#[cfg(unix)]
mod hangup;
mod import;
mod init;
mod merge;
mod overrides;
mod pace;
mod plan;
mod predict;
mod preview;
mod printable;
mod profile;
mod push;
mod recipe_args;
mod report;
mod serve;
mod signals;
mod sweep;
mod table;
mod train;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use self::args::{AdapterFormat, Cli, Command, existing};
use crate::error::Result;

/// Runs the `peft` command with this process's arguments.
///
/// The status is 0 when done, 2 for bad usage or input, 130 when a signal stopped training after a
/// checkpoint was saved, and 1 for anything else.
pub fn main() -> ExitCode {
    if !cfg!(windows) {
        return parse_and_run();
    }
    // Windows gives the main thread 1 MiB of stack. Deeply nested input should get as far as with Linux's 8.
    let thread = std::thread::Builder::new().name("main".to_owned()).stack_size(8 << 20);
    match thread.spawn(parse_and_run) {
        Ok(started) => started.join().unwrap_or_else(|cause| std::panic::resume_unwind(cause)),
        Err(_) => parse_and_run(),
    }
}

fn parse_and_run() -> ExitCode {
    let command = Cli::parse().command;
    console::start_logging();
    console::hide_caught_panics();
    run(command).unwrap_or_else(|error| console::report_error(error).into())
}

fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Init(arguments) => init::run(&arguments)?,
        Command::Train { recipe, resume, overwrite, profile } => {
            return train::run(&recipe, existing(resume, overwrite), profile);
        }
        Command::Plan { recipe, gpus, json } => plan::run(recipe.recipe()?, gpus.as_deref(), json)?,
        Command::Sweep(arguments) => return sweep::run(&arguments),
        Command::Report(arguments) => report::run(&arguments)?,
        Command::Combine(arguments) => combine::run(&arguments)?,
        Command::Push(arguments) => push::run(&arguments)?,
        Command::Import(arguments) => import::run(&arguments)?,
        Command::Doctor { device, json } => return doctor::run(&device, json),
        Command::Preview { recipe, rows, json } => preview::run(&recipe.recipe()?, rows, json)?,
        Command::Eval { recipe, from, json } => eval::run(&recipe, from.as_deref(), json)?,
        Command::Generate(arguments) => return generate::run(&arguments),
        Command::Serve(arguments) => serve::run(&arguments)?,
        Command::Predict { source, input } => predict::run(&source, input.as_deref())?,
        Command::Merge(arguments) => merge::run(&arguments.source.open()?, &arguments)?,
        Command::Export { source, output, format: AdapterFormat::Gguf } => {
            merge::export(&source.open()?, &output)?
        }
        Command::Completions { shell } => print_completions(shell)?,
        Command::Schema => console::print(format_args!("{:#}\n", crate::config::schema()))?,
    }
    Ok(ExitCode::SUCCESS)
}

fn print_completions(shell: clap_complete::Shell) -> Result<()> {
    // The library panics where it cannot write, as to a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "peft", &mut script);
    console::print(String::from_utf8_lossy(&script))
}
