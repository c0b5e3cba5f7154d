//! The tiles of the attention kernels, for a head's size and a GPU's shared memory.

use candle_core::DType;

/// The rows of a wider head do not fit in shared memory.
const MAX_HEAD_DIM: usize = 512;
/// The keys' and the values' gradients are summed together, and so many channels of each fit in a thread's registers.
const MAX_SLICE: usize = 128;
/// The side of a tensor core's tile, and so the rows that a warp owns.
const TILE: usize = 16;
/// The most rows that a block owns, or sweeps at a time.
pub const MAX_ROWS: usize = 4 * TILE;

/// What a GPU's shared memory offers one block.
#[derive(Debug, Clone, Copy)]
pub struct SharedMemory {
    pub bytes: usize,
    /// Whether it can be filled while the block goes on.
    has_async_copies: bool,
}

impl SharedMemory {
    /// `capability` is the compute capability times ten.
    pub fn new(capability: u32, bytes: usize) -> Self {
        Self { bytes, has_async_copies: capability >= 80 }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Tiling {
    head_dim: usize,
    pub warps: usize,
    sweep: usize,
    /// With two, the next turn's rows arrive during this turn.
    stages: usize,
    /// Whether the score cap, the bias and dropout are compiled in.
    extras: bool,
}

impl Tiling {
    /// The largest tiles that fit in `shared`, if any do.
    pub fn choose(head_dim: usize, extras: bool, dtype: DType, shared: SharedMemory) -> Option<Self> {
        if head_dim > MAX_HEAD_DIM {
            return None;
        }
        // Beside the sums of more than 64 channels, the scores of 64 rows would spill out of the registers.
        let sweep = if head_dim <= 64 { MAX_ROWS } else { MAX_ROWS / 2 };
        let most_stages = if shared.has_async_copies { 2 } else { 1 };
        for (warps, sweep) in [(4, sweep), (4, 32), (2, 32), (2, 16), (1, 16)] {
            for stages in (1..=most_stages).rev() {
                let tiling = Self { head_dim, warps, sweep, stages, extras };
                if tiling.backward_shared_bytes(dtype) <= shared.bytes {
                    return Some(tiling);
                }
            }
        }
        None
    }

    /// The rows that a block owns.
    pub fn own_rows(self) -> usize {
        TILE * self.warps
    }

    pub fn slices(self) -> usize {
        self.head_dim.div_ceil(MAX_SLICE).next_power_of_two()
    }

    /// The kernels that own queries have one sum, and so take slices of twice the width.
    pub fn query_slices(self) -> usize {
        self.slices().div_ceil(2)
    }

    fn padded_dim(self) -> usize {
        self.head_dim.next_multiple_of(TILE * self.slices())
    }

    fn row_bytes(self, dtype: DType) -> usize {
        (self.padded_dim() + 8) * dtype.size_in_bytes()
    }

    pub fn forward_shared_bytes(self, dtype: DType) -> usize {
        (self.own_rows() + 2 * self.stages * self.sweep) * self.row_bytes(dtype)
    }

    /// The backward pass holds a second matrix of its own rows, and two numbers for each swept row.
    pub fn backward_shared_bytes(self, dtype: DType) -> usize {
        self.forward_shared_bytes(dtype)
            + self.own_rows() * self.row_bytes(dtype)
            + 2 * self.stages * self.sweep * size_of::<f32>()
    }

    pub fn constants(self) -> Vec<(&'static str, usize)> {
        vec![
            ("HEAD_DIM", self.head_dim),
            ("DIM", self.padded_dim()),
            ("SLICES", self.slices()),
            ("QUERY_SLICES", self.query_slices()),
            ("WARPS", self.warps),
            ("SWEEP", self.sweep),
            ("STAGES", self.stages),
            ("EXTRAS", self.extras.into()),
        ]
    }
}
