//! `peft import`
