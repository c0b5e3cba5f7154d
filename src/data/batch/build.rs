//! Rows to batches: segments span end to end, with no padding.

use std::ops::Range;

use crate::data::example::{Example, common_tokens};
use crate::data::store::Examples;
use crate::model::{Architecture, Input, Pooling};
use peft_kernels::Segment;
use peft_kernels::random::Key;

/// Micro-batches are joined up to this many tokens: each pass has to expand all the weights.
pub const JOIN_TOKENS: usize = 512;
/// A shorter common prefix is not worth a segment of its own.
const MIN_SHARED_TOKENS: usize = 8;

#[derive(Debug, Default)]
pub struct Batch {
    pub input: Input,
    /// Each of `input.outputs` has a target: the token that follows it, or its class.
    pub targets: Vec<u32>,
    pub pairs: Vec<Pair>,
    /// The tokens of each row. A prefix is there for each row, and each side of a pair, that shares it.
    pub rows: Vec<Vec<Range<usize>>>,
    /// The rows themselves, unless they are pairs of a language model's.
    pub members: Vec<Member>,
}

#[derive(Debug)]
pub struct Member {
    /// Its number among the examples.
    pub row: usize,
    pub example: Example,
    /// Whether it is a later window of a row that was split.
    pub continues: bool,
    /// Where its outputs lie among the batch's.
    pub outputs: Range<usize>,
}

/// Where a pair's targets lie among the batch's.
#[derive(Debug)]
pub struct Pair {
    pub chosen: Range<usize>,
    /// The rest of the chosen text, where it is wanted, follows its answer up to here.
    pub others_end: usize,
    pub rejected: Range<usize>,
}

/// Splits `rows` of `examples` into the groups that go through the model together: `size` rows, or more
/// where they are short. A group of over `max_tokens` is split again, down to single rows.
pub fn micro_batches<'a>(
    examples: &Examples,
    rows: &'a [usize],
    size: usize,
    max_tokens: Option<usize>,
) -> Vec<&'a [usize]> {
    let join = |rows: &'a [usize], size: usize, up_to: usize| {
        let mut groups: Vec<Range<usize>> = Vec::new();
        for start in (0..rows.len()).step_by(size) {
            let end = rows.len().min(start.saturating_add(size));
            match groups.last_mut() {
                Some(last) if examples.token_count(&rows[last.start..end]) <= up_to => last.end = end,
                _ => groups.push(start..end),
            }
        }
        groups.into_iter().map(move |span| &rows[span])
    };
    join(rows, size, JOIN_TOKENS).flat_map(|group| join(group, 1, max_tokens.unwrap_or(usize::MAX))).collect()
}

/// A row in a batch: the tokens of its parent segment, and then its own.
#[derive(Clone)]
pub(super) struct RowSpan {
    parent: Range<usize>,
    pub own: Range<usize>,
}

impl RowSpan {
    /// The batch's token at a position of the row.
    fn token_at(&self, position: usize) -> u32 {
        let index = match position.checked_sub(self.parent.len()) {
            Some(in_own) => self.own.start + in_own,
            None => self.parent.start + position,
        };
        index as u32
    }
}

/// Tokens after the last target have no effect on the loss, unless a branch starts with them.
fn needed_len(example: &Example) -> usize {
    let trained = example.targets().next_back().map_or(0, |(at, _)| at + 1);
    example.branches.iter().map(|branch| branch.shared).fold(trained, usize::max)
}

impl Batch {
    /// `dropout` is the step's key, where any dropout is on. Without it, rows that start alike give
    /// equal activations there; if the model `can_share`, that prefix is computed once.
    pub fn of_texts(examples: &Examples, rows: &[usize], dropout: Option<Key>, can_share: bool) -> Self {
        let mut batch = Self::default();
        let texts: Vec<Example> = rows.iter().map(|row| examples.get(*row)).collect();
        let shared = if dropout.is_none() && can_share { shared_prefix(&texts) } else { 0 };
        let parent = batch.push_segment(&texts[0], 0..0, shared, None).own;
        for (example, row) in texts.into_iter().zip(rows) {
            let key = dropout.map(|key| key.with(*row as u64));
            let span = batch.push_segment(&example, parent.clone(), needed_len(&example), key);
            batch.push_targets(&span, example.targets());
            batch.push_branches(&example, span.own.clone(), key);
            batch.rows.push(vec![span.parent, span.own.start..batch.input.tokens.len()]);
            batch.push_member(examples, *row, example);
        }
        batch
    }

    /// Each row is one answer to a prompt. If the model `can_share`, neighbours with one prompt compute it once.
    pub fn of_groups(examples: &Examples, rows: &[usize], can_share: bool) -> Self {
        let mut batch = Self::default();
        let mut parent = 0..0;
        for &row in rows {
            let example = examples.get(row);
            let prompt = example.prompt();
            if can_share && batch.input.tokens[parent.clone()] != *prompt {
                parent = batch.push_segment(&example, 0..0, prompt.len(), None).own;
            }
            let span =
                batch.push_segment(&example, parent.clone(), needed_len(&example).max(parent.len()), None);
            batch.push_targets(&span, example.targets());
            batch.rows.push(vec![span.parent, span.own]);
            batch.push_member(examples, row, example);
        }
        batch
    }

    /// The prefix that both sides of a pair share is computed once. `with_prompts` asks for all of the chosen text.
    pub fn of_pairs(examples: &Examples, rows: &[usize], with_prompts: bool) -> Self {
        let mut batch = Self::default();
        for &row in rows {
            let chosen = &examples.get(row);
            let rejected = chosen.sides().last().unwrap_or(chosen);
            let chosen_end = needed_len(chosen).max(if with_prompts { chosen.tokens.len() - 1 } else { 0 });
            let rejected_end = needed_len(rejected);
            let shared = common_tokens(&chosen.tokens, &rejected.tokens).min(chosen_end).min(rejected_end);
            // A branch goes on from one segment, so the chosen side is a single one if it has any.
            let is_single = !chosen.branches.is_empty();
            let root =
                batch.push_segment(chosen, 0..0, if is_single { chosen_end } else { shared }, None).own;
            let parent = root.start..root.start + shared;
            let chosen_span = batch.push_segment(chosen, root.clone(), chosen_end, None);
            let first = batch.push_targets(&chosen_span, chosen.targets()).start;
            let answer = first..batch.push_branches(chosen, root, None);
            let others = chosen.tokens.iter().copied().skip(1).enumerate();
            let others = others.filter(|(at, _)| with_prompts && chosen.labels[at + 1] == Example::UNTRAINED);
            let others_end = batch.push_targets(&chosen_span, others).end;

            let rejected_span = batch.push_segment(rejected, parent.clone(), rejected_end, None);
            batch.push_targets(&rejected_span, rejected.targets());
            let rejected = others_end..batch.push_branches(rejected, parent.clone(), None);
            // The sides share their prefix, and so their length as LongRoPE sees it.
            batch.input.row_lengths[parent.start..].fill(chosen.longest() as u32);
            batch.rows.push(vec![parent.start..batch.input.tokens.len(), parent]);
            batch.pairs.push(Pair { chosen: answer, others_end, rejected });
        }
        batch
    }

    /// Makes a batch of one text, as far as the model has positions. A language model gives an output for each token.
    pub fn of_tokens(model: &Architecture, mut tokens: Vec<u32>) -> Self {
        tokens.retain(|token| (*token as usize) < model.vocabulary);
        tokens.truncate(model.position_limit().unwrap_or(usize::MAX));
        let len = tokens.len() as u32;
        let outputs = match model.pooling() {
            None => 0..len,
            Some(Pooling::First | Pooling::Mean) => 0..1,
            Some(Pooling::Last) => len.saturating_sub(1)..len,
        };
        let input = Input {
            positions: (0..len).collect(),
            row_lengths: vec![len; tokens.len()],
            segments: vec![Segment { queries: 0..tokens.len(), keys: 0..tokens.len(), parent: 0..0 }],
            outputs: outputs.collect(),
            tokens,
            ..Input::default()
        };
        Self { input, ..Self::default() }
    }

    /// The outputs since the last member's are those of this one.
    pub(super) fn push_member(&mut self, examples: &Examples, row: usize, example: Example) {
        let first = self.members.last().map_or(0, |last| last.outputs.end);
        let continues = examples.entry(row).continues;
        self.members.push(Member { row, example, continues, outputs: first..self.targets.len() });
    }

    /// Adds a segment: the row's tokens after those that `parent` holds, up to `end`.
    fn push_segment(
        &mut self,
        example: &Example,
        parent: Range<usize>,
        end: usize,
        dropout: Option<Key>,
    ) -> RowSpan {
        let tokens = &example.tokens[parent.len()..end];
        self.push_tokens(tokens, parent, example.longest(), dropout)
    }

    /// Adds a segment for each branch, and returns where their targets end. `start` holds the example's first tokens.
    fn push_branches(&mut self, example: &Example, start: Range<usize>, dropout: Option<Key>) -> usize {
        for (branch, number) in example.branches.iter().zip(0..) {
            let shared = branch.shared.min(start.len());
            let mut tokens = [&example.tokens[shared..branch.shared], &branch.tokens].concat();
            // No target follows the last token.
            tokens.pop();
            let key = dropout.map(|key| key.named("branch").with(number));
            let span = self.push_tokens(&tokens, start.start..start.start + shared, example.longest(), key);
            self.push_targets(&span, branch.targets());
        }
        self.targets.len()
    }

    pub(super) fn push_tokens(
        &mut self,
        tokens: &[u32],
        parent: Range<usize>,
        row_len: usize,
        dropout: Option<Key>,
    ) -> RowSpan {
        let input = &mut self.input;
        let positions = parent.len()..parent.len() + tokens.len();
        let own = input.tokens.len()..input.tokens.len() + tokens.len();
        input.tokens.extend(tokens);
        input.positions.extend(positions.clone().map(|at| at as u32));
        input.row_lengths.resize(own.end, row_len as u32);
        if let Some(key) = dropout {
            input.dropout_keys.extend(positions.map(|at| key.with(at as u64).bits() as u32));
        }
        if !own.is_empty() {
            input.segments.push(Segment { queries: own.clone(), keys: own.clone(), parent: parent.clone() });
        }
        RowSpan { parent, own }
    }

    /// Asks for the outputs at some positions of a row, and returns where their targets lie.
    pub(super) fn push_targets(
        &mut self,
        row: &RowSpan,
        targets: impl Iterator<Item = (usize, u32)>,
    ) -> Range<usize> {
        let first = self.targets.len();
        for (position, target) in targets {
            self.input.outputs.push(row.token_at(position));
            self.targets.push(target);
        }
        first..self.targets.len()
    }
}

/// The length of the prefix that all rows share, before any has a target.
fn shared_prefix(rows: &[Example]) -> usize {
    // A branch goes on from one segment, which must then hold its row from the start.
    if rows.iter().any(|row| !row.branches.is_empty()) {
        return 0;
    }
    let sharable = |example: &Example| {
        let first_target = example.targets().next().map_or(0, |(at, _)| at);
        first_target.min(common_tokens(&rows[0].tokens, &example.tokens))
    };
    let shared = rows.iter().map(sharable).min().unwrap_or(0);
    if rows.len() > 1 && shared >= MIN_SHARED_TOKENS { shared } else { 0 }
}
