//! An answer's text as its tokens come, up to a stop string.

use std::ops::Range;

use crate::data::Tokenizer;
use crate::error::Result;

pub struct AnswerText {
    stops: Vec<String>,
    /// The prompt's last token, and the answer's. Without the first, the answer could lose its leading space.
    tokens: Vec<u32>,
    /// The last tokens whose text is in `text`. New ones are decoded behind them.
    context: Range<usize>,
    text: String,
    /// Where in `text` each of the answer's tokens starts.
    token_starts: Vec<usize>,
    /// How much of `text` has been given out.
    given: usize,
    pub has_stop: bool,
}

impl AnswerText {
    pub fn new(last_prompt_token: u32, stops: Vec<String>) -> Self {
        Self {
            stops,
            tokens: vec![last_prompt_token],
            context: 0..1,
            text: String::new(),
            token_starts: Vec::new(),
            given: 0,
            has_stop: false,
        }
    }

    pub fn push(&mut self, tokenizer: &Tokenizer, token: u32) -> Result<()> {
        self.tokens.push(token);
        self.token_starts.push(self.text.len());
        let new_text = self.undecoded_text(tokenizer)?;
        // A character whose bytes have not all come waits for the rest.
        if !new_text.ends_with(char::REPLACEMENT_CHARACTER) {
            self.append(&new_text);
        }
        Ok(())
    }

    /// No more tokens will come.
    pub fn close(&mut self, tokenizer: &Tokenizer) -> Result<()> {
        if !self.has_stop {
            self.append(&self.undecoded_text(tokenizer)?);
        }
        self.stops.clear();
        Ok(())
    }

    fn undecoded_text(&self, tokenizer: &Tokenizer) -> Result<String> {
        let known = tokenizer.decode(&self.tokens[self.context.clone()])?;
        let mut all = tokenizer.decode(&self.tokens[self.context.start..])?;
        Ok(all.split_off(all.floor_char_boundary(known.len())))
    }

    fn append(&mut self, new_text: &str) {
        // Some decoders drop a text's leading space, so the context must have some text of its own.
        let start = if new_text.is_empty() { self.context.start } else { self.context.end };
        self.context = start..self.tokens.len();
        self.text.push_str(new_text);
        let held = &self.text[self.given..];
        if let Some(at) = self.stops.iter().filter_map(|stop| held.find(stop)).min() {
            self.text.truncate(self.given + at);
            self.tokens.truncate(1 + self.token_starts.partition_point(|start| *start < self.text.len()));
            self.has_stop = true;
        }
    }

    /// The new text, without an end that later tokens may complete to a stop string.
    pub fn take_piece(&mut self) -> String {
        let held = &self.text[self.given..];
        let mut starts = held.char_indices().map(|(at, _)| at);
        let end = starts.find(|at| self.stops.iter().any(|stop| stop.starts_with(&held[*at..])));
        let piece = &held[..end.unwrap_or(held.len())];
        self.given += piece.len();
        piece.to_owned()
    }

    pub fn into_text_and_tokens(mut self) -> (String, Vec<u32>) {
        (self.text, self.tokens.split_off(1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Data;
    use crate::hub::ModelFiles;
    use crate::testing::fixture;

    #[test]
    fn pieces_are_whole_characters_and_never_part_of_a_stop_string() {
        for family in ["llama", "mistral"] {
            let model = ModelFiles::locate(&fixture(family).to_string_lossy(), "main").unwrap();
            let tokenizer = Tokenizer::load(&model, &Data::default()).unwrap();
            let encoded = |text: &str| tokenizer.definition().encode(text, false).unwrap().get_ids().to_vec();
            for (written, stops, want) in [
                (" a  日本 é", &[][..], " a  日本 é"),
                (" one two, one three", &["one th", "ee"], " one two, "),
                (" a 日本語 b", &["本語 c", "語"], " a 日本"),
                (" it ends in EN", &["END"], " it ends in EN"),
                (" abc", &[" a"], ""),
            ] {
                let prompt = encoded("the");
                let tokens = encoded(&format!("the{written}")).split_off(prompt.len());
                let mut text = AnswerText::new(
                    prompt[prompt.len() - 1],
                    stops.iter().map(|stop| stop.to_string()).collect(),
                );
                let mut pieces = String::new();
                for token in tokens {
                    text.push(&tokenizer, token).unwrap();
                    if text.has_stop {
                        break;
                    }
                    pieces += &text.take_piece();
                    assert!(want.starts_with(&pieces), "{family}: {pieces:?}");
                }
                text.close(&tokenizer).unwrap();
                assert_eq!(text.has_stop, want != written);
                assert_eq!(pieces + &text.take_piece(), want, "{family}");
                assert_eq!(text.into_text_and_tokens().0, want);
            }
        }
    }
}
