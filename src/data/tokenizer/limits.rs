//! The length limits.

use super::encode::Encoded;
use crate::config::Data;

impl Encoded {
    /// The first limit that the row is over, as a message and a key.
    pub fn excess(&self, data: &Data) -> Option<(String, &'static str)> {
        let len = self.tokens.len();
        let prompt = self.prompt_len;
        let limits = [
            ("its prompt", prompt, data.max_prompt_length.map(usize::from), "data.max_prompt_length"),
            (
                "its completion",
                len - prompt,
                data.max_completion_length.map(usize::from),
                "data.max_completion_length",
            ),
            ("the row", len, Some(data.length_limit()), "data.max_length"),
        ];
        for (what, len, limit, key) in limits {
            if let Some(limit) = limit
                && len > limit
            {
                return Some((format!("{what} has {len} tokens; the limit is {limit}"), key));
            }
        }
        None
    }

    /// A prompt keeps its end, which leads into the answer, and its `leading` BOS. All else is cut at its end.
    pub fn truncate(&mut self, data: &Data, leading: &[u32]) {
        let mut prompt = self.prompt_len;
        if let Some(limit) = data.max_prompt_length.map(usize::from).filter(|limit| prompt > *limit) {
            let kept =
                if self.tokens.starts_with(leading) && leading.len() < limit { leading.len() } else { 0 };
            let cut = kept..kept + prompt - limit;
            self.tokens.drain(cut.clone());
            self.labels.drain(cut.clone());
            for end in &mut self.turn_ends {
                *end = end.saturating_sub(cut.len());
            }
            prompt = limit;
        }
        let completion_end =
            data.max_completion_length.map_or(usize::MAX, |limit| prompt.saturating_add(limit.get()));
        let limit = data.length_limit().min(completion_end);
        if self.tokens.len() > limit {
            let whole_turns = self.turn_ends.iter().copied().rfind(|end| (prompt + 1..=limit).contains(end));
            self.tokens.truncate(whole_turns.unwrap_or(limit));
            self.labels.truncate(self.tokens.len());
        }
        self.prompt_len = prompt.min(self.tokens.len());
    }
}
