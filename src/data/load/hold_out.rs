//! Chooses the rows to evaluate on, and finds those whose prompts are trained on too.

use std::collections::HashSet;

use crate::config::{HoldOutBy, Recipe};
use crate::data::check::{NAMED_ROWS, list_locations};
use crate::data::store::Examples;
use crate::error::{Result, counted};
use peft_kernels::random::Key;

/// The rows to train on, and those that are held out. The pieces of a split row stay together.
pub fn hold_out(recipe: &Recipe, all: &Examples, fraction: f64) -> Result<[Examples; 2]> {
    let starts: Vec<usize> = all.row_starts().collect();
    let rows = starts.len();
    let wanted = (rows as f64 * fraction).ceil() as usize;
    if wanted >= rows {
        let cause = format!("leaves none of the {rows} rows to train on");
        return Err(recipe.error("data.eval_fraction", cause, "lower it, or add rows"));
    }
    let ranks = Key::new(recipe.train.seed).named("held out").permutation(rows);
    let is_held_out = match recipe.data.hold_out_by {
        HoldOutBy::Row => ranks.iter().map(|rank| *rank < wanted).collect(),
        HoldOutBy::Prompt => choose_by_prompt(all, &starts, &ranks, wanted),
    };
    let count = count_of(&is_held_out);
    if count == 0 && wanted > 0 {
        let cause =
            format!("is \"prompt\", but all {rows} rows have the same prompt, so none can be held out");
        return Err(recipe.error("data.hold_out_by", cause, "set it to \"row\", or give `data.eval`"));
    }
    if count == wanted {
        tracing::info!("holding out {} for evaluation", counted(count, "row"));
    } else {
        tracing::info!(
            "holding out {count} rows for evaluation, not {wanted}: rows with one prompt stay together"
        );
    }
    let row_of = |sequence: usize| starts.partition_point(|start| *start <= sequence) - 1;
    Ok([false, true].map(|side| all.subset(|sequence| is_held_out[row_of(sequence)] == side)))
}

fn count_of(is_held_out: &[bool]) -> usize {
    is_held_out.iter().filter(|is_held_out| **is_held_out).count()
}

/// Chats go by their first prompt. Where nearly all open alike, as with a greeting, they go by their last.
fn choose_by_prompt(all: &Examples, starts: &[usize], ranks: &[usize], wanted: usize) -> Vec<bool> {
    let prompts = |row: usize| all.entry(starts[row]).prompts;
    let by_first = choose_groups(|row| prompts(row).first, ranks, wanted);
    let count = count_of(&by_first);
    if 2 * count > wanted && count <= 2 * wanted {
        return by_first;
    }
    let by_last = choose_groups(|row| prompts(row).last, ranks, wanted);
    if count == 0 || count_of(&by_last).abs_diff(wanted) < count.abs_diff(wanted) {
        by_last
    } else {
        by_first
    }
}

/// Marks about `wanted` rows, in whole groups of one key. It marks none if there is only one group.
fn choose_groups(key_of: impl Fn(usize) -> u64, ranks: &[usize], wanted: usize) -> Vec<bool> {
    let mut rows: Vec<(u64, usize)> = (0..ranks.len()).map(|row| (key_of(row), row)).collect();
    rows.sort_unstable();
    let mut groups: Vec<_> = rows.chunk_by(|a, b| a.0 == b.0).collect();
    // A group has the rank of its first row. The lowest rank among its rows would favour large groups.
    groups.sort_unstable_by_key(|group| ranks[group[0].1]);

    let mut chosen = Vec::new();
    let mut count = 0;
    for group in &groups {
        let with_group = count + group.len();
        if with_group.abs_diff(wanted) < count.abs_diff(wanted) && with_group < rows.len() {
            chosen.push(*group);
            count = with_group;
        }
    }
    if chosen.is_empty() && groups.len() > 1 && wanted > 0 {
        chosen.extend(groups.iter().min_by_key(|group| group.len()));
    }
    let mut is_held_out = vec![false; rows.len()];
    for (_, row) in chosen.into_iter().flatten() {
        is_held_out[*row] = true;
    }
    is_held_out
}

/// A sentence on the evaluation rows that have the prompt or the tokens of a training row, if there are any.
pub fn describe_overlap(train: &Examples, eval: &Examples) -> Option<String> {
    let keys = |examples: &Examples, row: usize| {
        let entry = examples.entry(row);
        [entry.prompts.first, entry.hash]
    };
    let mut unseen: HashSet<u64> = eval.row_starts().flat_map(|row| keys(eval, row)).collect();
    for key in train.row_starts().flat_map(|row| keys(train, row)) {
        unseen.remove(&key);
    }
    let seen = || eval.row_starts().filter(|row| keys(eval, *row).iter().any(|key| !unseen.contains(key)));
    let count = seen().count();
    if count == 0 {
        return None;
    }
    let locations = list_locations(seen().take(NAMED_ROWS).map(|row| eval.get(row).location), count);
    Some(format!(
        "{count} of {} evaluation rows have a prompt that is trained on, which flatters the result, {locations}",
        eval.row_starts().count()
    ))
}
