//! Number formats: NF4, FP4, int8 and 8-bit optimizer state, with the values that bitsandbytes gives, and GGML's blocks.

pub mod dynamic;
pub mod four_bit;
pub mod ggml;
pub mod int8;

use std::ops::Range;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::cpu::matmul::Rows;
use crate::cpu::{Isa, Mat, MatMut, Simd, prefetch, with_simd};

/// A matmul reads a short piece of each row, so it asks for the piece this many rows on.
const ROWS_AHEAD: usize = 16;

/// The largest magnitude of a weight that is read as an integer.
pub(crate) const MAX_INTEGER: f32 = 4700.0;

/// The stored values of a matrix, row after row.
#[derive(Clone, Copy)]
pub enum Values<'a> {
    F32(&'a [f32]),
    F16(&'a [f16]),
    Bf16(&'a [bf16]),
    FourBit(four_bit::View<'a>),
    Int8 { codes: &'a [u8], row_peaks: &'a [f32] },
    Ggml(ggml::View<'a>),
}

impl Values<'_> {
    #[inline(always)]
    fn prefetch(&self, range: Range<usize>) {
        match self {
            Self::F32(values) => prefetch(&values[range]),
            Self::F16(values) => prefetch(&values[range]),
            Self::Bf16(values) => prefetch(&values[range]),
            Self::FourBit(view) => view.prefetch(range),
            Self::Int8 { codes, .. } => prefetch(&codes[range]),
            Self::Ggml(view) => view.prefetch(range),
        }
    }
}

/// A matrix in any format, as the matmul kernels read it.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub values: Values<'a>,
    pub shape: [usize; 2],
}

impl Matrix<'_> {
    /// Whether [`Self::read_integers`] can read it.
    pub(crate) fn has_integers(&self) -> bool {
        match self.values {
            Values::Int8 { .. } => true,
            Values::FourBit(_) => self.shape[1].is_multiple_of(four_bit::BLOCK),
            _ => false,
        }
    }

    /// Fills `out` with a stretch of a row as integers of at most [`MAX_INTEGER`], and returns what a 1 is worth.
    #[inline(always)]
    pub(crate) fn read_integers(
        &self,
        simd: impl Simd,
        [row, first_col]: [usize; 2],
        out: &mut [i16],
    ) -> f32 {
        let first = row * self.shape[1] + first_col;
        match &self.values {
            Values::Int8 { codes, row_peaks } => {
                for (out, code) in out.iter_mut().zip(&codes[first..]) {
                    *out = code.cast_signed().into();
                }
                row_peaks[row] / int8::LEVELS
            }
            Values::FourBit(view) => view.round(simd, first, out),
            _ => unreachable!("the matrix has no integers"),
        }
    }

    /// The memory of some rows, without the scales that are kept apart from it.
    #[inline(always)]
    pub(crate) fn bytes_of(&self, rows: Range<usize>) -> &[u8] {
        let values = rows.start * self.shape[1]..rows.end * self.shape[1];
        match &self.values {
            Values::F32(all) => bytemuck::cast_slice(&all[values]),
            Values::F16(all) => bytemuck::cast_slice(&all[values]),
            Values::Bf16(all) => bytemuck::cast_slice(&all[values]),
            Values::FourBit(view) => &view.codes[values.start / 2..values.end.div_ceil(2)],
            Values::Int8 { codes, .. } => &codes[values],
            Values::Ggml(view) => &view.blocks[view.kind.bytes(values.start)..view.kind.bytes(values.end)],
        }
    }

    /// The numbers of a row's values in `cols`. It asks for the same part of a later row.
    #[inline(always)]
    fn locate_and_prefetch(&self, row: usize, cols: Range<usize>) -> Range<usize> {
        let [rows, pitch] = self.shape;
        let part_of = |row: usize| row * pitch + cols.start..row * pitch + cols.end;
        if row + ROWS_AHEAD < rows {
            self.values.prefetch(part_of(row + ROWS_AHEAD));
        }
        part_of(row)
    }
}

impl Rows for Matrix<'_> {
    fn shape(&self) -> [usize; 2] {
        self.shape
    }

    fn as_mat(&self) -> Option<Mat<'_>> {
        if let Values::F32(values) = self.values {
            Some(Mat::new(values, self.shape[0], self.shape[1]))
        } else {
            None
        }
    }

    fn integer_row(&self, row: usize, cols: Range<usize>) -> Option<(&[u8], f32)> {
        let Values::Int8 { codes, row_peaks } = self.values else { return None };
        Some((&codes[self.locate_and_prefetch(row, cols)], row_peaks[row] / int8::LEVELS))
    }

    fn read(&self, isa: Isa, [first_row, first_col]: [usize; 2], mut out: MatMut) {
        with_simd!(isa, |simd| {
            for row in first_row..first_row + out.rows() {
                let out = out.row(row - first_row);
                let range = self.locate_and_prefetch(row, first_col..first_col + out.len());
                match &self.values {
                    Values::F32(values) => out.copy_from_slice(&values[range]),
                    Values::F16(values) => values[range].convert_to_f32_slice(out),
                    Values::Bf16(values) => {
                        for (out, value) in out.iter_mut().zip(&values[range]) {
                            *out = f32::from_bits(u32::from(value.to_bits()) << 16);
                        }
                    }
                    Values::FourBit(view) => view.expand(simd, range.start, out),
                    Values::Int8 { codes, row_peaks } => int8::expand(&codes[range], row_peaks[row], out),
                    Values::Ggml(view) => view.expand(simd, range.start, out),
                }
            }
        });
    }
}

/// The points halfway between neighbouring levels, which decide the nearest one.
fn midpoints(sorted_levels: &[f32]) -> impl Iterator<Item = f32> {
    sorted_levels.windows(2).map(|pair| (pair[0] + pair[1]) / 2.0)
}
