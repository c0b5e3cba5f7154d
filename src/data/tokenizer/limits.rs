//! Cuts and splits a row's tokens at the length limits.

use super::encode::Encoded;
use crate::config::Data;
use crate::data::example::{Branch, Example, common_tokens};

/// The most tokens of each part of a row, and of all of it. No limit is `usize::MAX`.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub prompt: usize,
    pub completion: usize,
    pub row: usize,
}

impl Limits {
    pub fn of(data: &Data) -> Self {
        Self {
            prompt: data.max_prompt_length.map_or(usize::MAX, usize::from),
            completion: data.max_completion_length.map_or(usize::MAX, usize::from),
            row: data.length_limit(),
        }
    }
}

impl Encoded {
    pub fn has_target(&self) -> bool {
        self.labels.iter().skip(1).any(|label| *label != Example::UNTRAINED)
    }

    /// The first limit that the row is over, as a message and a key.
    pub fn excess(&self, limits: Limits) -> Option<(String, &'static str)> {
        let len = self.longest();
        let parts = [
            ("its prompt", self.prompt_len, limits.prompt, "data.max_prompt_length"),
            ("its completion", len - self.prompt_len, limits.completion, "data.max_completion_length"),
            ("the row", len, limits.row, "data.max_length"),
        ];
        let (what, len, limit, key) = parts.into_iter().find(|(_, len, limit, _)| len > limit)?;
        Some((format!("{what} has {len} tokens; the limit is {limit}"), key))
    }

    /// Cuts each sequence to the limits. One whose answer would be cut is left out, unless all would be.
    pub fn truncate(&mut self, limits: Limits, leading: &[u32]) {
        if self.branches.is_empty() {
            return self.truncate_sequence(limits, leading);
        }
        let uncut = std::mem::take(self);
        let cut = |mut sequence: Self| {
            sequence.truncate_sequence(limits, leading);
            sequence
        };
        let last = Self {
            tokens: uncut.tokens.clone(),
            labels: uncut.labels.clone(),
            turn_ends: uncut.turn_ends.clone(),
            prompt_len: uncut.prompt_len,
            ..Self::default()
        };
        // A branch that starts beyond this has no answer within the limits.
        let reach = limits.row.saturating_add(uncut.prompt_len.saturating_sub(limits.prompt));
        let branches = uncut.branches.iter().rev().filter(|branch| branch.shared < reach);
        let sequences = [last].into_iter().chain(branches.map(|branch| uncut.sequence_of(branch))).map(cut);
        let mut whole =
            sequences.filter(|one| one.turn_ends.first().is_some_and(|end| *end <= one.tokens.len()));
        *self = whole.next().unwrap_or_else(|| cut(uncut.sequence_of(&uncut.branches[0])));
        for Self { tokens, labels, .. } in whole {
            let untrained = labels.iter().take_while(|label| **label == Example::UNTRAINED).count();
            let shared = common_tokens(&self.tokens, &tokens[..untrained]);
            self.branches.push(Branch {
                shared,
                tokens: tokens[shared..].to_vec(),
                labels: labels[shared..].to_vec(),
            });
        }
        self.branches.reverse();
    }

    fn sequence_of(&self, branch: &Branch) -> Self {
        let (tokens, labels) = branch.after(&self.tokens);
        let is_trained = |at: usize| labels.get(at).is_some_and(|label| *label != Example::UNTRAINED);
        let turn_ends = (1..=tokens.len()).filter(|end| is_trained(end - 1) && !is_trained(*end)).collect();
        Self { tokens, labels, turn_ends, prompt_len: self.prompt_len, ..Self::default() }
    }

    /// A prompt keeps its end, which leads into the answer, and its `leading` BOS. All else is cut at its end.
    fn truncate_sequence(&mut self, limits: Limits, leading: &[u32]) {
        let mut prompt = self.prompt_len;
        if prompt > limits.prompt {
            let keeps_leading = self.tokens.starts_with(leading) && leading.len() < limits.prompt;
            let kept = if keeps_leading { leading.len() } else { 0 };
            let cut = kept..kept + prompt - limits.prompt;
            self.tokens.drain(cut.clone());
            self.labels.drain(cut.clone());
            for end in &mut self.turn_ends {
                *end = end.saturating_sub(cut.len());
            }
            prompt = limits.prompt;
        }
        let limit = limits.row.min(prompt.saturating_add(limits.completion));
        if self.tokens.len() > limit {
            let whole_turns = self.turn_ends.iter().copied().rfind(|end| (prompt + 1..=limit).contains(end));
            self.tokens.truncate(whole_turns.unwrap_or(limit));
            self.labels.truncate(self.tokens.len());
        }
        self.prompt_len = prompt.min(self.tokens.len());
    }

    /// Keeps the first `limit` tokens, and returns the rest in pieces of at most that many. `limit` is 2 or more.
    ///
    /// A piece starts with the text's `leading` BOS and with the token before its own, both untrained. So each
    /// token is still a target once, and is predicted from its true predecessor.
    pub fn split_off(&mut self, limit: usize, leading: &[u32]) -> Vec<Self> {
        let repeats_leading = self.tokens.starts_with(leading) && leading.len() + 1 < limit;
        let leading = if repeats_leading { leading } else { &[] };
        let untrained = vec![Example::UNTRAINED; leading.len() + 1];
        let room = limit - untrained.len();
        let piece = |start: usize| {
            let end = self.tokens.len().min(start + room);
            let tokens = [leading, &self.tokens[start - 1..end]].concat();
            let labels = [&untrained, &self.labels[start..end]].concat();
            Self { tokens, labels, ..Self::default() }
        };
        let pieces = (limit..self.tokens.len()).step_by(room).map(piece).collect();
        self.tokens.truncate(limit);
        self.labels.truncate(limit);
        pieces
    }
}
