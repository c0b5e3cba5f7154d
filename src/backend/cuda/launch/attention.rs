//! Launches `attention.cu`, and writes the tables that say which block does what.

use std::collections::BTreeSet;

use candle_core::DType;
use peft_kernels::Attention;

use crate::backend::buffer::Buffer;
use crate::backend::calls::{Attend, AttendBackward};
use crate::backend::cuda::driver::{Argument, Geometry, WARP, int};
use crate::backend::cuda::gpu::Gpu;
use crate::backend::cuda::program::{File, Program};
use crate::backend::cuda::tiling::Tiling;
use crate::error::{Error, Result};

pub fn tiling(gpu: &Gpu, spec: &Attention, dtype: DType) -> Option<Tiling> {
    let extras = spec.score_cap.is_some() || spec.bias.is_some() || spec.dropout.is_some();
    Tiling::choose(spec.head_dim, extras, dtype, gpu.driver.shared_memory())
}

pub fn attend(gpu: &Gpu, Attend { spec, out, log_sums, q, k, v }: Attend) -> Result<()> {
    let launcher = Launcher::new(gpu, spec, q.dtype())?;
    let shared_bytes = launcher.tiling.forward_shared_bytes(q.dtype());
    let tiles = &table(gpu, &query_tiles(spec, launcher.tiling.own_rows()))?;
    let sinks = spec.sinks.map(|sinks| gpu.table(sinks)).transpose()?;
    let buffers = [out, log_sums, q, k, v, tiles].map(Argument::from);
    let grid = [tiles.rows(), spec.heads, launcher.tiling.query_slices()];
    launcher.launch("attend", grid, shared_bytes, &[&buffers[..], &[sinks.as_ref().into()]].concat())
}

pub fn attend_backward(gpu: &Gpu, call: AttendBackward) -> Result<()> {
    let AttendBackward { forward, d_out, dq, dk, dv, scratch: means } = call;
    let Attend { spec, out, log_sums, q, k, v } = forward;
    let launcher = Launcher::new(gpu, spec, q.dtype())?;
    let tiling = launcher.tiling;
    let shared_bytes = tiling.backward_shared_bytes(q.dtype());

    let tiles = &table(gpu, &query_tiles(spec, tiling.own_rows()))?;
    let buffers = [dq, means, d_out, out, log_sums, q, k, v, tiles].map(Argument::from);
    launcher.launch(
        "query_gradients",
        [tiles.rows(), spec.heads, tiling.query_slices()],
        shared_bytes,
        &buffers,
    )?;

    let KeyTiles { tiles, viewers } = key_tiles(spec, k.rows(), tiling.own_rows());
    let tiles = &table(gpu, &tiles)?;
    let viewers = &table(gpu, &viewers)?;
    let buffers = [dk, dv, d_out, means, log_sums, q, k, v, tiles, viewers].map(Argument::from);
    launcher.launch(
        "context_gradients",
        [tiles.rows(), spec.kv_heads, tiling.slices()],
        shared_bytes,
        &buffers,
    )
}

/// An array of one of the kernel's structs of `int`s, with a row for each.
fn table<const FIELDS: usize>(gpu: &Gpu, entries: &[[usize; FIELDS]]) -> Result<Buffer> {
    let words =
        entries.as_flattened().iter().map(|size| Ok(int(*size)? as u32)).collect::<Result<Vec<_>>>()?;
    gpu.table(&words)?.view(0, [entries.len(), FIELDS])
}

/// The kernel's `QueryTile`s. A segment's last tile sees the most keys, and so starts first.
fn query_tiles(spec: &Attention, rows: usize) -> Vec<[usize; 2]> {
    let mut tiles = Vec::new();
    for (index, segment) in spec.segments.iter().enumerate() {
        tiles.extend((0..segment.queries.len()).step_by(rows).rev().map(|first| [index, first]));
    }
    tiles
}

/// The kernel's `KeyTile`s and `Viewer`s.
struct KeyTiles {
    tiles: Vec<[usize; 4]>,
    viewers: Vec<[usize; 2]>,
}

/// No tile crosses the edge of a range of keys that a segment sees.
fn key_tiles(spec: &Attention, keys: usize, rows: usize) -> KeyTiles {
    // Each segment sees two ranges, and each range starts at some position of the segment's context.
    let seen = spec.segments.iter().enumerate().flat_map(|(index, segment)| {
        [(index, 0, &segment.parent), (index, segment.parent.len(), &segment.keys)]
    });
    let mut edges = BTreeSet::from([0, keys]);
    edges.extend(seen.clone().flat_map(|(.., range)| [range.start, range.end]));
    let stretches = edges.iter().zip(edges.iter().skip(1));
    let mut starts: Vec<usize> = stretches.flat_map(|(start, end)| (*start..*end).step_by(rows)).collect();

    let mut viewers_of = vec![Vec::new(); starts.len()];
    for (segment, position, range) in seen {
        let tile_at = |row| starts.partition_point(|start| *start < row);
        for tile in tile_at(range.start)..tile_at(range.end) {
            viewers_of[tile].push([segment, position + starts[tile] - range.start]);
        }
    }

    starts.push(keys);
    let mut tiles = Vec::new();
    let mut viewers = Vec::new();
    for (bounds, these) in starts.windows(2).zip(viewers_of) {
        tiles.push([bounds[0], bounds[1] - bounds[0], viewers.len(), viewers.len() + these.len()]);
        viewers.extend(these);
    }
    KeyTiles { tiles, viewers }
}

/// The kernel's `Options`.
fn options(spec: &Attention) -> [u32; 9] {
    // This window is far beyond any context, and leaves room to add a position to it.
    let window = spec.window.unwrap_or(usize::MAX).min(1 << 30);
    [
        spec.heads as u32,
        spec.kv_heads as u32,
        spec.causal.into(),
        window as u32,
        spec.scale.to_bits(),
        spec.score_cap.unwrap_or(0.0).to_bits(),
        spec.dropout.map_or(1.0, |dropout| dropout.kept()).to_bits(),
        spec.dropout.map_or(0, |dropout| dropout.module_key),
        spec.dropout.map_or(0, |dropout| dropout.threshold()),
    ]
}

/// The kernel's `Segment`s.
fn segments(spec: &Attention) -> Vec<[usize; 6]> {
    let mut entries = Vec::new();
    let mut bias_start = 0;
    for (index, segment) in spec.segments.iter().enumerate() {
        let queries = &segment.queries;
        let parent = &segment.parent;
        entries.push([
            queries.start,
            queries.len(),
            segment.keys.start,
            parent.start,
            parent.len(),
            bias_start,
        ]);
        bias_start += spec.bias.map_or(0, |bias| bias[index].len());
    }
    entries
}

/// What the three kernels share.
struct Launcher<'a> {
    gpu: &'a Gpu,
    dtype: DType,
    tiling: Tiling,
    options: Buffer,
    segments: Buffer,
    bias: Option<Buffer>,
    token_keys: Option<Buffer>,
}

impl<'a> Launcher<'a> {
    fn new(gpu: &'a Gpu, spec: &Attention, dtype: DType) -> Result<Self> {
        Ok(Self {
            gpu,
            dtype,
            tiling: tiling(gpu, spec, dtype)
                .ok_or_else(|| Error::failure("no attention kernel fits this head"))?,
            options: gpu.table(&options(spec))?,
            segments: table(gpu, &segments(spec))?,
            bias: spec.bias.map(|bias| gpu.table(&bias.concat())).transpose()?,
            token_keys: spec.dropout.map(|dropout| gpu.table(dropout.token_keys)).transpose()?,
        })
    }

    fn launch(&self, kernel: &str, grid: [usize; 3], shared_bytes: usize, own: &[Argument]) -> Result<()> {
        let geometry = Geometry {
            grid: grid.map(|size| size as u32),
            threads: (WARP * self.tiling.warps) as u32,
            shared_bytes: shared_bytes as u32,
        };
        let shared =
            [Some(&self.options), Some(&self.segments), self.bias.as_ref(), self.token_keys.as_ref()];
        let mut arguments = own.to_vec();
        arguments.extend(shared.map(Argument::from));
        let program = Program { file: File::Attention(self.tiling), dtype: self.dtype };
        self.gpu.launch(program, kernel, geometry, &arguments)
    }
}
