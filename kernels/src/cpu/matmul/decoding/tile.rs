//! The innermost loop: dot products of one or two rows of the input with a few rows of weights.

use bytemuck::{Pod, cast};

use crate::cpu::Simd;
use crate::cpu::cache::{prefetch_line, stream_line};
use crate::cpu::dots::DOTS;

/// How weights lie in memory. Integers meet an input of 16-bit integers, and the others one of f32.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Element {
    F32,
    Bf16,
    I16,
    I8,
}

impl Element {
    #[inline(always)]
    fn is_integer(self) -> bool {
        matches!(self, Self::I16 | Self::I8)
    }

    /// The bytes of weights that meet one chunk of the input.
    #[inline(always)]
    fn step_bytes<S: Simd>(self) -> usize {
        match self {
            Self::F32 | Self::I16 => size_of::<S::Chunk>(),
            Self::Bf16 | Self::I8 => size_of::<S::Half>(),
        }
    }
}

/// [`DOTS`] rows of weights, of which the first starts `bytes`.
#[derive(Clone, Copy)]
pub struct Weights<'a> {
    pub element: Element,
    pub bytes: &'a [u8],
    pub pitch: usize,
}

impl Weights<'_> {
    /// One channel of each row of integers.
    #[inline(always)]
    pub fn integers_at(&self, channel: usize) -> [f32; DOTS] {
        std::array::from_fn(|row| {
            let row = &self.bytes[row * self.pitch..];
            match self.element {
                Element::I8 => row[channel].cast_signed().into(),
                _ => i16::from_ne_bytes(row.as_chunks().0[channel]).into(),
            }
        })
    }
}

/// Asks for the weights that come next, evenly over the work on the present ones. A burst of requests would fill
/// the processor's queue, and then arithmetic and memory would take turns.
pub struct Prefetcher {
    next: *const u8,
    stride: usize,
    streams: bool,
}

/// A tile asks once for this many bytes of products.
const BYTES_A_REQUEST: usize = 128;

impl Prefetcher {
    /// It covers `bytes` while [`dots`] takes `rows` rows of `row_bytes` each.
    #[inline(always)]
    pub fn new(bytes: &[u8], rows: usize, row_bytes: usize, streams: bool) -> Self {
        let requests = rows.div_ceil(2) * DOTS * row_bytes / BYTES_A_REQUEST;
        Self { next: bytes.as_ptr(), stride: bytes.len().div_ceil(requests.max(1)), streams }
    }

    #[inline(always)]
    fn ask(&mut self) {
        if self.streams {
            stream_line(self.next);
        } else {
            prefetch_line(self.next);
        }
        self.next = self.next.wrapping_add(self.stride);
    }
}

/// The dot products of `first`, and of `second` if it is there, with each row of the weights.
#[inline(always)]
pub fn dots<S: Simd>(
    simd: S,
    first: &[S::Chunk],
    second: Option<&[S::Chunk]>,
    weights: Weights,
    prefetcher: &mut Prefetcher,
) -> [[f32; DOTS]; 2] {
    const HALF: usize = DOTS / 2;
    let Some(second) = second else { return [tile::<S, 1, DOTS>(simd, [first], weights, prefetcher); 2] };
    let mut halves = [[[0.0_f32; HALF]; 2]; 2];
    for (half, dots) in halves.iter_mut().enumerate() {
        let weights = Weights { bytes: &weights.bytes[half * HALF * weights.pitch..], ..weights };
        *dots = cast(tile::<S, 2, HALF>(simd, [first, second], weights, prefetcher));
    }
    let [[top_left, bottom_left], [top_right, bottom_right]] = halves;
    cast([top_left, top_right, bottom_left, bottom_right])
}

/// The results come row by row. Each is summed in the same order, whatever the tile's shape.
#[inline(always)]
fn tile<S: Simd, const ROWS: usize, const COLS: usize>(
    simd: S,
    rows: [&[S::Chunk]; ROWS],
    Weights { element, bytes, pitch }: Weights,
    prefetcher: &mut Prefetcher,
) -> [f32; DOTS] {
    let steps = rows[0].len();
    let step_bytes = element.step_bytes::<S>();
    assert!(rows[ROWS - 1].len() == steps && (COLS - 1) * pitch + steps * step_bytes <= bytes.len());
    const { assert!(ROWS <= 2) };
    let mut sums = [simd.zero_sums(); DOTS];
    for step in 0..steps {
        for _ in 0..COLS * size_of::<S::Chunk>() / BYTES_A_REQUEST {
            prefetcher.ask();
        }
        for col in 0..COLS {
            let at = bytes.as_ptr().wrapping_add(col * pitch + step * step_bytes);
            // SAFETY: by the assertion, `step_bytes` from `at` on lie within `bytes`.
            let weights = unsafe {
                match element {
                    Element::F32 | Element::I16 => read(at),
                    Element::Bf16 => simd.widen_bf16(read(at)),
                    Element::I8 => simd.widen_i8(read(at)),
                }
            };
            for (row, values) in rows.iter().enumerate() {
                // SAFETY: by the assertions, every row has `steps` chunks.
                let values = unsafe { *values.get_unchecked(step) };
                let sum = &mut sums[row * COLS + col];
                *sum = match element.is_integer() {
                    true => simd.add_integer_products(*sum, values, weights),
                    false => simd.add_float_products(*sum, values, weights),
                };
            }
        }
    }
    if element.is_integer() {
        for sum in &mut sums {
            *sum = simd.sums_to_floats(*sum);
        }
    }
    simd.totals(sums)
}

/// # Safety
/// As many bytes as a `T` has must be readable from `at` on.
#[inline(always)]
unsafe fn read<T: Pod>(at: *const u8) -> T {
    // SAFETY: the caller vouches for the bytes, and any bytes are a valid `T`.
    unsafe { at.cast::<T>().read_unaligned() }
}
