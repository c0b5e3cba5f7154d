//! `peft report`
