//! An adapter's second matmul. Its dot products would be too short to pay for their sums across lanes, so here
//! each column has a lane.

use bytemuck::cast;

use crate::cpu::{LANES, Mat, MatMut, Simd, prefetch};

/// B's rows are asked for this many rows before they are used.
const ROWS_AHEAD: usize = 2 * LANES;

/// Adds `scale × reduced · bᵀ`.
#[inline(always)]
pub fn add_product(simd: impl Simd, mut out: MatMut, reduced: Mat, b: Mat, scale: f32) {
    for first_col in (0..b.rows()).step_by(LANES) {
        let cols = first_col..b.rows().min(first_col + LANES);
        (cols.start + ROWS_AHEAD..b.rows().min(cols.end + ROWS_AHEAD)).for_each(|col| prefetch(b.row(col)));
        for first in (0..b.cols()).step_by(LANES) {
            let depth = first..b.cols().min(first + LANES);
            let mut square = [[0.0_f32; LANES]; LANES];
            for (line, col) in square.iter_mut().zip(cols.clone()) {
                let values = &b.row(col)[depth.clone()];
                match values.first_chunk() {
                    Some(whole) => *line = *whole,
                    None => line[..values.len()].copy_from_slice(values),
                }
            }
            let lines: [[f32; LANES]; LANES] = cast(simd.transpose(&cast(square)));
            for row in 0..out.rows() {
                let factors = &reduced.row(row)[depth.clone()];
                let sums = match factors.first_chunk::<LANES>() {
                    Some(whole) => weighted_sum(simd, whole, &lines),
                    None => weighted_sum(simd, factors, &lines),
                };
                let out = &mut out.row(row)[cols.clone()];
                match out.first_chunk_mut::<LANES>() {
                    Some(whole) => add_scaled(whole, scale, sums),
                    None => add_scaled(out, scale, sums),
                }
            }
        }
    }
}

#[inline(always)]
fn weighted_sum(simd: impl Simd, factors: &[f32], lines: &[[f32; LANES]; LANES]) -> [f32; LANES] {
    let mut sums = simd.floats([0.0; LANES]);
    for (factor, line) in factors.iter().zip(lines) {
        sums = simd.add_scaled(sums, simd.floats([*factor; LANES]), simd.floats(*line));
    }
    simd.to_array(sums)
}

#[inline(always)]
fn add_scaled(out: &mut [f32], scale: f32, sums: [f32; LANES]) {
    for (out, sum) in out.iter_mut().zip(&sums) {
        *out += scale * sum;
    }
}
