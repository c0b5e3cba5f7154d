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
    /// The token that stopped it is not among these, nor are those of a closer.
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
    /// `on_text` is given each piece of the text as it comes. The answer also stops at `closer`, which is left out.
    pub fn answer(
        &self,
        closer: Option<&str>,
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
        let mut token_starts = vec![emitted];
        for count in 1..=self.limit {
            let token = generation.draw(sampling.with(count))?;
            answer.stopped = stops.contains(&token);
            if !answer.stopped {
                answer.tokens.push(token);
            }
            let text = self.tokenizer.decode(&[lead, &answer.tokens].concat())?;
            token_starts.push(text.len());
            let mut piece = &text[text.floor_char_boundary(emitted)..];
            if let Some(at) = closer.and_then(|closer| piece.find(closer)) {
                piece = &piece[..at];
                answer.stopped = true;
                answer
                    .tokens
                    .truncate(token_starts.iter().take_while(|start| **start < emitted + at).count());
            }
            let is_last = answer.stopped || count == self.limit || !generation.has_room();
            if !is_last {
                piece = settled(piece, closer.unwrap_or_default());
            }
            on_text(piece)?;
            answer.text.push_str(piece);
            emitted += piece.len();
            if is_last {
                break;
            }
        }
        Ok(answer)
    }
}

/// `text` without an end that later tokens may change, or may complete to `closer`.
fn settled<'t>(text: &'t str, closer: &str) -> &'t str {
    // A character whose bytes have not all come waits for the rest.
    let text = text.trim_end_matches(char::REPLACEMENT_CHARACTER);
    let mut starts = text.char_indices().map(|(at, _)| at);
    let held = starts.find(|at| closer.starts_with(&text[*at..]));
    &text[..held.unwrap_or(text.len())]
}
