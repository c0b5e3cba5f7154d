//! int8 weights with a scale a row. Activations are not quantized, so no outlier needs special care.

use half::f16;
use half::slice::HalfFloatSliceExt;
use half::vec::HalfFloatVecExt;
use rayon::prelude::*;

use crate::cpu::{Isa, ROUNDER, abs_max};

pub const LEVELS: f32 = 127.0;

/// Returns the codes, as the bits of i8, and each row's largest magnitude.
pub fn quantize(values: &[f32], cols: usize) -> (Vec<u8>, Vec<f32>) {
    let mut codes = vec![0; values.len()];
    let isa = Isa::detect();
    let rows = values.par_chunks(cols).zip(codes.par_chunks_mut(cols));
    let peaks = rows.map(|(values, codes)| {
        // bitsandbytes goes through f16 first.
        let values = Vec::<f16>::from_f32_slice(values).to_f32_vec();
        isa.vectorize(
            #[inline(always)]
            || {
                let peak = abs_max(&values);
                let factor = if peak > 0.0 { peak.recip() * LEVELS } else { 0.0 };
                for (code, value) in codes.iter_mut().zip(&values) {
                    // The sum rounds to the nearest integer, and ties to even.
                    *code = (value * factor + ROUNDER).to_bits() as u8;
                }
                peak
            },
        )
    });
    let peaks = peaks.collect();
    (codes, peaks)
}

#[inline(always)]
pub(super) fn expand(codes: &[u8], row_peak: f32, out: &mut [f32]) {
    let unit = row_peak / LEVELS;
    out.iter_mut().zip(codes).for_each(|(out, code)| *out = f32::from(code.cast_signed()) * unit);
}
