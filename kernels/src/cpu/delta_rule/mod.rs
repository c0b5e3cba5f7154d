//! The gated delta rule, a chunk of tokens at a time, so that most of its work is matmuls.
//!
//! A job has one key head of one tree. The backward pass computes a run's states again and holds one for each
//! chunk, so its memory is linear in the length.

mod chunk;
mod matrix;
#[cfg(test)]
mod tests;

use std::ops::Range;

use self::chunk::{Chunk, ChunkGradients, Tokens};
use self::matrix::Matrix;
use super::threads::share_alone;
use super::{Isa, Mat, MatMut};
use crate::{DeltaRule, Run, Tree};

/// A longer chunk packs the state less often, and has more pairs of tokens.
pub const CHUNK: usize = 48;

#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub q: Mat<'a>,
    pub k: Mat<'a>,
    pub v: Mat<'a>,
    pub a: Mat<'a>,
    pub b: Mat<'a>,
}

pub struct Gradients<'a> {
    pub dq: MatMut<'a>,
    pub dk: MatMut<'a>,
    pub dv: MatMut<'a>,
    pub da: MatMut<'a>,
    pub db: MatMut<'a>,
}

/// `states` has a row for each slot, with all heads' states side by side.
pub fn forward(isa: Isa, spec: &DeltaRule, inputs: Inputs, out: MatMut, states: MatMut) {
    let outs = deal_out(spec, out, |tree| tree.rows.len());
    let states = deal_out(spec, states, |tree| tree.slots.len());
    let jobs = Vec::from_iter(jobs(spec).zip(outs).zip(states));
    share_alone(jobs.into_iter(), |(((tree, key_head), mut out), mut states)| {
        for index in heads_of(spec, key_head) {
            let head = Head { isa, spec, inputs, tree, index };
            head.forward(out.take_cols(spec.value_dim), states.take_cols(spec.state_len()));
        }
    });
}

/// `states` is as the forward pass left it.
pub fn backward(isa: Isa, spec: &DeltaRule, inputs: Inputs, [states, d_out]: [Mat; 2], gradients: Gradients) {
    let Gradients { dq, dk, dv, da, db } = gradients;
    let [dq, dk, dv, da, db] = [dq, dk, dv, da, db].map(|all| deal_out(spec, all, |tree| tree.rows.len()));
    let parts = dq.into_iter().zip(dk).zip(dv).zip(da).zip(db);
    let parts = parts.map(|((((dq, dk), dv), da), db)| Gradients { dq, dk, dv, da, db });
    let jobs = Vec::from_iter(jobs(spec).zip(parts));
    share_alone(jobs.into_iter(), |((tree, key_head), mut all)| {
        let tokens = tree.rows.len();
        for row in 0..tokens {
            all.dq.row(row).fill(0.0);
            all.dk.row(row).fill(0.0);
        }
        for index in heads_of(spec, key_head) {
            let own = Gradients {
                dq: all.dq.slice(0..tokens, 0..spec.key_dim),
                dk: all.dk.slice(0..tokens, 0..spec.key_dim),
                dv: all.dv.take_cols(spec.value_dim),
                da: all.da.take_cols(1),
                db: all.db.take_cols(1),
            };
            Head { isa, spec, inputs, tree, index }.backward(states, d_out, own);
        }
    });
}

fn jobs<'a>(spec: &'a DeltaRule) -> impl Iterator<Item = (&'a Tree, usize)> {
    spec.runs.trees.iter().flat_map(|tree| (0..spec.key_heads).map(move |key_head| (tree, key_head)))
}

/// Each job's part of a matrix whose rows are the trees', and whose columns are the key heads'.
fn deal_out<'a>(spec: &DeltaRule, mut all: MatMut<'a>, rows_of: impl Fn(&Tree) -> usize) -> Vec<MatMut<'a>> {
    let width = all.cols() / spec.key_heads;
    let mut parts = Vec::new();
    for tree in &spec.runs.trees {
        let mut band = all.take_rows(rows_of(tree));
        parts.extend((0..spec.key_heads).map(|_| band.take_cols(width)));
    }
    parts
}

fn heads_of(spec: &DeltaRule, key_head: usize) -> Range<usize> {
    key_head * spec.group_size()..(key_head + 1) * spec.group_size()
}

fn chunks_of(run: &Run) -> impl Iterator<Item = Range<usize>> {
    run.rows.clone().step_by(CHUNK).map(|first| first..run.rows.end.min(first + CHUNK))
}

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

/// One value head of one tree.
struct Head<'a> {
    isa: Isa,
    spec: &'a DeltaRule<'a>,
    inputs: Inputs<'a>,
    tree: &'a Tree,
    index: usize,
}

impl<'a> Head<'a> {
    fn runs(&self) -> &'a [Run] {
        &self.spec.runs.runs[self.tree.runs.clone()]
    }

    /// The rows of the batch as rows of the tree.
    fn in_tree(&self, rows: &Range<usize>) -> Range<usize> {
        rows.start - self.tree.rows.start..rows.end - self.tree.rows.start
    }

    fn value_cols(&self) -> Range<usize> {
        self.index * self.spec.value_dim..(self.index + 1) * self.spec.value_dim
    }

    fn state(&self, values: Option<&[f32]>) -> Matrix {
        let mut state = Matrix::zeros(self.spec.key_dim, self.spec.value_dim);
        if let Some(values) = values {
            state.values_mut().copy_from_slice(values);
        }
        state
    }

    /// What softplus is applied to.
    fn step_size_input(&self, row: usize) -> f32 {
        self.inputs.a.row(row)[self.index] + self.spec.biases[self.index]
    }

    fn tokens(&self, rows: Range<usize>) -> Tokens<'a> {
        let first_col = self.index / self.spec.group_size() * self.spec.key_dim;
        let key_cols = first_col..first_col + self.spec.key_dim;
        let decay = |row| (-self.spec.rates[self.index] * softplus(self.step_size_input(row))).exp();
        Tokens {
            q: self.inputs.q.slice(rows.clone(), key_cols.clone()),
            k: self.inputs.k.slice(rows.clone(), key_cols),
            v: self.inputs.v.slice(rows.clone(), self.value_cols()),
            alphas: rows.clone().map(decay).collect(),
            betas: rows.map(|row| sigmoid(self.inputs.b.row(row)[self.index])).collect(),
        }
    }

    fn forward(&self, mut out: MatMut, mut states: MatMut) {
        let first_slot = self.tree.slots.start;
        for run in self.runs() {
            let mut state = self.state(run.from.map(|slot| &*states.row(slot - first_slot)));
            for rows in chunks_of(run) {
                let out = out.slice(self.in_tree(&rows), 0..self.spec.value_dim);
                let chunk = Chunk::solve(self.isa, self.tokens(rows), state);
                chunk.write_outputs(out);
                state = chunk.last_state();
            }
            if let Some(slot) = run.to {
                states.row(slot - first_slot).copy_from_slice(state.values());
            }
        }
    }

    /// It adds to the gradients of the queries and the keys, and writes the others.
    fn backward(&self, states: Mat, d_out: Mat, mut gradients: Gradients) {
        let first_slot = self.tree.slots.start;
        let len = self.spec.state_len();
        let mut d_slots = Matrix::zeros(self.tree.slots.len(), len);
        for run in self.runs().iter().rev() {
            let mut chunks: Vec<(Range<usize>, Chunk)> = Vec::new();
            for rows in chunks_of(run) {
                let state = match chunks.last() {
                    Some((_, before)) => before.last_state(),
                    None => self.state(run.from.map(|slot| &states.row(slot)[self.index * len..][..len])),
                };
                chunks.push((rows.clone(), Chunk::solve(self.isa, self.tokens(rows), state)));
            }
            let mut d_state = self.state(run.to.map(|slot| d_slots.row(slot - first_slot)));
            for (rows, chunk) in chunks.into_iter().rev() {
                d_state = self.chunk_backward(rows, &chunk, d_out, &d_state, &mut gradients);
            }
            if let Some(slot) = run.from {
                for (sum, value) in d_slots.row_mut(slot - first_slot).iter_mut().zip(d_state.values()) {
                    *sum += value;
                }
            }
        }
    }

    /// Returns the gradient of the chunk's first state, given that of its last.
    fn chunk_backward(
        &self,
        rows: Range<usize>,
        chunk: &Chunk,
        d_out: Mat,
        d_last_state: &Matrix,
        gradients: &mut Gradients,
    ) -> Matrix {
        let own_rows = self.in_tree(&rows);
        let outs = [
            gradients.dq.slice(own_rows.clone(), 0..self.spec.key_dim),
            gradients.dk.slice(own_rows.clone(), 0..self.spec.key_dim),
            gradients.dv.slice(own_rows.clone(), 0..self.spec.value_dim),
        ];
        let ChunkGradients { d_state, d_log_alphas, d_betas } =
            chunk.backward(d_out.slice(rows.clone(), self.value_cols()), d_last_state, outs);
        for (token, (row, own_row)) in rows.zip(own_rows).enumerate() {
            let slope = -self.spec.rates[self.index] * sigmoid(self.step_size_input(row));
            let beta = chunk.tokens.betas[token];
            gradients.da.row(own_row)[0] = d_log_alphas[token] * slope;
            gradients.db.row(own_row)[0] = d_betas[token] * beta * (1.0 - beta);
        }
        d_state
    }
}
