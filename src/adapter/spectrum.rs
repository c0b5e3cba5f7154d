//! The singular values of each layer's `BA`, from the adapter's file alone.
//!
//! `BA` is never formed. With `RᵀR = AAᵀ`, its squared singular values are the eigenvalues of `R·BᵀB·Rᵀ`, which
//! is only as large as the rank. In f64, that is exact to about 1e-7 of `‖B‖·‖A‖`, like the weights themselves.

use std::path::Path;

use candle_core::{DType, Device::Cpu, Tensor};
use rayon::prelude::*;

use super::svd::{Rows, dot};
use super::{Part, files};
use crate::error::Result;

/// A share of a Gram matrix's largest entry below which there is only rounding.
const NEGLIGIBLE: f64 = 1e-14;

pub struct Spectrum {
    /// Of the module.
    pub path: String,
    /// As many as the rank, the largest first, without the scale. `None` if a weight is not finite.
    pub values: Option<Vec<f64>>,
}

/// Of any LoRA adapter in PEFT's files, whatever its model and its other settings.
pub fn spectra(folder: &Path) -> Result<Vec<Spectrum>> {
    let file = files::open(folder)?;
    let layers = file.names().filter_map(|name| {
        let mut sides = [false, true].map(Part::sides).into_iter();
        sides.find_map(|[a, b]| Some((name.strip_suffix(a.suffix())?, [a, b])))
    });
    let spectrum = |(stem, sides): (&str, [Part; 2])| {
        let names = sides.map(|side| format!("{stem}{}", side.suffix()));
        let [a, b] = [file.read(&names[0])?, file.read(&names[1])?];
        if !matches!((a.dims(), b.dims()), ([rank @ (1..), (1..), ..], [(1..), columns, ..]) if rank == columns)
        {
            return Err(file.damaged(&names[0], "its shape does not fit that of its B"));
        }
        // A convolution's kernel counts among its inputs.
        let values = singular_values(&b.transpose(0, 1)?.flatten_from(1)?, &a.flatten_from(1)?)?;
        let path = stem.trim_start_matches("base_model.model.").trim_end_matches('.');
        Ok(Spectrum { path: path.to_owned(), values })
    };
    layers.collect::<Vec<_>>().into_par_iter().map(spectrum).collect()
}

/// Of `leftᵀ·right`; both have a row for each unit of the rank.
fn singular_values(left: &Tensor, right: &Tensor) -> Result<Option<Vec<f64>>> {
    let gram = |side: &Tensor| {
        let side = side.to_dtype(DType::F64)?.contiguous()?;
        side.matmul(&side.t()?)
    };
    let (left, right) = (gram(left)?, gram(right)?);
    if !(&left + &right)?.sum_all()?.to_scalar::<f64>()?.is_finite() {
        return Ok(None);
    }
    let (rank, root) = (left.dim(0)?, cholesky(right.to_vec2()?));
    let mut squares = Vec::new();
    if !root.is_empty() {
        let root = Tensor::new(root, &Cpu)?;
        squares = eigenvalues(root.matmul(&left)?.matmul(&root.t()?)?.to_vec2()?);
    }
    squares.resize(rank, 0.0);
    Ok(Some(squares.into_iter().map(f64::sqrt).collect()))
}

fn subtract(from: &mut [f64], times: f64, row: &[f64]) {
    from.iter_mut().zip(row).for_each(|(value, other)| *value -= times * other);
}

/// `R` with `RᵀR = gram`. It pivots, so that dependent rows only give it fewer rows.
fn cholesky(mut gram: Rows) -> Rows {
    let pivot = |gram: &Rows| (0..gram.len()).map(|at| (at, gram[at][at])).max_by(|a, b| a.1.total_cmp(&b.1));
    let (floor, mut root) = (pivot(&gram).map_or(0.0, |(_, largest)| NEGLIGIBLE * largest), Rows::new());
    while let Some((at, value)) = pivot(&gram).filter(|(_, value)| *value > floor && root.len() < gram.len())
    {
        let row: Vec<f64> = gram[at].iter().map(|entry| entry / value.sqrt()).collect();
        gram.iter_mut().zip(&row).for_each(|(rest, times)| subtract(rest, *times, &row));
        root.push(row);
    }
    root
}

/// By Householder's reflections: for each row, the diagonal entry and the square of the one before it.
fn tridiagonal(mut matrix: Rows) -> Vec<(f64, f64)> {
    let mut entries = Vec::new();
    while let Some(mut normal) = matrix.pop() {
        let size = matrix.len();
        normal.truncate(size + 1);
        let (diagonal, square) = (normal.pop().unwrap_or(0.0), dot(&normal, &normal));
        entries.push((diagonal, square));
        if !square.is_normal() {
            continue;
        }
        normal[size - 1] += square.sqrt().copysign(normal[size - 1]);
        let half = dot(&normal, &normal) / 2.0;
        let mut image: Vec<f64> = matrix.iter().map(|row| dot(row, &normal) / half).collect();
        let along = dot(&image, &normal) / (2.0 * half);
        subtract(&mut image, along, &normal);
        for (at, row) in matrix.iter_mut().enumerate() {
            subtract(&mut row[..size], normal[at], &image);
            subtract(&mut row[..size], image[at], &normal);
        }
    }
    entries.reverse();
    entries
}

/// Of a symmetric matrix that has no negative ones, the largest first, by bisection on Sturm's counts.
/// Jacobi's method would take tens of times as long, which at high ranks is minutes.
fn eigenvalues(matrix: Rows) -> Vec<f64> {
    let entries = tridiagonal(matrix);
    let trace = entries.iter().map(|(diagonal, _)| diagonal).sum::<f64>().max(0.0);
    let count_above = |bound: f64| {
        let pivots = entries.iter().scan(1.0, |pivot: &mut f64, (diagonal, square)| {
            *pivot = diagonal - bound - square / *pivot;
            if *pivot == 0.0 {
                *pivot = -f64::MIN_POSITIVE;
            }
            Some(*pivot)
        });
        pivots.filter(|pivot| *pivot > 0.0).count()
    };
    let eigenvalue = |index: usize| {
        let halve = |(low, high): (f64, f64), _| {
            let middle = low.midpoint(high);
            if count_above(middle) > index { (middle, high) } else { (low, middle) }
        };
        (0..f64::MANTISSA_DIGITS).fold((0.0, trace), halve).0
    };
    (0..entries.len()).map(eigenvalue).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{assert_close, fixture, noise};

    fn narrowed(values: Option<Vec<f64>>) -> Vec<f32> {
        values.unwrap().into_iter().map(|value| value as f32).collect()
    }

    /// The first rows of the discrete cosine transform, which are orthonormal.
    fn cosines(rows: usize, len: usize) -> Tensor {
        let entry = |row: usize, at: usize| {
            let angle = std::f64::consts::PI * (row + 1) as f64 * (at as f64 + 0.5) / len as f64;
            (2.0 / len as f64).sqrt() * angle.cos()
        };
        let rows: Rows = (0..rows).map(|row| (0..len).map(|at| entry(row, at)).collect()).collect();
        Tensor::new(rows, &Cpu).unwrap()
    }

    #[test]
    fn a_product_that_is_built_from_its_singular_values_gives_them_back() -> Result<()> {
        for want in [&[3.0][..], &[5.0, 2.0, 2.0, 0.5, 1e-3, 0.0, 0.0], &[1.0; 4], &[0.0; 3]] {
            let (rank, values) = (want.len(), Tensor::new(want, &Cpu)?.to_dtype(DType::F64)?);
            // B = U·S·M⁻¹ and A = M·Vᵀ, where M = I + N and N² = 0, so that neither side is orthogonal.
            let shear: Vec<f64> = (noise(1, rank * rank).into_iter().enumerate())
                .map(
                    |(at, value)| {
                        if at / rank < rank / 2 && at % rank >= rank / 2 { value.into() } else { 0.0 }
                    },
                )
                .collect();
            let shear = Tensor::from_vec(shear, (rank, rank), &Cpu)?;
            let identity = Tensor::eye(rank, DType::F64, &Cpu)?;
            let b = cosines(rank, 40).t()?.broadcast_mul(&values)?.matmul(&(&identity - &shear)?)?;
            let a = (&identity + &shear)?.matmul(&cosines(rank, 23))?;
            assert_close(&narrowed(singular_values(&b.t()?, &a)?), want, 1e-6);
            assert_close(&narrowed(singular_values(&a, &b.t()?)?), want, 1e-6);
        }
        Ok(())
    }

    #[test]
    fn weights_that_are_not_finite_have_no_values() -> Result<()> {
        for bad in [f64::NAN, f64::INFINITY] {
            let (bad, good) = (Tensor::new(&[[1.0, bad], [0.0, 2.0]], &Cpu)?, cosines(2, 5));
            assert!(singular_values(&bad, &good)?.is_none() && singular_values(&good, &bad)?.is_none());
        }
        Ok(())
    }

    /// The values are `numpy.linalg.svd(B @ A)` in f64.
    #[test]
    fn the_layers_of_pefts_files_have_numpys_values() {
        let cases: [(&str, &str, &[f32]); 2] = [
            (
                "llama-start",
                "model.layers.1.mlp.down_proj",
                &[0.27132502, 0.21580228, 0.18886518, 0.17751206],
            ),
            ("variants/tables", "model.embed_tokens", &[10.385771, 8.84883]),
        ];
        for (folder, path, want) in cases {
            let layer = spectra(&fixture(folder)).unwrap().into_iter().find(|layer| layer.path == path);
            assert_close(&narrowed(layer.unwrap().values), want, 1e-6);
        }
    }
}
