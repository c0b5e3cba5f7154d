//! The `peft` binary, run as people run it, on the tiny fixture models.

mod bad_input;
mod commands;
mod hub;
mod resume;
mod workspace;
