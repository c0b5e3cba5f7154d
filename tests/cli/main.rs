//! The `peft` binary, run as people run it, on the tiny fixture models.

mod bad_input;
mod commands;
mod devices;
mod hub;
#[cfg(feature = "mpi")]
mod mpi;
mod parallel;
mod resume;
mod tasks;
mod workspace;
