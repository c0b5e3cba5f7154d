//! A LoRA and QLoRA trainer. [`main`] is the `peft` command, and [`Training`] trains from another program.

mod adapter;
mod api;
mod backend;
mod cli;
mod config;
mod data;
mod env;
mod error;
mod export;
mod files;
mod finish;
#[cfg(test)]
mod fuzz;
mod generate;
mod http;
mod hub;
mod import;
mod memory;
mod model;
mod ops;
mod placement;
mod plan;
mod report;
mod run;
mod score;
mod serve;
mod sweep;
#[cfg(test)]
mod testing;
mod threads;
mod trackers;
mod train;

pub use api::{Error, Step, Training};
pub use cli::main;
