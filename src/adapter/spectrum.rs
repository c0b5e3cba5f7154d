//! The singular values of each layer's `BA`, from the adapter's file alone.
//!
//! `BA` is never formed. With `RᵀR = AAᵀ`, its squared singular values are the eigenvalues of `R·BᵀB·Rᵀ`, which
//! is only as large as the rank. In f64, that is exact to about 1e-7 of `‖B‖·‖A‖`, like the weights themselves.

use std::path::Path;

use candle_core::{DType, Tensor};
use nalgebra::DMatrix;
use rayon::prelude::*;

use super::files;
use super::part::Part;
use super::svd::rows_to_columns;
use crate::error::Result;

pub struct Spectrum {
    /// The path of the module.
    pub path: String,
    /// As many as the rank, the largest first, without the scale. `None` if a weight is not finite.
    pub values: Option<Vec<f64>>,
}

/// Reads any LoRA adapter in PEFT's files, whatever its model and its other settings.
pub fn spectra(folder: &Path) -> Result<Vec<Spectrum>> {
    let file = files::open(folder)?;
    let layers = file.names().filter_map(|name| {
        let mut sides = [false, true].map(Part::sides).into_iter();
        sides.find_map(|[a, b]| Some((name.strip_suffix(a.suffix())?, [a, b])))
    });
    // Such a pair of tensors holds an adapter for each expert.
    let layers =
        layers.filter(|(stem, _)| !stem.ends_with(".experts.") && !stem.ends_with(".experts.base_layer."));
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

/// The singular values of `leftᵀ·right`, where both have a row for each unit of the rank.
fn singular_values(left: &Tensor, right: &Tensor) -> Result<Option<Vec<f64>>> {
    let (rank, outputs) = left.dims2()?;
    let inputs = right.dim(1)?;
    if rank > outputs.min(inputs) {
        // The product is then smaller than its factors, and the rank's square may be huge.
        let product = left.to_dtype(DType::F64)?.t()?.contiguous()?.matmul(&right.to_dtype(DType::F64)?)?;
        let wide = if outputs <= inputs { product } else { product.t()? };
        let values = singular_values(&Tensor::eye(outputs.min(inputs), DType::F64, wide.device())?, &wide)?;
        return Ok(values.map(|values| [values, vec![0.0; rank - outputs.min(inputs)]].concat()));
    }
    let left = gram(left)?;
    let right = gram(right)?;
    if !left.iter().chain(&right).all(|value| value.is_finite()) {
        return Ok(None);
    }
    // Cholesky's root would fail where A's rows depend on each other. `Q·√Λ` always exists.
    let eigen = right.symmetric_eigen();
    let root = eigen.eigenvectors * DMatrix::from_diagonal(&eigen.eigenvalues.map(root_of_square));
    let squares = (root.transpose() * left * root).symmetric_eigenvalues();
    let mut values: Vec<f64> = squares.iter().copied().map(root_of_square).collect();
    values.sort_by(|a, b| b.total_cmp(a));
    Ok(Some(values))
}

fn gram(rows: &Tensor) -> Result<DMatrix<f64>> {
    let rows = rows.to_dtype(DType::F64)?.contiguous()?;
    rows_to_columns(&rows.matmul(&rows.t()?)?)
}

/// Rounding can leave a square just below zero.
fn root_of_square(square: f64) -> f64 {
    square.max(0.0).sqrt()
}

#[cfg(test)]
mod tests {
    use candle_core::Device::Cpu;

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
        let rows: Vec<Vec<f64>> = (0..rows).map(|row| (0..len).map(|at| entry(row, at)).collect()).collect();
        Tensor::new(rows, &Cpu).unwrap()
    }

    #[test]
    fn a_product_that_is_built_from_its_singular_values_gives_them_back() -> Result<()> {
        let wide: Vec<f32> = (0..20).map(|at| 0.7_f32.powi(at)).collect();
        for want in [&wide[..], &[3.0], &[5.0, 2.0, 2.0, 0.5, 1e-3, 0.0, 0.0], &[1.0; 4], &[0.0; 3]] {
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
