//! A LoRA and QLoRA trainer. The `peft` command is its interface; `docs/architecture.md` maps the modules.

mod adapter;
mod cli;
mod config;
mod data;
mod error;
mod export;
mod files;
#[cfg(test)]
mod fuzz;
mod kernels;
mod model;
mod ops;
mod quant;
mod random;
#[cfg(test)]
mod testing;
mod threads;
mod train;

pub use cli::main;
