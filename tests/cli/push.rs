//! `peft push`
