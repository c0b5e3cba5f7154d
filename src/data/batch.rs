//! Rows to batches: segments laid end to end, with no padding.

use std::ops::Range;

use super::Example;
use crate::kernels::Segment;
use crate::model::Input;
use crate::random::Key;

/// Micro-batches are joined up to this many tokens: each pass has to expand all the weights.
const JOIN_TOKENS: usize = 512;
/// A shorter common start is not worth a segment of its own.
const MIN_SHARED_TOKENS: usize = 8;

#[derive(Debug, Default)]
pub struct Batch {
    pub input: Input,
    /// The token that follows each of `input.outputs`.
    pub targets: Vec<u32>,
}

pub fn token_count(examples: &[Example], rows: &[usize]) -> usize {
    rows.iter().map(|row| examples[*row].token_count()).sum()
}

/// Splits `rows` of `examples` into the groups that go through the model together: `size` rows, or more
/// where they are short. A group of over `max_tokens` is split again, down to single rows.
pub fn micro_batches<'a>(
    examples: &[Example],
    rows: &'a [usize],
    size: usize,
    max_tokens: Option<usize>,
) -> Vec<&'a [usize]> {
    let join = |rows: &'a [usize], size: usize, up_to: usize| {
        let mut groups: Vec<Range<usize>> = Vec::new();
        for start in (0..rows.len()).step_by(size) {
            let end = rows.len().min(start.saturating_add(size));
            match groups.last_mut() {
                Some(last) if token_count(examples, &rows[last.start..end]) <= up_to => last.end = end,
                _ => groups.push(start..end),
            }
        }
        groups.into_iter().map(move |span| &rows[span])
    };
    join(rows, size, JOIN_TOKENS).flat_map(|group| join(group, 1, max_tokens.unwrap_or(usize::MAX))).collect()
}

impl Batch {
    /// `dropout` is the step's key, where any dropout is on. Without it, rows that start alike give
    /// equal activations there, and that start is computed once.
    pub fn new(examples: &[Example], rows: &[usize], dropout: Option<Key>) -> Self {
        let mut batch = Self::default();
        let shared = if dropout.is_none() { shared_start(examples, rows) } else { 0 };
        if shared > 0 {
            batch.push(&examples[rows[0]], 0..shared, None);
        }
        for &row in rows {
            // Tokens after the last target have no effect on the loss.
            let end = examples[row].targets().next_back().map_or(shared, |(at, _)| at + 1);
            batch.push(&examples[row], shared..end, dropout.map(|key| key.with(row as u64)));
        }
        batch
    }

    /// What comes before `span` is the batch's first segment.
    fn push(&mut self, example: &Example, span: Range<usize>, dropout: Option<Key>) {
        let input = &mut self.input;
        let place = input.tokens.len()..input.tokens.len() + span.len();
        for (at, target) in example.targets().filter(|(at, _)| span.contains(at)) {
            input.outputs.push((place.start + at - span.start) as u32);
            self.targets.push(target);
        }
        input.tokens.extend(&example.tokens[span.clone()]);
        input.positions.extend(span.clone().map(|at| at as u32));
        if let Some(key) = dropout {
            input.dropout_keys.extend(span.clone().map(|at| key.with(at as u64).bits() as u32));
        }
        input.segments.push(Segment { queries: place.clone(), keys: place, parent: 0..span.start });
    }
}

/// How many tokens all rows start with, before any has a target.
fn shared_start(examples: &[Example], rows: &[usize]) -> usize {
    let common = |row: &usize| {
        let (first, example) = (&examples[rows[0]], &examples[*row]);
        let equal = first.tokens.iter().zip(&example.tokens).take_while(|(a, b)| a == b).count();
        example.targets().next().map_or(0, |(at, _)| at.min(equal))
    };
    rows.iter().map(common).min().filter(|shared| rows.len() > 1 && *shared >= MIN_SHARED_TOKENS).unwrap_or(0)
}
