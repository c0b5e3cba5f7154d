//! `peft combine`
