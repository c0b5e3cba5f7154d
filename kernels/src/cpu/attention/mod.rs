//! Attention over segments, a task for each segment and head.
//!
//! Scores exist only for one block of queries at a time, so memory is linear in the length.
//! The backward pass computes them again.

mod scores;

use std::ops::Range;

pub use self::scores::QUERY_BLOCK;
use self::scores::Scores;
use super::lanes::LANES;
use super::matmul::{Right, Start, Term, multiply_here};
use super::matrix::MatBuffer;
use super::threads::{share, share_map};
use super::{Isa, Mat, MatMut};
use crate::{Attention, Segment};

pub fn forward(isa: Isa, spec: &Attention, out: MatMut, inputs: [Mat; 3]) {
    share(tasks(spec, out).into_iter(), |(segment, head, out)| {
        Head::new(isa, spec, segment, head, inputs).forward(out);
    });
}

/// Writes the gradients of the queries, keys and values.
pub fn backward(isa: Isa, spec: &Attention, [dq, dk, dv]: [MatMut; 3], d_out: Mat, inputs: [Mat; 3]) {
    let shares = share_map(tasks(spec, dq).into_iter(), |(segment, head, dq)| {
        (segment, head, Head::new(isa, spec, segment, head, inputs).backward(dq, d_out))
    });
    // Heads of a group, and children of a parent, share keys: their shares are summed in a fixed order.
    share([dk, dv].into_iter().enumerate(), |(which, mut out)| {
        (0..out.rows()).for_each(|row| out.row(row).fill(0.0));
        for (segment, head, share) in &shares {
            let (share, channels) = (share[which].mat(), key_channels(spec, *head));
            for (position, row) in spec.segments[*segment].context().enumerate() {
                let sums = &mut out.row(row)[channels.clone()];
                sums.iter_mut().zip(share.row(position)).for_each(|(sum, share)| *sum += share);
            }
        }
    });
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

/// Some queries of a segment, and the positions that any of them sees.
struct Block {
    queries: Range<usize>,
    context: Range<usize>,
}

impl Block {
    /// Its rows of `all`, and rows of zeros up to whole lines of [`Scores`].
    fn copy_queries<'c>(&self, all: Mat, copy: &'c mut MatBuffer) -> Mat<'c> {
        let mut rows = copy.reshape(self.queries.len().next_multiple_of(LANES), all.cols());
        for (row, query) in self.queries.clone().enumerate() {
            rows.row(row).copy_from_slice(all.row(query));
        }
        (self.queries.len()..rows.rows()).for_each(|row| rows.row(row).fill(0.0));
        copy.mat()
    }

    /// Its part of the keys or the values.
    fn seen<'b>(&self, all: &'b MatBuffer) -> Mat<'b> {
        all.mat().slice(self.context.clone(), 0..all.mat().cols())
    }
}

/// One head of one segment, with its context's keys and values copied together.
struct Head<'a> {
    isa: Isa,
    spec: &'a Attention<'a>,
    segment: &'a Segment,
    head: usize,
    /// [queries, context]
    bias: Option<Mat<'a>>,
    queries: Mat<'a>,
    keys: MatBuffer,
    values: MatBuffer,
}

impl<'a> Head<'a> {
    fn new(isa: Isa, spec: &'a Attention, index: usize, head: usize, [q, k, v]: [Mat<'a>; 3]) -> Self {
        let (segment, channels) = (&spec.segments[index], key_channels(spec, head));
        let (rows, len) = (segment.queries.len(), segment.context_len());
        let copy = |source: Mat| {
            let mut copy = MatBuffer::zeros(len, spec.head_dim);
            for (copy, row) in copy.values_mut().chunks_mut(spec.head_dim).zip(segment.context()) {
                copy.copy_from_slice(&source.row(row)[channels.clone()]);
            }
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
            Block { context: self.visible(first).start..self.visible(queries.end - 1).end, queries }
        })
    }

    /// Makes `out` the scaled dot products of the block's `context` with its copied `queries`.
    fn dots(&self, out: &mut Scores, block: &Block, context: &MatBuffer, queries: Mat, scale: f32) {
        let term = Term::float(block.seen(context), Right::Transposed(&queries), scale);
        multiply_here(
            self.isa,
            out.reshape(block.queries.len(), block.context.clone()),
            Start::Zero,
            &[term],
        );
    }

    fn multiply(&self, out: MatMut, start: Start, left: Mat, right: Mat, scale: f32) {
        let right = right.slice(0..left.cols(), 0..right.cols());
        multiply_here(self.isa, out, start, &[Term::float(left, Right::Straight(&right), scale)]);
    }

    /// Fills `weights` with the block's softmax and, under a cap, `slopes` with the cap's derivative.
    fn weigh(&self, block: &Block, queries: Mat, weights: &mut Scores, slopes: &mut Vec<f32>) {
        self.dots(weights, block, &self.keys, queries, self.spec.scale);
        if let Some(cap) = self.spec.score_cap {
            weights.cap(cap, slopes);
        }
        if let Some(bias) = self.bias {
            weights.add(bias.slice(block.queries.clone(), 0..bias.cols()));
        }
        self.isa.vectorize(
            #[inline(always)]
            || weights.softmax(|query| self.visible(block.queries.start + query)),
        );
    }

    fn drop_out(&self, block: &Block, weights: &mut Scores) {
        let Some(dropout) = self.spec.dropout else { return };
        self.isa.vectorize(
            #[inline(always)]
            || {
                weights
                    .drop_out(dropout.for_head(self.head), self.segment.queries.start + block.queries.start)
            },
        );
    }

    fn forward(&self, mut out: MatMut) {
        let (mut queries, mut weights, mut slopes) = Default::default();
        for block in self.blocks() {
            self.weigh(&block, block.copy_queries(self.queries, &mut queries), &mut weights, &mut slopes);
            self.drop_out(&block, &mut weights);
            let out = out.take_rows(block.queries.len());
            self.multiply(out, Start::Zero, weights.mat().transposed(), block.seen(&self.values), 1.0);
        }
    }

    /// Writes `dq`, and returns this head's share of the keys' and the values' gradients.
    fn backward(&self, mut dq: MatMut, d_out: Mat) -> [MatBuffer; 2] {
        let (dim, scale) = (self.spec.head_dim, self.spec.scale);
        let d_out = d_out.slice(self.segment.queries.clone(), self.head * dim..(self.head + 1) * dim);
        let mut shares = [(); 2].map(|()| MatBuffer::zeros(self.segment.context_len(), dim));
        let [mut dk, mut dv] = shares.each_mut().map(MatBuffer::mat_mut);
        let (mut queries, mut d_outs, mut weights, mut slopes, mut d_scores) = Default::default();
        for block in self.blocks() {
            let queries = block.copy_queries(self.queries, &mut queries);
            let d_out = block.copy_queries(d_out, &mut d_outs);
            self.weigh(&block, queries, &mut weights, &mut slopes);
            self.dots(&mut d_scores, &block, &self.values, d_out, 1.0);
            self.drop_out(&block, &mut d_scores);
            self.isa.vectorize(
                #[inline(always)]
                || d_scores.softmax_backward(&mut weights),
            );
            d_scores.values_mut().iter_mut().zip(&slopes).for_each(|(d, slope)| *d *= slope);
            self.drop_out(&block, &mut weights);

            let (dq, d_scores) = (dq.take_rows(block.queries.len()), d_scores.mat());
            self.multiply(dq, Start::Zero, d_scores.transposed(), block.seen(&self.keys), scale);
            self.multiply(dk.slice(block.context.clone(), 0..dim), Start::Kept, d_scores, queries, scale);
            self.multiply(dv.slice(block.context.clone(), 0..dim), Start::Kept, weights.mat(), d_out, 1.0);
        }
        shares
    }
}
