//! The left factor, as whole cache lines of f32 or of 16-bit integers.

use std::sync::OnceLock;

use crate::cpu::matmul::{integer, stretches};
use crate::cpu::matrix::Line;
use crate::cpu::rowwise::rows_a_task;
use crate::cpu::threads::{self, share_map};
use crate::cpu::{Isa, LANES, Mat, Simd, with_simd};

/// It keeps each form that a matmul asks for, so that several matmuls prepare it once.
pub struct Left<'a> {
    pub(super) source: Mat<'a>,
    floats: OnceLock<Vec<Row>>,
    integers: OnceLock<Vec<Row>>,
}

impl<'a> Left<'a> {
    pub fn new(source: Mat<'a>) -> Self {
        Self { source, floats: OnceLock::new(), integers: OnceLock::new() }
    }

    pub(super) fn rows(&self, isa: Isa, is_integer: bool) -> &[Row] {
        let source = self.source;
        let prepare = |row: usize| match is_integer {
            true => with_simd!(isa, |simd| Row::rounded(simd, source.row(row))),
            false => Row::copied(source.row(row)),
        };
        let form = if is_integer { &self.integers } else { &self.floats };
        form.get_or_init(|| {
            let step = rows_a_task(source.cols()).min(source.rows().div_ceil(threads::count())).max(1);
            let prepare_from = |top: usize| Vec::from_iter((top..source.rows().min(top + step)).map(prepare));
            share_map((0..source.rows()).step_by(step), prepare_from).into_iter().flatten().collect()
        })
    }
}

pub struct Row {
    /// Zeros fill the last line.
    pub lines: Vec<Line<f32>>,
    /// A row of f32 has none.
    pub stretches: Vec<Stretch>,
}

/// How one stretch of a row was rounded.
pub struct Stretch {
    /// What an integer's 1 is worth.
    pub unit: f32,
    /// The values that stay f32, with their channels within the stretch.
    pub outliers: Vec<(usize, f32)>,
}

impl Row {
    fn copied(values: &[f32]) -> Self {
        let mut lines = vec![Line::default(); values.len().div_ceil(LANES)];
        Line::flatten(&mut lines)[..values.len()].copy_from_slice(values);
        Self { lines, stretches: Vec::new() }
    }

    #[inline(always)]
    fn rounded(simd: impl Simd, values: &[f32]) -> Self {
        let mut lines = vec![Line::<f32>::default(); values.len().div_ceil(2 * LANES)];
        let integers: &mut [i16] = bytemuck::cast_slice_mut(Line::flatten(&mut lines));
        let mut rounded = Vec::new();
        for depth in stretches(values.len()) {
            let mut outliers = Vec::new();
            let set_apart = |channel, value| outliers.push((channel, value));
            let unit = integer::round(simd, &values[depth.clone()], &mut integers[depth], set_apart);
            rounded.push(Stretch { unit, outliers });
        }
        Self { lines, stretches: rounded }
    }
}
