//! Batches for a model that gives scores or embeddings.

use peft_kernels::random::Key;

use super::build::Batch;
use crate::data::example::{Example, Extra, Target, common_tokens};
use crate::data::store::Examples;
use crate::model::{Architecture, Pooling};

impl Batch {
    /// Each of a row's texts has an output, or else each of its words.
    pub fn for_head(model: &Architecture, examples: &Examples, rows: &[usize], dropout: Option<Key>) -> Self {
        let mut batch = Self::default();
        for &row in rows {
            let example = examples.get(row);
            let key = dropout.map(|key| key.with(row as u64));
            let start = batch.input.tokens.len();
            match &example.extra {
                Extra::Class { .. } => batch.push_classified(model, &example, key),
                Extra::Matches(texts) => {
                    for (text, number) in [&example.tokens].into_iter().chain(texts).zip(0..) {
                        let span = batch.push_tokens(text, 0..0, text.len(), key.map(|key| key.with(number)));
                        batch.push_targets(&span, [(pooled_position(model, text), 0)].into_iter());
                    }
                }
                _ => batch.push_rewarded(model, &example),
            }
            batch.input.token_types.resize(batch.input.tokens.len(), 0);
            let tokens = start..batch.input.tokens.len();
            batch.rows.push(vec![tokens]);
            batch.push_member(examples, row, example);
        }
        batch
    }

    fn push_classified(&mut self, model: &Architecture, example: &Example, key: Option<Key>) {
        let Extra::Class { target, token_types, page } = &example.extra else { return };
        let tokens = &example.tokens;
        let span = self.push_tokens(tokens, 0..0, tokens.len(), key);
        if let Target::Words(words) = target {
            self.push_targets(&span, words.iter().map(|word| (word.position as usize, word.tag)));
        } else {
            self.push_targets(
                &span,
                [(pooled_position(model, tokens), example.class().unwrap_or(0))].into_iter(),
            );
        }
        self.input.token_types.extend(token_types);
        self.input.token_types.resize(span.own.end, 0);
        if let (Some(shape), Some(page)) = (&model.pages, page) {
            shape.complete(&mut self.input, &page.image, &page.boxes, key);
        }
    }

    /// As in transformers, a side's score is that of its last token other than padding. The sides share their start.
    fn push_rewarded(&mut self, model: &Architecture, example: &Example) {
        let sides = Vec::from_iter(example.sides().map(|side| {
            let last = side.tokens.iter().rposition(|token| Some(*token) != model.pad_token);
            &side.tokens[..=last.unwrap_or(0)]
        }));
        let shared = match sides[..] {
            [chosen, rejected] if model.can_share_prefixes() => common_tokens(chosen, rejected),
            _ => 0,
        };
        let parent = self.push_tokens(&sides[0][..shared], 0..0, example.longest(), None).own;
        for side in sides {
            let span = self.push_tokens(&side[shared..], parent.clone(), side.len(), None);
            self.push_targets(&span, [(side.len() - 1, 0)].into_iter());
        }
    }
}

/// A mean needs no position, and takes the first.
fn pooled_position(model: &Architecture, tokens: &[u32]) -> usize {
    if model.pooling() == Some(Pooling::Last) { tokens.len() - 1 } else { 0 }
}
