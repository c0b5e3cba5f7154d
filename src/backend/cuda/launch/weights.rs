//! Launches `weights.cu`.

use peft_kernels::quant::{dynamic, four_bit};

use super::piece::Piece;
use super::record::Records;
use crate::backend::buffer::Buffer;
use crate::backend::calls::{Assemble, ExpandFourBit, ExpandGgml, ExpandInt8, Quantize};
use crate::backend::cuda::driver::Argument::{self, Int, Long, Real};
use crate::backend::cuda::driver::{Geometry, WARP};
use crate::backend::cuda::gpu::Gpu;
use crate::backend::cuda::program::{File, Program, width_for};
use crate::error::Result;

const THREADS: usize = 256;

/// Only int8's expansion depends on the width, but one program for all kernels saves compiling a second.
fn program(matrix: &Buffer) -> Program {
    Program { file: File::Weights { width: width_for(matrix.cols()) }, dtype: matrix.dtype() }
}

pub fn quantize(gpu: &Gpu, Quantize { codes, peaks, source, levels }: Quantize) -> Result<()> {
    let Some(levels) = levels else {
        let arguments = [codes.into(), peaks.into(), source.into(), Argument::size(source.cols())?];
        let geometry = Geometry::rows(source.rows(), source.cols())?;
        return gpu.launch(program(source), "quantize_int8", geometry, &arguments);
    };
    let (by_rank, bounds) = four_bit::ranking(levels);
    let bounds = &gpu.constant(&bounds)?;
    let by_rank = &gpu.constant(&by_rank)?;
    let len = source.len();
    let arguments =
        [codes.into(), peaks.into(), source.into(), bounds.into(), by_rank.into(), Long(len as i64)];
    let geometry = Geometry::blocks(len.div_ceil(2 * THREADS), THREADS)?;
    gpu.launch(program(source), "quantize_four_bit", geometry, &arguments)
}

pub fn expand_four_bit(gpu: &Gpu, call: ExpandFourBit) -> Result<()> {
    let ExpandFourBit { out, codes, levels, peaks, peak_codes, peak_offset } = call;
    let levels = &gpu.constant(levels)?;
    let peak_levels = &gpu.constant(&dynamic::SIGNED.levels)?;
    let arguments = [
        out.into(),
        codes.into(),
        levels.into(),
        peaks.into(),
        peak_codes.into(),
        peak_levels.into(),
        Real(peak_offset),
        Long(out.len() as i64),
    ];
    let geometry = Geometry {
        shared_bytes: size_of::<four_bit::Levels>() as u32,
        ..Geometry::blocks(out.len().div_ceil(8 * THREADS), THREADS)?
    };
    gpu.launch(program(out), "expand_four_bit", geometry, &arguments)
}

pub fn expand_int8(gpu: &Gpu, ExpandInt8 { out, codes, peaks }: ExpandInt8) -> Result<()> {
    let [rows, cols] = out.shape();
    let arguments = [out.into(), codes.into(), peaks.into(), Argument::size(cols)?];
    gpu.launch(program(out), "expand_int8", Geometry::rows(rows, cols / width_for(cols))?, &arguments)
}

pub fn expand_ggml(gpu: &Gpu, ExpandGgml { out, blocks, kind }: ExpandGgml) -> Result<()> {
    let levels = kind.levels().map(|levels| gpu.constant(levels)).transpose()?;
    let arguments = [
        out.into(),
        blocks.into(),
        levels.as_ref().into(),
        Int(kind as i32),
        Argument::size(kind.block_bytes())?,
        Long(out.len() as i64),
    ];
    gpu.launch(program(out), "expand_ggml", Geometry::threads(out.len() / 8)?, &arguments)
}

/// The table of pieces is the same at every step, because it has offsets into `out` and not its address.
pub fn assemble(gpu: &Gpu, Assemble { out, pieces }: Assemble) -> Result<()> {
    let mut records = Records::default();
    for (region, source) in pieces {
        Piece::new(gpu, *source)?.write(&mut records, *region)?;
    }
    let rows: usize = pieces.iter().map(|(region, _)| region.shape[0]).sum();
    let pieces = &gpu.table(&records.words)?;
    let peak_levels = &gpu.constant(&dynamic::SIGNED.levels)?;
    let arguments = [out.into(), pieces.into(), peak_levels.into(), Argument::size(rows)?];
    gpu.launch(
        program(out),
        "assemble",
        Geometry::blocks(rows.div_ceil(THREADS / WARP), THREADS)?,
        &arguments,
    )
}
