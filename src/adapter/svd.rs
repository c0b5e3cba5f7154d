//! The largest singular vectors of a matrix, by random subspace iteration (Halko, Martinsson and Tropp).

use candle_core::{DType, Device::Cpu, Tensor};

use crate::error::Result;
use peft_kernels::random::Key;

/// Weights have flat spectra, so the subspace is much wider than the rank.
const EXTRA_VECTORS: usize = 32;
const ITERATIONS: usize = 8;
/// Jacobi's method needs fewer than ten; the limit is for weights that are not finite.
const MAX_SWEEPS: usize = 30;
/// A share of a vector's length below which there is only rounding.
const NEGLIGIBLE: f64 = 1e-9;

pub(super) type Rows = Vec<Vec<f64>>;

/// `[U·√S, √S·Vᵀ]` for the `rank` largest singular values, of which `matrix` has at least as many.
pub fn factors(matrix: &Tensor, rank: usize, key: Key) -> Result<[Tensor; 2]> {
    let (rows, cols) = matrix.dims2()?;
    let width = (rank + EXTRA_VECTORS).min(rows).min(cols);
    let times = |vectors: &Rows, matrix: &Tensor| -> Result<Rows> {
        Ok(to_tensor(vectors)?.matmul(matrix)?.to_dtype(DType::F64)?.to_vec2()?)
    };
    let random = |index| key.with(index).uniform(cols, 1.0).into_iter().map(f64::from).collect();
    let (mut left, mut right): (Rows, Rows) = (Vec::new(), (0..width as u64).map(random).collect());
    for _ in 0..=ITERATIONS {
        left = orthonormal(times(&orthonormal(right), &matrix.t()?)?);
        right = times(&left, matrix)?;
    }
    rotate_apart(&mut right, &mut left);

    let mut triples: Vec<_> = left.iter().zip(&right).map(|(u, v)| (dot(v, v).sqrt(), u, v)).collect();
    triples.sort_by(|a, b| b.0.total_cmp(&a.0));
    let balanced = |(value, u, v): &(f64, &Vec<f64>, &Vec<f64>)| {
        let root = value.sqrt().max(f64::MIN_POSITIVE);
        (u.iter().map(|one| one * root).collect(), v.iter().map(|one| one / root).collect())
    };
    let (left, right): (Rows, Rows) = triples.iter().take(rank).map(balanced).unzip();
    Ok([to_tensor(&left)?.t()?.contiguous()?, to_tensor(&right)?])
}

fn to_tensor(rows: &Rows) -> Result<Tensor> {
    let values = rows.iter().flatten().map(|value| *value as f32);
    Ok(Tensor::from_iter(values, &Cpu)?.reshape((rows.len(), ()))?)
}

pub(super) fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// By Gram and Schmidt. A row that depends on the earlier ones becomes zero.
fn orthonormal(rows: Rows) -> Rows {
    let mut done: Rows = Vec::new();
    for mut row in rows {
        let length = dot(&row, &row).sqrt();
        for earlier in &done {
            let share = dot(&row, earlier);
            row.iter_mut().zip(earlier).for_each(|(value, earlier)| *value -= share * earlier);
        }
        let rest = dot(&row, &row).sqrt();
        let factor = if rest > NEGLIGIBLE * length { rest.recip() } else { 0.0 };
        done.push(row.into_iter().map(|value| value * factor).collect());
    }
    done
}

/// Rotates pairs of `rows` until all are orthogonal, by Jacobi's method, and `partners` alike.
fn rotate_apart(rows: &mut Rows, partners: &mut Rows) {
    for _ in 0..MAX_SWEEPS {
        let mut is_done = true;
        for (i, j) in (0..rows.len()).flat_map(|j| (0..j).map(move |i| (i, j))) {
            let [ii, jj, ij] = [(i, i), (j, j), (i, j)].map(|(a, b)| dot(&rows[a], &rows[b]));
            if ij.abs() > NEGLIGIBLE * (ii * jj).sqrt() {
                let angle = 0.5 * (2.0 * ij / (ii - jj)).atan();
                rotate(rows, [i, j], angle);
                rotate(partners, [i, j], angle);
                is_done = false;
            }
        }
        if is_done {
            return;
        }
    }
}

/// `i` is below `j`.
fn rotate(rows: &mut Rows, [i, j]: [usize; 2], angle: f64) {
    let ((sin, cos), (before, after)) = (angle.sin_cos(), rows.split_at_mut(j));
    for (a, b) in before[i].iter_mut().zip(&mut after[0]) {
        (*a, *b) = (cos * *a + sin * *b, cos * *b - sin * *a);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{assert_close, noise};

    #[test]
    fn a_matrix_of_lower_rank_than_is_asked_for_comes_back_whole() {
        let random = |seed, rows, cols| Tensor::from_vec(noise(seed, rows * cols), (rows, cols), &Cpu);
        let flat = |matrix: &Tensor| matrix.flatten_all().unwrap().to_vec1::<f32>().unwrap();
        let of_rank_two = random(1, 70, 2).unwrap().matmul(&random(2, 2, 50).unwrap()).unwrap();
        for matrix in [of_rank_two.zeros_like().unwrap(), of_rank_two] {
            let [b, a] = factors(&matrix, 5, Key::new(0)).unwrap();
            assert_close(&flat(&b.matmul(&a).unwrap()), &flat(&matrix), 1e-5);
        }
    }
}
