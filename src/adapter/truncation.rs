//! The best approximation of `B·A` at a lower rank. The product is never formed: with `B = Q₁R₁` and `Aᵀ = Q₂R₂`,
//! it has the singular values of `R₁R₂ᵀ`, which is only as large as the rank.

use candle_core::Tensor;
use nalgebra::DMatrix;

use super::svd::{Factors, columns_to_rows, rows_to_columns};
use crate::error::{Error, Result};

/// Where updates cancel, f64 leaves less than this share of `‖B‖·‖A‖`.
const ROUNDING: f64 = 1e-12;

/// The squared Frobenius norms of an update, and of what a lower rank has left out of it.
#[derive(Clone, Copy, Default)]
pub struct Residual {
    whole: f64,
    lost: f64,
}

impl Residual {
    /// `‖ΔW − cut ΔW‖ / ‖ΔW‖`, or 0 for an update of zeros.
    pub fn relative(self) -> f64 {
        if self.whole == 0.0 { 0.0 } else { (self.lost / self.whole).sqrt() }
    }

    pub fn total(parts: impl IntoIterator<Item = Self>) -> Self {
        let mut total = Self::default();
        for part in parts {
            total.whole += part.whole;
            total.lost += part.lost;
        }
        total
    }
}

/// `b` is [outputs, r] and `a` is [r, inputs], and both are finite. If `r` is at most `rank`, they stay as they are.
pub fn truncate(b: &Tensor, a: &Tensor, rank: usize) -> Result<(Factors, Residual)> {
    let left = rows_to_columns(b)?.transpose().qr();
    let right = rows_to_columns(a)?.qr();
    let mut core = left.r() * right.r().transpose();
    if core.norm() <= ROUNDING * left.r().norm() * right.r().norm() {
        core.fill(0.0);
    }
    let whole = core.norm_squared();
    if a.dim(0)? <= rank {
        return Ok((Factors { b: b.clone(), a: a.clone() }, Residual { whole, lost: 0.0 }));
    }

    let svd = core.clone().svd(true, true);
    let missing = || Error::failure("the decomposition has given no singular vectors");
    let u = svd.u.ok_or_else(missing)?;
    let v_transposed = svd.v_t.ok_or_else(missing)?;
    let kept = rank.min(svd.singular_values.len());
    let roots = DMatrix::from_diagonal(&svd.singular_values.rows(0, kept).map(f64::sqrt));
    let core_b = u.columns(0, kept).into_owned() * &roots;
    let core_a = roots * v_transposed.rows(0, kept).into_owned();
    let lost = (core - &core_b * &core_a).norm_squared();
    let b = columns_to_rows(&(left.q() * core_b).transpose())?;
    let a = columns_to_rows(&(right.q() * core_a.transpose()))?;
    Ok((Factors { b, a }, Residual { whole, lost }))
}
