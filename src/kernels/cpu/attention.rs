//! Attention over segments, a task for each segment and head.
//!
//! Scores exist only for one block of queries at a time, so memory is linear in the length.
//! The backward pass computes them again.

use std::ops::Range;

use rayon::prelude::*;

use super::lanes::{LANES, dot, exp_in_place, max};
use super::matmul::{Right, Start, TILE_ROWS, Term, multiply_here};
use super::{Isa, Mat, MatMut};
use crate::kernels::{Attention, Segment};

/// Larger blocks pack the keys less often, but compute more scores that the causal mask hides.
pub const QUERY_BLOCK: usize = 8 * TILE_ROWS;

pub fn forward(isa: Isa, spec: &Attention, out: MatMut, inputs: [Mat; 3]) {
    tasks(spec, out).into_par_iter().with_max_len(1).for_each(|(segment, head, out)| {
        Head::new(isa, spec, segment, head, inputs).forward(out);
    });
}

/// Writes the gradients of the queries, keys and values.
pub fn backward(isa: Isa, spec: &Attention, [dq, mut dk, mut dv]: [MatMut; 3], d_out: Mat, inputs: [Mat; 3]) {
    let shares: Vec<_> = (tasks(spec, dq).into_par_iter().with_max_len(1))
        .map(|(segment, head, dq)| {
            (segment, head, Head::new(isa, spec, segment, head, inputs).backward(dq, d_out))
        })
        .collect();
    // Heads of a group, and children of a parent, share keys: their shares are summed in a fixed order.
    let gather = |out: &mut MatMut, which: usize| {
        (0..out.rows()).for_each(|row| out.row(row).fill(0.0));
        for (segment, head, share) in &shares {
            for (row, share) in spec.segments[*segment].context().zip(share[which].chunks(spec.head_dim)) {
                let sums = &mut out.row(row)[key_channels(spec, *head)];
                sums.iter_mut().zip(share).for_each(|(sum, share)| *sum += share);
            }
        }
    };
    rayon::join(|| gather(&mut dk, 0), || gather(&mut dv, 1));
}

fn tasks<'a>(spec: &Attention, mut out: MatMut<'a>) -> Vec<(usize, usize, MatMut<'a>)> {
    let mut tasks = Vec::new();
    for (index, segment) in spec.segments.iter().enumerate() {
        let mut rows = out.take_rows(segment.queries.len());
        tasks.extend((0..spec.heads).map(|head| (index, head, rows.take_cols(spec.head_dim))));
    }
    assert_eq!(out.rows(), 0, "the segments must cover the queries");
    tasks
}

fn key_channels(spec: &Attention, head: usize) -> Range<usize> {
    let first = head / (spec.heads / spec.kv_heads) * spec.head_dim;
    first..first + spec.head_dim
}

/// Whole vectors: a scalar tail would take as long as the rest of a short row.
fn widened(positions: Range<usize>) -> Range<usize> {
    positions.start / LANES * LANES..positions.end.next_multiple_of(LANES)
}

/// Over the `visible` scores; the others become 0.
#[inline(always)]
fn softmax(row: &mut [f32], visible: Range<usize>) {
    let span = widened(visible.clone());
    row[..span.start].fill(0.0);
    row[span.end..].fill(0.0);
    for first in [span.start, span.end - LANES] {
        for (score, at) in row[first..][..LANES].iter_mut().zip(first as u32..) {
            *score = if (visible.start as u32..visible.end as u32).contains(&at) {
                *score
            } else {
                f32::NEG_INFINITY
            };
        }
    }
    let row = &mut row[span];
    let normalize = exp_in_place(row, max(row)).recip();
    row.iter_mut().for_each(|weight| *weight *= normalize);
}

/// Some queries of a segment, and the [`widened`] positions that any of them sees.
struct Block {
    queries: Range<usize>,
    context: Range<usize>,
}

/// One head of one segment, with its context's keys and values copied together, and [`widened`] by zeros.
struct Head<'a> {
    isa: Isa,
    spec: &'a Attention<'a>,
    segment: &'a Segment,
    head: usize,
    /// [queries, context]
    bias: Option<Mat<'a>>,
    queries: Mat<'a>,
    keys: Vec<f32>,
    values: Vec<f32>,
}

impl<'a> Head<'a> {
    fn new(isa: Isa, spec: &'a Attention, index: usize, head: usize, [q, k, v]: [Mat<'a>; 3]) -> Self {
        let segment = &spec.segments[index];
        let (rows, len) = (segment.queries.len(), segment.context_len());
        let copy = |source: Mat| {
            let mut copy = Vec::with_capacity(widened(0..len).end * spec.head_dim);
            segment
                .context()
                .for_each(|row| copy.extend_from_slice(&source.row(row)[key_channels(spec, head)]));
            copy.resize(widened(0..len).end * spec.head_dim, 0.0);
            copy
        };
        let bias = spec.bias.map(|bias| Mat::new(&bias[index][head * rows * len..][..rows * len], rows, len));
        let queries = q.slice(segment.queries.clone(), head * spec.head_dim..(head + 1) * spec.head_dim);
        Self { isa, spec, segment, head, bias, queries, keys: copy(k), values: copy(v) }
    }

    fn visible(&self, query: usize) -> Range<usize> {
        self.spec.visible(self.segment.parent.len() + query, self.segment.context_len())
    }

    fn blocks(&self) -> impl Iterator<Item = Block> {
        (0..self.queries.rows()).step_by(QUERY_BLOCK).map(|first| {
            let queries = first..self.queries.rows().min(first + QUERY_BLOCK);
            Block { context: widened(self.visible(first).start..self.visible(queries.end - 1).end), queries }
        })
    }

    /// The block's part of the keys or the values.
    fn seen<'b>(&self, all: &'b [f32], block: &Block) -> Mat<'b> {
        let dim = self.spec.head_dim;
        Mat::new(all, all.len() / dim, dim).slice(block.context.clone(), 0..dim)
    }

    /// Makes `out` [queries, context] the scaled dot products of `left`'s rows with `right`'s.
    fn dots(&self, out: &mut Vec<f32>, left: Mat, right: Mat, scale: f32) {
        out.resize(left.rows() * right.rows(), 0.0);
        let out = MatMut::new(out, left.rows(), right.rows());
        multiply_here(self.isa, out, Start::Zero, &[Term::float(left, Right::Transposed(&right), scale)]);
    }

    fn product(&self, out: MatMut, start: Start, left: Mat, right: Mat, scale: f32) {
        multiply_here(self.isa, out, start, &[Term::float(left, Right::Straight(&right), scale)]);
    }

    /// Fills `weights` with the block's softmax and, under a cap, `slopes` with the cap's derivative.
    fn weigh(&self, block: &Block, weights: &mut Vec<f32>, slopes: &mut Vec<f32>) {
        let queries = self.queries.slice(block.queries.clone(), 0..self.spec.head_dim);
        self.dots(weights, queries, self.seen(&self.keys, block), self.spec.scale);
        if let Some(cap) = self.spec.score_cap {
            slopes.clear();
            slopes.extend(weights.iter_mut().map(|score| {
                let bounded = (*score / cap).tanh();
                *score = cap * bounded;
                1.0 - bounded * bounded
            }));
        }
        self.isa.vectorize(
            #[inline(always)]
            || {
                for (row, query) in weights.chunks_mut(block.context.len()).zip(block.queries.clone()) {
                    let visible = self.visible(query);
                    let own = visible.start - block.context.start..visible.end - block.context.start;
                    if let Some(bias) = self.bias {
                        row[own.clone()]
                            .iter_mut()
                            .zip(&bias.row(query)[visible])
                            .for_each(|(score, bias)| *score += bias);
                    }
                    softmax(row, own);
                }
            },
        );
    }

    fn drop_out(&self, block: &Block, weights: &mut [f32]) {
        let Some(dropout) = self.spec.dropout else { return };
        for (row, query) in weights.chunks_mut(block.context.len()).zip(block.queries.clone()) {
            let factor = dropout.for_head(self.head).factors(self.segment.queries.start + query);
            self.isa.vectorize(
                #[inline(always)]
                || {
                    for (weight, position) in row.iter_mut().zip(block.context.clone()) {
                        *weight *= factor(position);
                    }
                },
            );
        }
    }

    fn forward(&self, mut out: MatMut) {
        let (mut weights, mut slopes) = (Vec::new(), Vec::new());
        for block in self.blocks() {
            self.weigh(&block, &mut weights, &mut slopes);
            self.drop_out(&block, &mut weights);
            let weights = Mat::new(&weights, block.queries.len(), block.context.len());
            self.product(
                out.take_rows(weights.rows()),
                Start::Zero,
                weights,
                self.seen(&self.values, &block),
                1.0,
            );
        }
    }

    /// Writes `dq`, and returns this head's share of the keys' and the values' gradients.
    fn backward(&self, mut dq: MatMut, d_out: Mat) -> [Vec<f32>; 2] {
        let (dim, len, scale) = (self.spec.head_dim, self.keys.len() / self.spec.head_dim, self.spec.scale);
        let d_out = d_out.slice(self.segment.queries.clone(), self.head * dim..(self.head + 1) * dim);
        let mut shares = [vec![0.0; len * dim], vec![0.0; len * dim]];
        let [mut dk, mut dv] = shares.each_mut().map(|share| MatMut::new(share, len, dim));
        let (mut weights, mut slopes, mut d_scores) = (Vec::new(), Vec::new(), Vec::new());
        for block in self.blocks() {
            let (rows, cols) = (block.queries.len(), block.context.len());
            let [queries, d_out] = [self.queries, d_out].map(|all| all.slice(block.queries.clone(), 0..dim));
            self.weigh(&block, &mut weights, &mut slopes);
            self.dots(&mut d_scores, d_out, self.seen(&self.values, &block), 1.0);
            self.drop_out(&block, &mut d_scores);
            for (d_scores, weights) in d_scores.chunks_mut(cols).zip(weights.chunks(cols)) {
                self.isa.vectorize(
                    #[inline(always)]
                    || {
                        let mean = dot(d_scores, weights);
                        d_scores.iter_mut().zip(weights).for_each(|(d, weight)| *d = (*d - mean) * weight);
                    },
                );
            }
            d_scores.iter_mut().zip(&slopes).for_each(|(d, slope)| *d *= slope);
            self.drop_out(&block, &mut weights);

            let (weights, d_scores) = (Mat::new(&weights, rows, cols), Mat::new(&d_scores, rows, cols));
            self.product(dq.take_rows(rows), Start::Zero, d_scores, self.seen(&self.keys, &block), scale);
            self.product(
                dk.slice(block.context.clone(), 0..dim),
                Start::Kept,
                d_scores.transposed(),
                queries,
                scale,
            );
            self.product(
                dv.slice(block.context.clone(), 0..dim),
                Start::Kept,
                weights.transposed(),
                d_out,
                1.0,
            );
        }
        shares
    }
}
