//! The largest singular vectors of a matrix, by random subspace iteration (Halko, Martinsson and Tropp).

use candle_core::{DType, Device::Cpu, Tensor};
use nalgebra::DMatrix;
use peft_kernels::random::Key;

use crate::error::Result;

/// Weights have flat spectra, so the subspace is much wider than the rank.
const EXTRA_VECTORS: usize = 32;
const ITERATIONS: usize = 8;

/// The factors of a matrix's best approximation `B·A` of some rank.
pub struct Factors {
    /// `U·√S`.
    pub b: Tensor,
    /// `√S·Vᵀ`.
    pub a: Tensor,
}

/// Keeps the `rank` largest singular values, of which `matrix` has at least as many. A matrix that is not finite
/// gives `None`.
pub fn factors(matrix: &Tensor, rank: usize, key: Key) -> Result<Option<Factors>> {
    let (rows, cols) = matrix.dims2()?;
    let width = (rank + EXTRA_VECTORS).min(rows).min(cols);
    // The matmuls with the large matrix stay in candle and in f32, where they use all threads.
    let transposed = matrix.t()?;
    let times = |vectors: &DMatrix<f64>, right_factor: &Tensor| {
        rows_to_columns(&columns_to_rows(vectors)?.matmul(right_factor)?)
    };

    let random = (0..width as u64).flat_map(|index| key.with(index).uniform(cols, 1.0)).map(f64::from);
    let mut right = DMatrix::from_iterator(cols, width, random);
    let mut left = DMatrix::zeros(rows, width);
    for _ in 0..=ITERATIONS {
        left = times(&right.qr().q(), &transposed)?.qr().q();
        right = times(&left, matrix)?;
    }
    if !right.iter().all(|value| value.is_finite()) {
        return Ok(None);
    }

    // Now `matrix ≈ left·rightᵀ` with an orthonormal `left`, and `right = V·S·Wᵀ` gives `U = left·W`.
    let svd = right.svd(true, true);
    let (Some(v), Some(w_transposed)) = (svd.u, svd.v_t) else { return Ok(None) };
    let roots = DMatrix::from_diagonal(&svd.singular_values.rows(0, rank).map(f64::sqrt));
    let b = left * w_transposed.rows(0, rank).transpose() * &roots;
    let a = v.columns(0, rank).into_owned() * roots;
    Ok(Some(Factors { b: columns_to_rows(&b)?.t()?.contiguous()?, a: columns_to_rows(&a)? }))
}

/// The transpose, in f32. nalgebra stores a matrix by columns, and candle by rows.
pub fn columns_to_rows(matrix: &DMatrix<f64>) -> Result<Tensor> {
    let shape = (matrix.ncols(), matrix.nrows());
    Ok(Tensor::from_slice(matrix.as_slice(), shape, &Cpu)?.to_dtype(DType::F32)?)
}

/// The transpose, in f64.
pub fn rows_to_columns(tensor: &Tensor) -> Result<DMatrix<f64>> {
    let (rows, cols) = tensor.dims2()?;
    Ok(DMatrix::from_vec(cols, rows, tensor.to_dtype(DType::F64)?.flatten_all()?.to_vec1()?))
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
            let Factors { b, a } = factors(&matrix, 5, Key::new(0)).unwrap().unwrap();
            assert_close(&flat(&b.matmul(&a).unwrap()), &flat(&matrix), 1e-5);
        }
    }

    #[test]
    fn the_largest_singular_values_are_kept_and_split_evenly() -> Result<()> {
        // The singular values of a diagonal matrix are its entries. Three stand out among 45.
        let large = |at: usize| [(7, 9.0), (20, 4.0), (44, 16.0)].into_iter().find(|one| one.0 == at);
        let diagonal = |rest: f32| {
            let mut values = vec![0.0; 60 * 45];
            for at in 0..45 {
                values[at * 45 + at] = large(at).map_or(rest, |(_, value)| value);
            }
            values
        };
        let matrix = Tensor::from_vec(diagonal(1.0), (60, 45), &Cpu)?;
        let Factors { b, a } = factors(&matrix, 3, Key::new(0))?.unwrap();
        assert_close(&b.matmul(&a)?.flatten_all()?.to_vec1()?, &diagonal(0.0), 1e-5);
        assert_close(&b.sqr()?.sum(0)?.to_vec1()?, &[16.0, 9.0, 4.0], 1e-5);
        assert_close(&a.sqr()?.sum(1)?.to_vec1()?, &[16.0, 9.0, 4.0], 1e-5);
        Ok(())
    }

    #[test]
    fn a_matrix_that_is_not_finite_has_no_factors() -> Result<()> {
        for bad in [f32::NAN, f32::INFINITY] {
            let matrix = Tensor::new(&[[1.0, bad], [0.0, 2.0]], &Cpu)?;
            assert!(factors(&matrix, 1, Key::new(0))?.is_none());
        }
        Ok(())
    }
}
