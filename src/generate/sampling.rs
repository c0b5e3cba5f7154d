//! How an answer's tokens are chosen.

use peft_kernels::Draw;
use peft_kernels::random::Key;

use crate::error::{Error, Result};

/// The index of the largest logit; of equals, the first.
pub fn likeliest(logits: &[f32]) -> usize {
    (0..logits.len()).fold(0, |best, index| if logits[index] > logits[best] { index } else { best })
}

/// The settings have transformers' names and meanings. By default, answers are greedy.
#[derive(Debug, Clone, Copy)]
pub struct Sampling {
    /// At 0, the likeliest token is taken.
    pub temperature: f64,
    /// 0 keeps all tokens.
    pub top_k: usize,
    pub top_p: f64,
    pub min_p: f64,
    /// It applies to the tokens of the prompt too.
    pub repetition_penalty: f64,
    pub key: Key,
}

impl Default for Sampling {
    fn default() -> Self {
        Self { temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0, repetition_penalty: 1.0, key: Key::new(0) }
    }
}

impl Sampling {
    /// The same settings, with random numbers of its own.
    pub fn with(self, index: usize) -> Self {
        Self { key: self.key.with(index as u64), ..self }
    }

    /// `spelt` gives a setting's name as the user wrote it.
    pub fn check(&self, spelt: impl Fn(&str) -> String) -> Result<()> {
        let Self { temperature, top_p, min_p, repetition_penalty: penalty, .. } = *self;
        let settings = [
            (
                "temperature",
                temperature,
                (0.0..f64::INFINITY).contains(&temperature),
                "give 0 or more, such as 0.7",
            ),
            ("top_p", top_p, top_p > 0.0 && top_p <= 1.0, "give a number above 0, and at most 1"),
            ("min_p", min_p, (0.0..=1.0).contains(&min_p), "give a number from 0 to 1, such as 0.05"),
            (
                "repetition_penalty",
                penalty,
                (0.01..=100.0).contains(&penalty),
                "give a number from 0.01 to 100, such as 1.1",
            ),
        ];
        match settings.into_iter().find(|(_, _, is_valid, _)| !is_valid) {
            Some((name, value, _, hint)) => {
                Err(Error::input(format!("{} cannot be {value}", spelt(name)), hint))
            }
            None => Ok(()),
        }
    }

    pub(super) fn has_penalty(&self) -> bool {
        self.repetition_penalty != 1.0
    }

    /// The draw of an answer's token, which has this `number`.
    pub(super) fn draw<'s>(&self, number: usize, seen: &'s [u32]) -> Draw<'s> {
        Draw {
            repetition_penalty: self.repetition_penalty as f32,
            seen,
            temperature: (self.temperature as f32).min(f32::MAX),
            top_k: self.top_k,
            top_p: self.top_p as f32,
            min_p: self.min_p as f32,
            // Rounding more bits than an f32 has could give 1.
            fraction: (self.key.with(number as u64).bits() >> 40) as f32 / (1 << 24) as f32,
        }
    }
}
