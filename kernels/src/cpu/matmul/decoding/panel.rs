//! A few rows of the weights, and their dot products with every row of the input.

use std::cell::RefCell;
use std::ops::Range;

use super::Factors;
use super::left::Row;
use super::tile::{Element, Prefetcher, Weights, dots};
use crate::cpu::dots::DOTS;
use crate::cpu::matmul::rounding::MAX_NORM;
use crate::cpu::matmul::{MAX_DEPTH, Rows, stretches};
use crate::cpu::matrix::Line;
use crate::cpu::{Isa, LANES, MatMut, Simd, with_simd};
use crate::quant::{MAX_INTEGER, Values, int8};

// A lane sums an eighth of a stretch at most, so by Cauchy–Schwarz it cannot overflow.
const _: () = assert!(MAX_INTEGER * MAX_INTEGER * (MAX_DEPTH / 8) as f32 <= MAX_NORM * MAX_NORM);

/// The lines between the starts of two expanded rows.
const PITCH: usize = MAX_DEPTH / LANES + 1;
/// With more rows than this, it pays to widen int8 and bf16 once, and not in every tile.
pub(super) const MAX_DIRECT_ROWS: usize = 16;
/// Memory is asked for at least this many bytes before it is used.
const MIN_BYTES_AHEAD: usize = 4096;
/// A streamed line must be used before it leaves the L1 cache, which holds two panels of this size.
const MAX_STREAMED_BYTES: usize = 12 << 10;

pub struct Panel {
    /// One stretch of [`DOTS`] rows of weights. A matrix's last panel may leave stale rows, whose sums go nowhere.
    expanded: Vec<Line<f32>>,
    /// For each row of the input.
    sums: Vec<[f32; DOTS]>,
}

impl Panel {
    pub fn with(work: impl FnOnce(&mut Self)) {
        thread_local!(static PANEL: RefCell<Panel> = RefCell::new(Panel {
            expanded: vec![Line::default(); DOTS * PITCH],
            sums: Vec::new(),
        }));
        PANEL.with_borrow_mut(work);
    }

    /// `out` has the columns from `first_col` on.
    pub fn add_terms(&mut self, isa: Isa, mut out: MatMut, first_col: usize, terms: &[Factors]) {
        let depths = Vec::from_iter(terms.iter().map(|term| Vec::from_iter(stretches(term.right.shape[1]))));
        for first in (0..out.cols()).step_by(DOTS) {
            let cols = first_col + first..first_col + out.cols().min(first + DOTS);
            self.sums.clear();
            self.sums.resize(out.rows(), [0.0; DOTS]);
            for (term, depths) in terms.iter().zip(&depths) {
                with_simd!(isa, |simd| self.add_term(isa, simd, term, cols.clone(), depths));
            }
            for (row, sums) in self.sums.iter().enumerate() {
                out.row(row)[first..].iter_mut().zip(sums).for_each(|(out, sum)| *out += sum);
            }
        }
    }

    #[inline(always)]
    fn add_term(
        &mut self,
        isa: Isa,
        simd: impl Simd,
        term: &Factors,
        cols: Range<usize>,
        depths: &[Range<usize>],
    ) {
        let right = &term.right;
        let [all_cols, all_depth] = right.shape;
        let line_len = if term.is_integer { 2 * LANES } else { LANES };
        let stored = right.bytes_of(cols.start..all_cols);
        let panel_bytes = right.bytes_of(cols.clone()).len();
        let ahead = stored.get(panel_bytes.max(MIN_BYTES_AHEAD)..).unwrap_or_default();
        let row_bytes = all_depth.div_ceil(line_len) * size_of::<Line<f32>>();
        // Small layers are quick, so it pays that their weights leave the code around them in the caches.
        let streams = term.rows.len() == 1
            && panel_bytes <= MAX_STREAMED_BYTES
            && !matches!(right.values, Values::F32(_));
        let prefetcher =
            &mut Prefetcher::new(&ahead[..panel_bytes.min(ahead.len())], term.rows.len(), row_bytes, streams);

        let is_whole = cols.len() == DOTS && all_depth.is_multiple_of(line_len);
        let is_few = term.rows.len() <= MAX_DIRECT_ROWS;
        let mut units = [term.scale; DOTS];
        for (stretch, depth) in depths.iter().enumerate() {
            let direct = |element, size: usize| Weights {
                element,
                bytes: &stored[depth.start * size..],
                pitch: all_depth * size,
            };
            let weights = match right.values {
                Values::F32(_) if is_whole => direct(Element::F32, 4),
                Values::Bf16(_) if is_whole && is_few => direct(Element::Bf16, 2),
                Values::Int8 { row_peaks, .. } if is_whole && is_few && term.is_integer => {
                    for (unit, peak) in units.iter_mut().zip(&row_peaks[cols.clone()]) {
                        *unit = peak / int8::LEVELS * term.scale;
                    }
                    direct(Element::I8, 1)
                }
                _ if term.is_integer => {
                    for (index, col) in cols.clone().enumerate() {
                        let row =
                            bytemuck::cast_slice_mut(Line::flatten(&mut self.expanded[index * PITCH..]));
                        units[index] = right.read_integers(simd, [col, depth.start], &mut row[..depth.len()])
                            * term.scale;
                    }
                    expanded(Element::I16, &self.expanded)
                }
                _ => {
                    let mut rows = MatMut::new(Line::flatten(&mut self.expanded), DOTS, PITCH * LANES);
                    right.read(isa, [cols.start, depth.start], rows.slice(0..cols.len(), 0..depth.len()));
                    if !depth.len().is_multiple_of(LANES) {
                        // What another term left there could be read as NaN.
                        (0..DOTS).for_each(|row| rows.row(row)[depth.len()..][..LANES].fill(0.0));
                    }
                    expanded(Element::F32, &self.expanded)
                }
            };
            let lines = depth.start / line_len..depth.end.div_ceil(line_len);
            let sweep = Sweep { rows: term.rows, stretch, lines, units };
            let sums = &mut self.sums;
            // Each kind of element gets a function of its own, in which that is a constant.
            macro_rules! sweep_as {
                ($element:expr) => {
                    simd.vectorize(
                        #[inline(always)]
                        || sweep.add_to(simd, sums, Weights { element: $element, ..weights }, prefetcher),
                    )
                };
            }
            match weights.element {
                Element::F32 => sweep_as!(Element::F32),
                Element::Bf16 => sweep_as!(Element::Bf16),
                Element::I16 => sweep_as!(Element::I16),
                Element::I8 => sweep_as!(Element::I8),
            }
        }
    }
}

#[inline(always)]
fn expanded(element: Element, lines: &[Line<f32>]) -> Weights<'_> {
    Weights {
        element,
        bytes: bytemuck::cast_slice(Line::values(lines)),
        pitch: PITCH * size_of::<Line<f32>>(),
    }
}

/// One stretch of all rows of the input.
struct Sweep<'a> {
    rows: &'a [Row],
    stretch: usize,
    lines: Range<usize>,
    /// What a 1 in each row of the weights is worth, times the term's scale.
    units: [f32; DOTS],
}

impl Sweep<'_> {
    #[inline(always)]
    fn add_to<S: Simd>(
        &self,
        simd: S,
        sums: &mut [[f32; DOTS]],
        weights: Weights,
        prefetcher: &mut Prefetcher,
    ) {
        for (rows, sums) in self.rows.chunks(2).zip(sums.chunks_mut(2)) {
            let second = rows.get(1).map(|row| self.chunks_of::<S>(row));
            let dots = dots(simd, self.chunks_of::<S>(&rows[0]), second, weights, prefetcher);
            for ((sums, mut dots), row) in sums.iter_mut().zip(dots).zip(rows) {
                if let Some(rounding) = row.stretches.get(self.stretch) {
                    dots = added([0.0; DOTS], dots, [rounding.unit; DOTS]);
                    for &(channel, value) in &rounding.outliers {
                        dots = added(dots, weights.integers_at(channel), [value; DOTS]);
                    }
                }
                *sums = added(*sums, dots, self.units);
            }
        }
    }

    #[inline(always)]
    fn chunks_of<'r, S: Simd>(&self, row: &'r Row) -> &'r [S::Chunk] {
        bytemuck::cast_slice(Line::values(&row.lines[self.lines.clone()]))
    }
}

/// `sums + values × factors`
#[inline(always)]
fn added(mut sums: [f32; DOTS], values: [f32; DOTS], factors: [f32; DOTS]) -> [f32; DOTS] {
    for index in 0..DOTS {
        sums[index] += values[index] * factors[index];
    }
    sums
}
