//! What the unit tests share.

/// The sizes at which code that works in tiles of `tile` can go wrong.
pub fn edges(tile: usize) -> Vec<usize> {
    vec![0, 1, tile - 1, tile, tile + 1, 3 * tile + 2]
}

/// Seeded values in [-1, 1).
pub fn noise(seed: u64, len: usize) -> Vec<f32> {
    crate::random::Key::new(seed).uniform(len, 1.0)
}

pub fn on_threads<R: Send>(count: usize, work: impl FnOnce() -> R + Send) -> R {
    rayon::ThreadPoolBuilder::new().num_threads(count).build().unwrap().install(work)
}

/// Every element is within `tolerance`. NaN fails.
#[track_caller]
pub fn assert_close(got: &[f32], want: &[f32], tolerance: f32) {
    assert_eq!(got.len(), want.len());
    for (index, (got, want)) in got.iter().zip(want).enumerate() {
        assert!((got - want).abs() <= tolerance, "[{index}]: got {got}, want {want} ± {tolerance}");
    }
}
