//! The most that the inner kernel can do on this processor, against which a step is measured.

use std::hint::black_box;
use std::time::{Duration, Instant};

use super::tile::{Columns, Factor, tile};
use super::{Line, TILE_COLS, TILE_ROWS};
use crate::cpu::simd::Pair;
use crate::cpu::{Isa, Mat, Simd, with_simd};

/// Both operands stay in the L1 cache.
const STEPS: usize = 256;
const TILES: usize = 200;
const PATIENCE: Duration = Duration::from_millis(100);

/// Operations a second, on all threads of the pool at once.
pub fn measure_peak(isa: Isa, integers: bool) -> f64 {
    let of_thread = |_: rayon::BroadcastContext| {
        with_simd!(isa, |simd| if integers {
            2.0 * of_usual_tile::<_, Pair>(simd)
        } else {
            of_usual_tile::<_, f32>(simd)
        })
    };
    rayon::broadcast(of_thread).iter().sum()
}

/// A task's six panels are two tiles of three, where the registers allow.
#[inline(always)]
fn of_usual_tile<S: Simd, T: Factor<S>>(simd: S) -> f64 {
    if S::TILE_PANELS == 1 { fastest::<S, T, 1>(simd) } else { fastest::<S, T, 3>(simd) }
}

#[inline(always)]
fn fastest<S: Simd, T: Factor<S>, const PANELS: usize>(simd: S) -> f64 {
    let (left, right) = ([T::ZERO; TILE_ROWS * STEPS], [Line([T::ZERO; TILE_COLS]); STEPS]);
    let (began, mut least) = (Instant::now(), Duration::MAX);
    while began.elapsed() < PATIENCE {
        let round = Instant::now();
        for _ in 0..TILES {
            let right = Columns::<_, PANELS>::new(Line::values(&right), STEPS, [TILE_COLS, 0]);
            let (left, right) = black_box((Mat::new(&left, TILE_ROWS, STEPS), right));
            black_box(tile(simd, left, right, None));
        }
        least = least.min(round.elapsed());
    }
    (2 * TILES * TILE_ROWS * PANELS * TILE_COLS * STEPS) as f64 / least.as_secs_f64()
}
