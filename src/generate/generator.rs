//! A model's answer to a prompt, as text that comes in pieces.

use super::generation::Generation;
use super::sampling::Sampling;
use crate::adapter::Adapter;
use crate::data::Tokenizer;
use crate::error::Result;
use crate::model::Model;

#[derive(Debug, Default)]
pub struct Answer {
    pub text: String,
    /// The token that stopped it is not among these.
    pub tokens: Vec<u32>,
    /// This is false if it was cut, at the limit or at the model's last position.
    pub stopped: bool,
}

#[derive(Clone, Copy)]
pub struct Generator<'a> {
    pub model: &'a Model,
    pub adapter: Option<&'a Adapter>,
    pub tokenizer: &'a Tokenizer,
    /// The most tokens of an answer.
    pub limit: usize,
}

impl Generator<'_> {
    /// `on_text` is given each piece of the text as it comes.
    pub fn answer(
        &self,
        prompt: &[u32],
        sampling: Sampling,
        mut on_text: impl FnMut(&str) -> Result<()>,
    ) -> Result<Answer> {
        let mut generation = Generation::new(self.model, self.adapter, prompt)?;
        let stops = self.tokenizer.stop_tokens();
        let mut answer = Answer::default();
        // The prompt's last token is decoded along, or the answer could lose its leading space.
        let lead = &prompt[prompt.len() - 1..];
        let mut emitted = self.tokenizer.decode(lead)?.len();
        for count in 1..=self.limit {
            let token = generation.draw(sampling.with(count))?;
            answer.stopped = stops.contains(&token);
            if !answer.stopped {
                answer.tokens.push(token);
            }
            let is_last = answer.stopped || count == self.limit || !generation.has_room();
            let text = self.tokenizer.decode(&[lead, &answer.tokens].concat())?;
            // A character whose bytes have not all come waits for the rest.
            if is_last || !text.ends_with(char::REPLACEMENT_CHARACTER) {
                let piece = &text[text.floor_char_boundary(emitted)..];
                on_text(piece)?;
                answer.text.push_str(piece);
                emitted = text.len();
            }
            if is_last {
                break;
            }
        }
        Ok(answer)
    }
}
