//! The `peft` binary, run as people run it, on the tiny fixture models.

mod bad_input;
mod commands;
#[cfg(all(feature = "cuda", target_os = "linux"))]
mod cuda;
mod data;
mod data_sets;
mod devices;
mod foreign;
mod formats;
mod generate;
mod gguf;
mod hf_hub_limits;
mod hub;
mod imports;
#[cfg(unix)]
mod interruptions;
mod merge;
#[cfg(feature = "mpi")]
mod mpi;
mod pages;
mod parallel;
mod plan;
mod prequantized;
mod report;
mod resume;
mod rows;
mod server;
mod stored;
mod sweep;
mod tasks;
mod trackers;
mod workspace;
