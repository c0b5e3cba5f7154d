//! One head's work on one chunk of tokens.
//!
//! Token `t` adds `kₜ Δₜᵀ` to the state. `D[t, s]` is what has decayed from token `s` to token `t`, `Γ` is that
//! from the chunk's first state `S`, and `E` is that up to the chunk's end. Then:
//!
//! ```text
//! U = V − ΓK·S − M·Δ      Δ = βU      M = D ⊙ K·Kᵀ, below the diagonal
//! O = ΓQ·S + P·Δ                      P = D ⊙ Q·Kᵀ
//! last state = Γ[last] S + (EK)ᵀ·Δ
//! ```

use super::matrix::{Matrix, add_scaled, multiply};
use crate::cpu::lanes::dot;
use crate::cpu::matmul::Start;
use crate::cpu::{Isa, Mat, MatMut};

/// What has decayed below this is dropped, which keeps slow subnormals out of later products.
const NEGLIGIBLE: f32 = 1e-15;

pub struct Tokens<'a> {
    pub q: Mat<'a>,
    pub k: Mat<'a>,
    pub v: Mat<'a>,
    pub alphas: Vec<f32>,
    pub betas: Vec<f32>,
}

pub struct Chunk<'a> {
    isa: Isa,
    pub tokens: Tokens<'a>,
    /// `S`
    state: Matrix,
    /// `D`
    decays: Matrix,
    /// `Γ`
    from_start: Vec<f32>,
    /// `M`
    overlaps: Matrix,
    /// `U`
    errors: Matrix,
    /// `Δ`
    updates: Matrix,
}

pub struct ChunkGradients {
    pub d_state: Matrix,
    pub d_log_alphas: Vec<f32>,
    pub d_betas: Vec<f32>,
}

#[inline(always)]
fn decayed(value: f32, alpha: f32) -> f32 {
    let product = value * alpha;
    if product < NEGLIGIBLE { 0.0 } else { product }
}

/// `D` and `Γ`. As products they stay exact where differences of summed logarithms would not.
#[inline(always)]
fn decays_of(alphas: &[f32]) -> (Matrix, Vec<f32>) {
    let len = alphas.len();
    let mut decays = Matrix::zeros(len, len);
    let mut line = vec![0.0; len];
    let mut from_start = Vec::with_capacity(len);
    for (token, alpha) in alphas.iter().enumerate() {
        line.iter_mut().for_each(|value| *value = decayed(*value, *alpha));
        line[token] = 1.0;
        decays.row_mut(token).copy_from_slice(&line);
        from_start.push(decayed(from_start.last().copied().unwrap_or(1.0), *alpha));
    }
    (decays, from_start)
}

impl<'a> Chunk<'a> {
    /// Finds the tokens' updates, given the state before them.
    pub fn solve(isa: Isa, tokens: Tokens<'a>, state: Matrix) -> Self {
        isa.vectorize(
            #[inline(always)]
            || {
                let Tokens { k, v, .. } = tokens;
                let (decays, from_start) = decays_of(&tokens.alphas);
                let overlaps = Matrix::of_dots(isa, k, k).times(&decays).without_diagonal();
                let negated_keys = Matrix::scaled(k, |token| -from_start[token]);
                let mut errors = Matrix::zeros(v.rows(), v.cols());
                multiply(isa, errors.as_mut(), Start::Copy(v), [[negated_keys.as_mat(), state.as_mat()]]);
                let mut updates = Matrix::zeros(v.rows(), v.cols());
                for (token, beta) in tokens.betas.iter().enumerate() {
                    let error = errors.row_mut(token);
                    for (earlier, overlap) in overlaps.row(token)[..token].iter().enumerate() {
                        add_scaled(error, -overlap, updates.row(earlier));
                    }
                    add_scaled(updates.row_mut(token), *beta, error);
                }
                Self { isa, tokens, state, decays, from_start, overlaps, errors, updates }
            },
        )
    }

    fn len(&self) -> usize {
        self.from_start.len()
    }

    /// `E`
    fn to_end(&self) -> &[f32] {
        self.decays.row(self.len() - 1)
    }

    /// `P`
    #[inline(always)]
    fn scores(&self) -> Matrix {
        Matrix::of_dots(self.isa, self.tokens.q, self.tokens.k).times(&self.decays)
    }

    pub fn write_outputs(&self, out: MatMut) {
        self.isa.vectorize(
            #[inline(always)]
            || {
                let queries = Matrix::scaled(self.tokens.q, |token| self.from_start[token]);
                let scores = self.scores();
                let factors =
                    [[queries.as_mat(), self.state.as_mat()], [scores.as_mat(), self.updates.as_mat()]];
                multiply(self.isa, out, Start::Zero, factors);
            },
        );
    }

    pub fn last_state(&self) -> Matrix {
        self.isa.vectorize(
            #[inline(always)]
            || {
                let keys = Matrix::scaled(self.tokens.k, |token| self.to_end()[token]);
                let mut state = Matrix::scaled(self.state.as_mat(), |_| self.from_start[self.len() - 1]);
                let factors = [[keys.as_mat().transposed(), self.updates.as_mat()]];
                multiply(self.isa, state.as_mut(), Start::Kept, factors);
                state
            },
        )
    }

    /// It adds to the gradients of the queries and of the keys, and writes that of the values.
    pub fn backward(&self, d_out: Mat, d_last_state: &Matrix, outs: [MatMut; 3]) -> ChunkGradients {
        self.isa.vectorize(
            #[inline(always)]
            || self.inlined_backward(d_out, d_last_state, outs),
        )
    }

    #[inline(always)]
    fn inlined_backward(&self, d_out: Mat, d_last_state: &Matrix, outs: [MatMut; 3]) -> ChunkGradients {
        let Self { isa, state, decays, from_start, updates, .. } = self;
        let Tokens { q, k, .. } = self.tokens;
        let [mut dq, mut dk, mut dv] = outs;
        let to_end = self.to_end();
        let scores = self.scores();
        let (d_errors, d_betas) = self.errors_gradient(&scores, d_out, d_last_state);
        let negated = Matrix::scaled(d_errors.as_mat(), |_| -1.0);

        // These reach the queries and the keys through the first state and the last.
        let read_by_queries = Matrix::of_dots(*isa, d_out, state.as_mat());
        let read_by_keys = Matrix::of_dots(*isa, negated.as_mat(), state.as_mat());
        let written = Matrix::of_dots(*isa, updates.as_mat(), d_last_state.as_mat());
        let mut after_start = Vec::with_capacity(self.len());
        let mut before_end = Vec::with_capacity(self.len());
        for token in 0..self.len() {
            dv.row(token).copy_from_slice(d_errors.row(token));
            add_scaled(dq.row(token), from_start[token], read_by_queries.row(token));
            add_scaled(dk.row(token), from_start[token], read_by_keys.row(token));
            add_scaled(dk.row(token), to_end[token], written.row(token));
            let read =
                dot(q.row(token), read_by_queries.row(token)) + dot(k.row(token), read_by_keys.row(token));
            after_start.push(from_start[token] * read);
            before_end.push(to_end[token] * dot(k.row(token), written.row(token)));
        }

        // These reach them through the pairs of tokens.
        let d_scores = Matrix::of_dots(*isa, d_out, updates.as_mat());
        let d_overlaps = Matrix::of_dots(*isa, negated.as_mat(), updates.as_mat());
        let mut by_pair = scores.times(&d_scores);
        add_scaled(by_pair.values_mut(), 1.0, self.overlaps.clone().times(&d_overlaps).values());
        let d_query_dots = d_scores.times(decays);
        let d_key_dots = symmetric(d_overlaps.times(decays).without_diagonal(), self.len());
        multiply(*isa, dq, Start::Kept, [[d_query_dots.as_mat(), k]]);
        multiply(*isa, dk, Start::Kept, [[d_query_dots.as_mat().transposed(), q], [d_key_dots.as_mat(), k]]);

        let whole = from_start[self.len() - 1];
        let mut d_state = Matrix::scaled(d_last_state.as_mat(), |_| whole);
        let throughout = dot(d_state.values(), state.values());
        let [queries, keys] = [q, k].map(|side| Matrix::scaled(side, |token| from_start[token]));
        let factors =
            [[queries.as_mat().transposed(), d_out], [keys.as_mat().transposed(), negated.as_mat()]];
        multiply(*isa, d_state.as_mut(), Start::Kept, factors);

        let spans = Spans { throughout, after_start, before_end, by_pair };
        ChunkGradients { d_state, d_log_alphas: spans.by_token(), d_betas }
    }

    /// The gradients of `U` and of `β`. Each token's update has changed the later tokens' errors.
    #[inline(always)]
    fn errors_gradient(&self, scores: &Matrix, d_out: Mat, d_last_state: &Matrix) -> (Matrix, Vec<f32>) {
        let keys = Matrix::scaled(self.tokens.k, |token| self.to_end()[token]);
        let mut d_updates = Matrix::zeros(d_out.rows(), d_out.cols());
        let factors = [[scores.as_mat().transposed(), d_out], [keys.as_mat(), d_last_state.as_mat()]];
        multiply(self.isa, d_updates.as_mut(), Start::Zero, factors);
        let mut d_errors = Matrix::zeros(d_out.rows(), d_out.cols());
        let mut d_betas = vec![0.0; self.len()];
        for token in (0..self.len()).rev() {
            let d_update = d_updates.row_mut(token);
            for later in token + 1..self.len() {
                add_scaled(d_update, -self.overlaps.row(later)[token], d_errors.row(later));
            }
            d_betas[token] = dot(d_update, self.errors.row(token));
            add_scaled(d_errors.row_mut(token), self.tokens.betas[token], d_update);
        }
        (d_errors, d_betas)
    }
}

/// Mirrors what lies below the diagonal.
#[inline(always)]
fn symmetric(mut lower: Matrix, len: usize) -> Matrix {
    for row in 0..len {
        for col in 0..row {
            lower.row_mut(col)[row] = lower.row(row)[col];
        }
    }
    lower
}

/// Each decay times its gradient, by the span of tokens over which it decays.
struct Spans {
    throughout: f32,
    /// From the first state up to each token.
    after_start: Vec<f32>,
    /// From after each token up to the last state.
    before_end: Vec<f32>,
    /// From after the column's token up to the row's.
    by_pair: Matrix,
}

impl Spans {
    /// The gradient of each token's `log α`, which is the sum over the spans that hold the token.
    #[inline(always)]
    fn by_token(mut self) -> Vec<f32> {
        let mut gradients = vec![0.0; self.after_start.len()];
        let mut from_start = self.throughout;
        for token in (0..gradients.len()).rev() {
            from_start += self.after_start[token];
            add_scaled(&mut self.before_end, 1.0, self.by_pair.row(token));
            gradients[token] = from_start + self.before_end[..token].iter().sum::<f32>();
        }
        gradients
    }
}
