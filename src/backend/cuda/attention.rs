//! Launches `attention.cu`: chooses its tiles, and writes the tables that say which block does what.

use std::collections::BTreeSet;

use candle_core::{DType, Tensor};

use super::driver::Argument;
use super::program::File;
use super::{Geometry, Gpu, WARP, int};
use crate::error::{Error, Result};
use peft_kernels::Attention;

/// A wider head's sums do not fit in a thread's registers.
const MAX_HEAD_DIM: usize = 256;
/// The same limit for the keys' and the values' gradients, which are summed together.
const MAX_SLICE: usize = 128;
/// The side of a tensor core's tile, and so the rows that a warp owns.
const TILE: usize = 16;
/// The most rows that a block owns, or sweeps at a time.
pub const MAX_ROWS: usize = 4 * TILE;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Tiling {
    head_dim: usize,
    warps: usize,
    sweep: usize,
    extras: bool,
}

impl Tiling {
    /// The largest tiles that fit in `shared_bytes`, if any do.
    pub(super) fn choose(head_dim: usize, extras: bool, dtype: DType, shared_bytes: usize) -> Option<Self> {
        // Beside the sums of more than 64 channels, the scores of 64 rows would spill out of the registers.
        let sweep = if head_dim <= 64 { MAX_ROWS } else { MAX_ROWS / 2 };
        [(4, sweep), (4, 32), (2, 32), (2, 16), (1, 16)]
            .into_iter()
            .map(|(warps, sweep)| Self { head_dim, warps, sweep, extras })
            .find(|tiling| head_dim <= MAX_HEAD_DIM && tiling.shared_bytes(dtype, true) <= shared_bytes)
    }

    fn own(self) -> usize {
        TILE * self.warps
    }

    fn slices(self) -> usize {
        self.head_dim.div_ceil(MAX_SLICE)
    }

    fn padded_dim(self) -> usize {
        self.head_dim.next_multiple_of(TILE * self.slices())
    }

    /// The backward pass holds two matrices of its own rows, and two numbers for each swept row.
    fn shared_bytes(self, dtype: DType, backward: bool) -> usize {
        let (own, numbers) = if backward { (2 * self.own(), 2 * self.sweep) } else { (self.own(), 0) };
        (own + 2 * self.sweep) * (self.padded_dim() + 8) * dtype.size_in_bytes() + numbers * size_of::<f32>()
    }

    pub(super) fn constants(self) -> Vec<(&'static str, usize)> {
        vec![
            ("HEAD_DIM", self.head_dim),
            ("DIM", self.padded_dim()),
            ("SLICES", self.slices()),
            ("WARPS", self.warps),
            ("SWEEP", self.sweep),
            ("EXTRAS", self.extras.into()),
        ]
    }
}

/// The kernel's `QueryTile`s. A segment's last tile sees the most keys, and so starts first.
fn query_tiles(spec: &Attention, rows: usize) -> Vec<usize> {
    let tiles = spec.segments.iter().enumerate().flat_map(|(index, segment)| {
        (0..segment.queries.len()).step_by(rows).rev().map(move |first| [index, first])
    });
    tiles.flatten().collect()
}

/// The kernel's `KeyTile`s and `Viewer`s. No tile crosses the edge of a range that a segment sees.
fn key_tiles(spec: &Attention, keys: usize, rows: usize) -> [Vec<usize>; 2] {
    let seen = spec.segments.iter().enumerate().flat_map(|(index, segment)| {
        [(index, 0, &segment.parent), (index, segment.parent.len(), &segment.keys)]
    });
    let edges: BTreeSet<usize> =
        seen.clone().flat_map(|(.., range)| [range.start, range.end]).chain([0, keys]).collect();
    let stretches = edges.iter().zip(edges.iter().skip(1));
    let mut starts: Vec<usize> = stretches.flat_map(|(start, end)| (*start..*end).step_by(rows)).collect();
    let mut viewers_of = vec![Vec::new(); starts.len()];
    for (segment, position, range) in seen {
        let [first, end] = [range.start, range.end].map(|row| starts.partition_point(|start| *start < row));
        (first..end).for_each(|tile| viewers_of[tile].push([segment, position + starts[tile] - range.start]));
    }
    starts.push(keys);
    let (mut tiles, mut viewers) = (Vec::new(), Vec::<[usize; 2]>::new());
    for (bounds, these) in starts.windows(2).zip(viewers_of) {
        tiles.extend([bounds[0], bounds[1] - bounds[0], viewers.len(), viewers.len() + these.len()]);
        viewers.extend(these);
    }
    [tiles, viewers.into_flattened()]
}

/// What the three kernels share.
struct Launcher<'a> {
    gpu: &'a Gpu,
    dtype: DType,
    tiling: Tiling,
    /// Their last four arguments.
    tables: [Option<Tensor>; 4],
}

impl<'a> Launcher<'a> {
    fn new(gpu: &'a Gpu, spec: &Attention, dtype: DType) -> Result<Self> {
        let tiling =
            gpu.tiling(spec, dtype).ok_or_else(|| Error::failure("no attention kernel fits this head"))?;
        // Far beyond any context, with room to add a position to it.
        let window = spec.window.unwrap_or(usize::MAX).min(1 << 30);
        let sizes = [spec.heads, spec.kv_heads, spec.causal.into(), window].map(|size| size as u32);
        let reals =
            [spec.scale, spec.score_cap.unwrap_or(0.0), spec.dropout.map_or(1.0, |dropout| dropout.kept())];
        let hash = spec.dropout.map_or([0; 2], |dropout| [dropout.module_key, dropout.threshold()]);
        let options = [&sizes[..], &reals.map(f32::to_bits), &hash].concat();

        let (mut segments, mut bias_start) = (Vec::new(), 0);
        for (index, one) in spec.segments.iter().enumerate() {
            let (queries, parent) = (&one.queries, &one.parent);
            segments.extend([
                queries.start,
                queries.len(),
                one.keys.start,
                parent.start,
                parent.len(),
                bias_start,
            ]);
            bias_start += spec.bias.map_or(0, |bias| bias[index].len());
        }
        let tables = [
            Some(gpu.upload(&options)?),
            Some(gpu.table(&segments)?),
            spec.bias.map(|bias| gpu.upload(&bias.concat())).transpose()?,
            spec.dropout.map(|dropout| gpu.upload(dropout.token_keys)).transpose()?,
        ];
        Ok(Self { gpu, dtype, tiling, tables })
    }

    fn launch(&self, kernel: &str, grid: [usize; 3], tensors: &[&Tensor]) -> Result<()> {
        let geometry = Geometry {
            grid: grid.map(|size| size as u32),
            threads: (WARP * self.tiling.warps) as u32,
            shared_bytes: self.tiling.shared_bytes(self.dtype, kernel != "attend") as u32,
        };
        let tables = self.tables.iter().map(|table| table.as_ref().into());
        let arguments: Vec<Argument> = tensors.iter().map(|tensor| (*tensor).into()).chain(tables).collect();
        self.gpu.launch((File::Attention(self.tiling), self.dtype), kernel, geometry, &arguments)
    }
}

impl Gpu {
    fn table(&self, sizes: &[usize]) -> Result<Tensor> {
        self.upload(&sizes.iter().map(|size| Ok(int(*size)? as u32)).collect::<Result<Vec<_>>>()?)
    }

    fn tiling(&self, spec: &Attention, dtype: DType) -> Option<Tiling> {
        let extras = spec.score_cap.is_some() || spec.bias.is_some() || spec.dropout.is_some();
        Tiling::choose(spec.head_dim, extras, dtype, self.card().shared_bytes)
    }

    pub fn can_attend(&self, spec: &Attention, dtype: DType) -> bool {
        self.tiling(spec, dtype).is_some()
    }

    /// `log_sums` is [tokens, heads] in f32, for the backward pass.
    pub fn attend(
        &self,
        spec: &Attention,
        [out, log_sums]: [&Tensor; 2],
        [q, k, v]: [&Tensor; 3],
    ) -> Result<()> {
        let launcher = Launcher::new(self, spec, q.dtype())?;
        let tiles = self.table(&query_tiles(spec, launcher.tiling.own()))?;
        launcher.launch("attend", [tiles.elem_count() / 2, spec.heads, 1], &[out, log_sums, q, k, v, &tiles])
    }

    /// `means` is scratch memory like `log_sums`.
    pub fn attend_backward(
        &self,
        spec: &Attention,
        [dq, dk, dv, means]: [&Tensor; 4],
        [d_out, out, log_sums]: [&Tensor; 3],
        [q, k, v]: [&Tensor; 3],
    ) -> Result<()> {
        let launcher = Launcher::new(self, spec, q.dtype())?;
        let tiles = self.table(&query_tiles(spec, launcher.tiling.own()))?;
        let grid = [tiles.elem_count() / 2, spec.heads, 1];
        launcher.launch("query_gradients", grid, &[dq, means, d_out, out, log_sums, q, k, v, &tiles])?;

        let [tiles, viewers] = key_tiles(spec, k.dim(0)?, launcher.tiling.own());
        let grid = [tiles.len() / 4, spec.kv_heads, launcher.tiling.slices()];
        let (tiles, viewers) = (self.table(&tiles)?, self.table(&viewers)?);
        launcher.launch(
            "context_gradients",
            grid,
            &[dk, dv, d_out, means, log_sums, q, k, v, &tiles, &viewers],
        )
    }
}
