//! `peft sweep`
