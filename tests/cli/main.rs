//! The `peft` binary, run as people run it, on the tiny fixture models.

mod bad_input;
mod commands;
mod data;
mod data_sets;
mod devices;
mod formats;
mod generate;
mod gguf;
mod hub;
#[cfg(unix)]
mod interruptions;
#[cfg(feature = "mpi")]
mod mpi;
mod pages;
mod parallel;
mod resume;
mod rows;
mod server;
mod tasks;
mod workspace;
