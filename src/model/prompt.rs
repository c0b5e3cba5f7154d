//! Which prompts a model can answer.

use super::architecture::Architecture;
use crate::error::{Error, Result};

impl Architecture {
    pub fn check_prompt(&self, prompt: &[u32]) -> Result<()> {
        if prompt.is_empty() {
            return Err(Error::input("the prompt is empty", "give some text"));
        }
        let limit = self.context_length();
        if prompt.len() > limit {
            let cause = format!("the prompt has {} tokens, and the model {limit} positions", prompt.len());
            return Err(Error::input(cause, "shorten it"));
        }
        if let Some(id) = prompt.iter().find(|id| **id as usize >= self.vocabulary) {
            let cause = format!("the prompt has the token id {id}, which is beyond the model's vocabulary");
            return Err(Error::input(cause, "use the tokenizer that belongs to the model"));
        }
        Ok(())
    }
}
