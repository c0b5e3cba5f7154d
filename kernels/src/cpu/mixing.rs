//! Kernels whose rows are sums of other rows.

use super::rowwise::fill_rows;
use super::{Isa, Mat};
use crate::SparseRows;

/// `out = mixing · x`, summed in the order of the entries.
pub fn mix_rows(isa: Isa, out: &mut [f32], x: Mat, mixing: &SparseRows) {
    fill_rows(
        isa,
        out,
        x.cols(),
        #[inline(always)]
        |row, out| {
            out.fill(0.0);
            for entry in mixing.entries_of(row) {
                let weight = mixing.weights.as_ref().map_or(1.0, |weights| weights[entry]);
                for (out, x) in out.iter_mut().zip(x.row(mixing.sources[entry] as usize)) {
                    *out += weight * x;
                }
            }
        },
    );
}

/// Like [`mix_rows`], but each entry is multiplied, channel by channel, by the row of `filter` that its tap names.
pub fn convolve(
    isa: Isa,
    out: &mut [f32],
    x: Mat,
    (mixing, taps): (&SparseRows, &[u32]),
    filter: Mat,
    bias: Option<&[f32]>,
) {
    fill_rows(
        isa,
        out,
        x.cols(),
        #[inline(always)]
        |row, out| {
            match bias {
                Some(bias) => out.copy_from_slice(bias),
                None => out.fill(0.0),
            }
            for entry in mixing.entries_of(row) {
                let source = x.row(mixing.sources[entry] as usize);
                for ((out, x), weight) in out.iter_mut().zip(source).zip(filter.row(taps[entry] as usize)) {
                    *out += weight * x;
                }
            }
        },
    );
}
