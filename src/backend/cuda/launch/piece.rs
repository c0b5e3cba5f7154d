//! Writes the `Piece`s of `pieces.cuh`, by which a kernel reads a matrix in any format.

use peft_kernels::quant::ggml;

use super::record::Records;
use crate::backend::buffer::Buffer;
use crate::backend::calls::Source;
use crate::backend::cuda::gpu::Gpu;
use crate::backend::region::Region;
use crate::error::Result;

/// The kernel's `Format`.
#[derive(Default)]
enum Format {
    #[default]
    Floats,
    Dense,
    Int8,
    FourBit,
    Ggml,
}

/// The kernel's `Piece`, without its region. By default it gives zeros.
#[derive(Default)]
pub struct Piece<'a> {
    values: Option<&'a Buffer>,
    peaks: Option<&'a Buffer>,
    peak_codes: Option<&'a Buffer>,
    levels: Option<Buffer>,
    format: Format,
    first_col: usize,
    value_cols: usize,
    scale: f32,
    peak_offset: f32,
    ggml_type: Option<ggml::Type>,
}

impl<'a> Piece<'a> {
    pub fn new(gpu: &Gpu, source: Source<'a>) -> Result<Self> {
        let zeros = Self::default();
        Ok(match source {
            Source::Zeros => zeros,
            Source::Floats { values, first_col, scale } => {
                Self { values: Some(values), first_col, value_cols: values.cols(), scale, ..zeros }
            }
            Source::Dense(values) => Self { format: Format::Dense, values: Some(values), ..zeros },
            Source::Int8 { codes, peaks } => {
                Self { format: Format::Int8, values: Some(codes), peaks: Some(peaks), ..zeros }
            }
            Source::FourBit { codes, levels, peaks, peak_codes, peak_offset } => Self {
                format: Format::FourBit,
                values: Some(codes),
                peaks: Some(peaks),
                peak_codes,
                levels: Some(gpu.constant(levels)?),
                peak_offset,
                ..zeros
            },
            Source::Ggml { blocks, kind } => Self {
                format: Format::Ggml,
                values: Some(blocks),
                levels: kind.levels().map(|levels| gpu.constant(levels)).transpose()?,
                ggml_type: Some(kind),
                ..zeros
            },
        })
    }

    pub fn write(self, records: &mut Records, region: Region) -> Result<()> {
        for buffer in [self.values, self.peaks, self.peak_codes, self.levels.as_ref()] {
            records.pointer(buffer)?;
        }
        records.region(region)?;
        for size in [self.format as usize, self.first_col, self.value_cols] {
            records.size(size)?;
        }
        records.real(self.scale);
        records.real(self.peak_offset);
        records.size(self.ggml_type.map_or(0, |kind| kind as usize))?;
        records.size(self.ggml_type.map_or(0, ggml::Type::block_bytes))
    }
}
