//! Causal attention over the KV cache's pages.
//!
//! Each query's scores are held whole and summed in the order of their positions. So its result has the same bits
//! wherever its keys lie, and whatever other queries there are.

use std::ops::Range;

use super::lanes::{LANES, exp, exp_in_place, max, tanh};
use super::threads::share;
use super::{Isa, Mat, MatMut, Simd, prefetch, with_simd};
use crate::{Attention, PAGE_SLOTS, PageLayout, Segment};

const _: () = assert!(PAGE_SLOTS == LANES);

/// A task has about this many queries of one KV head, so that each page is fetched once for all of them.
const TASK_QUERIES: usize = 16;
/// The vectors of channels that are summed side by side.
const SUMS: usize = 4;

/// Writes each row of `keys` and `values` to its slot.
pub fn store(layout: PageLayout, pages: &mut [f32], slots: &[u32], keys: Mat, values: Mat) {
    for (row, slot) in slots.iter().enumerate() {
        let heads = keys.row(row).chunks(layout.head_dim).zip(values.row(row).chunks(layout.head_dim));
        for (head, (key, value)) in heads.enumerate() {
            let places = pages[layout.key_start(*slot, head)..].iter_mut().step_by(PAGE_SLOTS);
            places.zip(key).for_each(|(place, channel)| *place = *channel);
            pages[layout.value_start(*slot, head)..][..value.len()].copy_from_slice(value);
        }
    }
}

/// The segments' keys and parents are ranges of `slots`, and each segment's keys follow its parent.
pub fn attend(isa: Isa, spec: &Attention, mut out: MatMut, queries: Mat, pages: &[f32], slots: &[u32]) {
    let group = spec.heads / spec.kv_heads;
    let step = TASK_QUERIES.div_ceil(group);
    let mut tasks = Vec::new();
    for Segment { queries: rows, keys, parent } in spec.segments {
        for first in (0..rows.len()).step_by(step) {
            let end = rows.len().min(first + step);
            let mut out = out.take_rows(end - first);
            for kv_head in 0..spec.kv_heads {
                let cols = kv_head * group * spec.head_dim..(kv_head + 1) * group * spec.head_dim;
                let task = Task {
                    spec,
                    kv_head,
                    queries: queries.slice(rows.start + first..rows.start + end, cols.clone()),
                    pages,
                    slots: &slots[parent.start..keys.start + end],
                };
                tasks.push((task, out.take_cols(cols.len())));
            }
        }
    }
    share(tasks.into_iter(), |(task, out)| with_simd!(isa, |simd| task.compute(simd, out)));
}

/// Some neighbouring tokens of a text, and the heads that share one KV head.
struct Task<'a> {
    spec: &'a Attention<'a>,
    kv_head: usize,
    queries: Mat<'a>,
    pages: &'a [f32],
    /// The text's slots, up to the task's last token.
    slots: &'a [u32],
}

/// Positions whose slots lie side by side in one page.
struct Run {
    positions: Range<usize>,
    slot: u32,
}

impl Task<'_> {
    /// The positions that the token in `row` sees.
    #[inline(always)]
    fn visible(&self, row: usize) -> Range<usize> {
        self.spec.visible(self.slots.len() - self.queries.rows() + row, self.slots.len())
    }

    fn runs(&self) -> Vec<Run> {
        let mut start = self.visible(0).start;
        let follows = |slot: &u32, next: &u32| slot + 1 == *next && !next.is_multiple_of(PAGE_SLOTS as u32);
        let run_of = |slots: &[u32]| {
            start += slots.len();
            Run { positions: start - slots.len()..start, slot: slots[0] }
        };
        self.slots[self.visible(0).start..].chunk_by(follows).map(run_of).collect()
    }

    #[inline(always)]
    fn compute(&self, simd: impl Simd, mut out: MatMut) {
        let Attention { head_dim, kv_heads, .. } = *self.spec;
        let layout = PageLayout { kv_heads, head_dim };
        let group = self.queries.cols() / head_dim;
        let runs = self.runs();
        let origin = self.visible(0).start;
        let pitch = self.slots.len() - origin;
        let mut scores = vec![0.0; self.queries.rows() * group * pitch];

        let keys_of = |run: &Run| {
            let first_slot = run.slot - run.slot % PAGE_SLOTS as u32;
            &self.pages[layout.key_start(first_slot, self.kv_head)..][..head_dim * PAGE_SLOTS]
        };
        let values_of = |run: &Run| {
            &self.pages[layout.value_start(run.slot, self.kv_head)..][..run.positions.len() * head_dim]
        };
        for (index, run) in runs.iter().enumerate() {
            prefetch(runs.get(index + 1).map_or_else(|| values_of(&runs[0]), keys_of));
            let keys = keys_of(run).as_chunks().0;
            let mut all_scores = scores.chunks_mut(pitch);
            for row in 0..self.queries.rows() {
                for (query, scores) in self.queries.row(row).chunks(head_dim).zip(&mut all_scores) {
                    let dots = dots(simd, query, keys);
                    let own = &dots[run.slot as usize % PAGE_SLOTS..][..run.positions.len()];
                    scores[run.positions.start - origin..][..own.len()].copy_from_slice(own);
                }
            }
        }

        for (query, scores) in scores.chunks_mut(pitch).enumerate() {
            let visible = self.visible(query / group);
            let head = self.kv_head * group + query % group;
            self.softmax(simd, head, &mut scores[visible.start - origin..visible.end - origin]);
        }

        (0..out.rows()).for_each(|row| out.row(row).fill(0.0));
        for (index, run) in runs.iter().enumerate() {
            prefetch(runs.get(index + 1).map_or(&[], values_of));
            for (row, weights) in scores.chunks(group * pitch).enumerate() {
                let visible = self.visible(row);
                let seen = visible.start.max(run.positions.start)..visible.end.min(run.positions.end);
                if seen.is_empty() {
                    continue;
                }
                let values = &values_of(run)[(seen.start - run.positions.start) * head_dim..];
                for (out, weights) in out.row(row).chunks_mut(head_dim).zip(weights.chunks(pitch)) {
                    add_weighted(simd, out, &weights[seen.start - origin..seen.end - origin], values);
                }
            }
        }
    }

    /// Turns a query's dot products into its weights.
    #[inline(always)]
    fn softmax(&self, simd: impl Simd, head: usize, scores: &mut [f32]) {
        for score in scores.iter_mut() {
            *score *= self.spec.scale;
        }
        if let Some(cap) = self.spec.score_cap {
            for score in scores.iter_mut() {
                *score = cap * tanh(simd, *score / cap);
            }
        }
        let sink = self.spec.sinks.map_or(f32::NEG_INFINITY, |sinks| sinks[head]);
        let peak = max(scores).max(sink);
        let shrink = 1.0 / (exp_in_place(simd, scores, peak) + exp(simd, sink - peak));
        for score in scores {
            *score *= shrink;
        }
    }
}

/// The dot products of a query with a page's `keys`, which have a line for each channel.
#[inline(always)]
fn dots<S: Simd>(simd: S, query: &[f32], keys: &[[f32; LANES]]) -> [f32; LANES] {
    let mut sums = [simd.floats([0.0; LANES]); SUMS];
    let (query_groups, query_rest) = query.as_chunks::<SUMS>();
    let (key_groups, key_rest) = keys.as_chunks::<SUMS>();
    for (channels, lines) in query_groups.iter().zip(key_groups) {
        for at in 0..SUMS {
            sums[at] = simd.add_scaled(sums[at], simd.floats([channels[at]; LANES]), simd.floats(lines[at]));
        }
    }
    let [mut total, others @ ..] = sums;
    for (channel, line) in query_rest.iter().zip(key_rest) {
        total = simd.add_scaled(total, simd.floats([*channel; LANES]), simd.floats(*line));
    }
    for other in others {
        total = simd.add_scaled(total, simd.floats([1.0; LANES]), other);
    }
    simd.to_array(total)
}

/// Adds each of the first rows of `values`, times its weight.
#[inline(always)]
fn add_weighted(simd: impl Simd, out: &mut [f32], weights: &[f32], values: &[f32]) {
    let head_dim = out.len();
    let (lines, rest) = out.as_chunks_mut::<LANES>();
    let (groups, single_lines) = lines.as_chunks_mut::<SUMS>();
    let mut first = 0;
    for group in groups {
        add_lines(simd, group, weights, &values[first..], head_dim);
        first += SUMS * LANES;
    }
    for line in single_lines {
        add_lines(simd, std::array::from_mut(line), weights, &values[first..], head_dim);
        first += LANES;
    }
    for (out, channel) in rest.iter_mut().zip(first..) {
        for (row, weight) in weights.iter().enumerate() {
            *out += weight * values[row * head_dim + channel];
        }
    }
}

#[inline(always)]
fn add_lines<S: Simd, const COUNT: usize>(
    simd: S,
    out: &mut [[f32; LANES]; COUNT],
    weights: &[f32],
    values: &[f32],
    pitch: usize,
) {
    let mut sums = [simd.floats(out[0]); COUNT];
    for at in 1..COUNT {
        sums[at] = simd.floats(out[at]);
    }
    for (row, weight) in weights.iter().enumerate() {
        let lines = values[row * pitch..][..COUNT * LANES].as_chunks().0;
        for at in 0..COUNT {
            sums[at] = simd.add_scaled(sums[at], simd.floats([*weight; LANES]), simd.floats(lines[at]));
        }
    }
    for at in 0..COUNT {
        out[at] = simd.to_array(sums[at]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{assert_close, noise};

    const TOKENS: usize = 2 * PAGE_SLOTS + 5;

    /// One text's results. It comes `step` tokens at a time, into `slots`.
    fn computed(isa: Isa, spec: Attention, [q, k, v]: [Mat; 3], slots: &[u32], step: usize) -> Vec<f32> {
        let layout = PageLayout { kv_heads: spec.kv_heads, head_dim: spec.head_dim };
        let mut pages = vec![f32::NAN; 8 * layout.page_len()];
        let mut got = vec![f32::NAN; TOKENS * q.cols()];
        let mut out = MatMut::new(&mut got, TOKENS, q.cols());
        for first in (0..TOKENS).step_by(step) {
            let new = first..TOKENS.min(first + step);
            let [q, k, v] = [q, k, v].map(|all| all.slice(new.clone(), 0..all.cols()));
            store(layout, &mut pages, &slots[new.clone()], k, v);
            let segments = &[Segment { queries: 0..new.len(), keys: new.clone(), parent: 0..first }];
            attend(isa, &Attention { segments, ..spec }, out.take_rows(new.len()), q, &pages, slots);
        }
        got
    }

    fn scalar_twin(spec: Attention, [q, k, v]: [Mat; 3]) -> Vec<f32> {
        let mut want = Vec::new();
        for row in 0..TOKENS {
            for head in 0..spec.heads {
                let kv_start = head / (spec.heads / spec.kv_heads) * spec.head_dim;
                let weight_of = |key: usize| {
                    let product =
                        |at| f64::from(q.at(row, head * spec.head_dim + at) * k.at(key, kv_start + at));
                    let score = (0..spec.head_dim).map(product).sum::<f64>() * f64::from(spec.scale);
                    spec.score_cap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh()).exp()
                };
                let seen = (0..=row).filter(|key| spec.window.is_none_or(|window| row - key < window));
                let weights = Vec::from_iter(seen.map(|key| (key, weight_of(key))));
                let sink = spec.sinks.map_or(0.0, |sinks| f64::from(sinks[head]).exp());
                let total = weights.iter().map(|(_, weight)| weight).sum::<f64>() + sink;
                for at in kv_start..kv_start + spec.head_dim {
                    let sum: f64 =
                        weights.iter().map(|(key, weight)| weight * f64::from(v.at(*key, at))).sum();
                    want.push((sum / total) as f32);
                }
            }
        }
        want
    }

    #[test]
    fn it_matches_the_scalar_twin_with_the_same_bits_in_any_slots_and_steps() {
        let in_order = Vec::from_iter(0..TOKENS as u32);
        let scattered = Vec::from_iter((100..105).chain(16..32).chain(50..66));
        for head_dim in [1, LANES - 1, LANES, SUMS * LANES, (SUMS + 1) * LANES + 1] {
            let plain = Attention {
                segments: &[],
                heads: 6,
                kv_heads: 2,
                head_dim,
                scale: 0.4,
                causal: true,
                window: None,
                score_cap: None,
                bias: None,
                sinks: None,
                dropout: None,
            };
            let sinks = noise(4, 6);
            let special = Attention { window: Some(7), score_cap: Some(1.5), sinks: Some(&sinks), ..plain };
            let values = [(1, 6), (2, 2), (3, 2)].map(|(seed, heads)| noise(seed, TOKENS * heads * head_dim));
            let inputs = values.each_ref().map(|values| Mat::new(values, TOKENS, values.len() / TOKENS));
            for spec in [plain, special] {
                for isa in Isa::available() {
                    let whole = computed(isa, spec, inputs, &in_order, TOKENS);
                    assert_close(&whole, &scalar_twin(spec, inputs), 2e-6);
                    assert_eq!(computed(isa, spec, inputs, &scattered, 1), whole);
                    assert_eq!(computed(isa, spec, inputs, &scattered, 10), whole);
                }
            }
        }
    }
}
