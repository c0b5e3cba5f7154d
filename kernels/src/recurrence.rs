//! The description of a recurrent layer's work, which every back end shares.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::Segment;

/// Tokens through which a state passes with no fork. A state that later runs start from waits in a slot.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Run {
    pub rows: Range<usize>,
    /// The slot of its first state. Without one, it starts from zeros.
    pub from: Option<usize>,
    /// The slot that gets its last state.
    pub to: Option<usize>,
}

/// Neighbouring runs that depend on no others.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Tree {
    pub runs: Range<usize>,
    pub rows: Range<usize>,
    pub slots: Range<usize>,
}

/// The order in which states pass through a batch.
#[derive(Debug, Clone)]
pub struct Runs {
    pub runs: Vec<Run>,
    pub trees: Vec<Tree>,
}

impl Runs {
    /// A segment starts from the state at its parent's end. A parent must start a row, and come before its children.
    pub fn of(segments: &[Segment]) -> Self {
        let parents = segments.iter().map(|segment| &segment.parent).filter(|parent| !parent.is_empty());
        let forks = Vec::from_iter(BTreeSet::from_iter(parents.map(|parent| parent.end)));
        let slot_at = |row: usize| forks.binary_search(&row).ok();
        let mut runs = Vec::new();
        for Segment { queries, parent, .. } in segments {
            let mut from = if parent.is_empty() { None } else { slot_at(parent.end) };
            let mut start = queries.start;
            let inside = forks.iter().filter(|fork| (queries.start + 1..queries.end).contains(fork));
            for &end in inside.chain([&queries.end]) {
                runs.push(Run { rows: start..end, from, to: slot_at(end) });
                from = slot_at(end);
                start = end;
            }
        }
        Self { trees: trees_of(&runs), runs }
    }

    /// `tokens` that continue the state in the only slot, and replace it.
    pub fn continuing(tokens: usize) -> Self {
        let runs = vec![Run { rows: 0..tokens, from: Some(0), to: Some(0) }];
        Self { trees: trees_of(&runs), runs }
    }

    pub fn slots(&self) -> usize {
        self.trees.last().map_or(0, |tree| tree.slots.end)
    }

    pub fn tokens(&self) -> usize {
        self.trees.last().map_or(0, |tree| tree.rows.end)
    }
}

fn trees_of(runs: &[Run]) -> Vec<Tree> {
    let mut trees: Vec<Tree> = Vec::new();
    for (index, run) in runs.iter().enumerate() {
        let filled = trees.last().map_or(0, |tree| tree.slots.end);
        let slots = filled..run.to.map_or(filled, |slot| slot + 1);
        let mut tree = Tree { runs: index..index + 1, rows: run.rows.clone(), slots };
        // It joins the tree that holds its first state, and all trees after that one.
        while let Some(earlier) = trees.pop_if(|_| run.from.is_some_and(|slot| slot < tree.slots.start)) {
            tree.runs.start = earlier.runs.start;
            tree.rows.start = earlier.rows.start;
            tree.slots.start = earlier.slots.start;
        }
        trees.push(tree);
    }
    trees
}

/// The gated delta rule. Each value head has a state `S` of [key_dim, value_dim], and each token does:
///
/// ```text
/// S ← α S;   S ← S + β k (v − Sᵀk)ᵀ;   out = Sᵀq
/// α = exp(−rate × softplus(a + bias));   β = sigmoid(b)
/// ```
///
/// Queries and keys are [tokens, key_heads × key_dim], and neighbouring value heads share a key head. Values are
/// [tokens, value_heads × value_dim], and `a` and `b` are [tokens, value_heads].
#[derive(Debug, Clone, Copy)]
pub struct DeltaRule<'a> {
    pub runs: &'a Runs,
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// Each value head has a rate and a bias.
    pub rates: &'a [f32],
    pub biases: &'a [f32],
}

impl DeltaRule<'_> {
    /// The value heads that share a key head.
    pub fn group_size(&self) -> usize {
        self.value_heads / self.key_heads
    }

    /// The values in one head's state.
    pub fn state_len(&self) -> usize {
        self.key_dim * self.value_dim
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_segment_is_cut_where_another_starts_from_it_and_rows_are_trees_of_their_own() {
        let segment = |queries: Range<usize>, parent| Segment { keys: queries.clone(), queries, parent };
        let run = |rows, from, to| Run { rows, from, to };
        let Runs { runs, trees } = Runs::of(&[
            segment(0..9, 0..0),
            segment(9..10, 0..0),
            segment(10..12, 0..4),
            segment(12..15, 12..12),
            segment(15..16, 12..15),
        ]);
        let expected = [
            run(0..4, None, Some(0)),
            run(4..9, Some(0), None),
            run(9..10, None, None),
            run(10..12, Some(0), None),
            run(12..15, None, Some(1)),
            run(15..16, Some(1), None),
        ];
        assert_eq!(runs, expected);
        let first = Tree { runs: 0..4, rows: 0..12, slots: 0..1 };
        assert_eq!(trees, [first, Tree { runs: 4..6, rows: 12..16, slots: 1..2 }]);
    }
}
