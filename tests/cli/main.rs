//! The `peft` binary, run as people run it, on the tiny fixture models.

mod accounting;
mod bad_input;
mod chats;
mod checkpointing;
mod combine;
mod commands;
mod continuing;
#[cfg(all(feature = "cuda", target_os = "linux"))]
mod cuda;
mod data;
mod data_sets;
mod defaults;
mod devices;
mod embed;
mod families;
mod foreign;
mod formats;
mod generate;
mod gguf;
mod gguf_base;
#[cfg(unix)]
mod grpo;
mod guides;
mod heads;
mod hf_hub_limits;
mod hub;
mod hub_faults;
#[cfg(target_os = "linux")]
mod huge_rows;
mod imports;
mod init;
#[cfg(unix)]
mod interruptions;
mod labelling;
mod limits;
mod merge;
#[cfg(feature = "mpi")]
mod mpi;
#[cfg(unix)]
mod objectives;
mod other_trainers;
mod outputs;
mod ownership;
mod pages;
mod parallel;
mod plan;
mod prequantized;
mod push;
mod report;
mod resume;
mod rows;
mod same_base;
mod saved_files;
#[cfg(unix)]
mod scores;
mod serve;
mod server;
mod serving;
mod short_commands;
mod sources;
mod stored;
mod sweep;
mod tasks;
mod tokenizers;
mod trackers;
#[cfg(target_os = "linux")]
mod vulkan;
mod workspace;
