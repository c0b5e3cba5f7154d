//! A frozen matrix [outputs, inputs] on a place, in the format that it was quantized to.

use std::ops::Range;

use candle_core::{DType, Tensor};

use super::host::Locked;
use super::place::{Lease, bytes_of};
use super::{Form, Place, Value};
use crate::error::Result;
use crate::kernels::cpu::Isa;
use crate::kernels::cpu::matmul::Rows;
use crate::quant::four_bit::{self, Levels, Nested, Scales};
use crate::quant::{Matrix, Values, dynamic, int8};

#[derive(Debug, Clone, Copy)]
pub enum Format {
    /// As the file has it: f32, f16 or bf16.
    Dense,
    FourBit {
        levels: &'static Levels,
        double: bool,
    },
    Int8,
}

pub struct Weight {
    shape: [usize; 2],
    format: Format,
    /// Dense: the values. Int8: codes, row peaks. Four bits: codes, then block peaks or, doubly
    /// quantized, their codes and their groups' peaks.
    parts: Vec<Tensor>,
    nested_offset: f32,
    lease: Lease,
}

impl Weight {
    /// Quantizes a CPU tensor and moves it to `place`.
    pub fn new(place: &Place, source: Tensor, format: Format) -> Result<Self> {
        let (rows, cols) = source.dims2()?;
        fn flat<T: candle_core::WithDType>(values: Vec<T>) -> candle_core::Result<Tensor> {
            let len = values.len();
            Tensor::from_vec(values, len, &candle_core::Device::Cpu)
        }
        let mut nested_offset = 0.0;
        let parts = match format {
            Format::Dense => vec![source],
            Format::Int8 => {
                let (codes, peaks) =
                    int8::quantize(Locked::new(&source.to_dtype(DType::F32)?)?.slice()?, cols);
                vec![flat(codes)?, flat(peaks)?]
            }
            Format::FourBit { levels, double } => {
                let source = source.to_dtype(DType::F32)?;
                let (codes, peaks) =
                    four_bit::quantize(Isa::detect(), levels, Locked::new(&source)?.slice()?);
                if double {
                    let nested = four_bit::nest(&peaks);
                    nested_offset = nested.offset;
                    vec![flat(codes)?, flat(nested.codes)?, flat(nested.peaks)?]
                } else {
                    vec![flat(codes)?, flat(peaks)?]
                }
            }
        };
        let parts = parts.iter().map(|part| part.to_device(place.device())).collect::<Result<Vec<_>, _>>()?;
        let lease = place.charge(parts.iter().map(bytes_of).sum());
        Ok(Self { shape: [rows, cols], format, parts, nested_offset, lease })
    }

    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    pub fn place(&self) -> &Place {
        &self.lease.place
    }

    /// The rows numbered `rows`, in f32.
    pub fn rows(&self, rows: &[u32]) -> Result<Value> {
        let Form::Cpu { isa, .. } = self.place().form() else {
            let rows = Tensor::new(rows, self.place().device())?;
            let all = if let Format::Dense = self.format { self.parts[0].clone() } else { self.expand()? };
            return Value::adopt(self.place(), all.index_select(&rows, 0)?.to_dtype(DType::F32)?);
        };
        let (locked, out) = (self.lock()?, Value::scratch(self.place(), [rows.len(), self.shape[1]])?);
        let matrix = locked.matrix()?;
        out.write(|out| {
            out.chunks_mut(self.shape[1])
                .zip(rows)
                .for_each(|(out, row)| matrix.read(isa, *row as usize, 0, out));
        })?;
        Ok(out)
    }

    /// The whole matrix in f32, by the portable form.
    pub fn expand(&self) -> Result<Tensor> {
        let device = self.place().device();
        // candle reads the index 255 of a u8 tensor as "no row".
        let look_up = |table: Tensor, codes: &Tensor| table.index_select(&codes.to_dtype(DType::U32)?, 0);
        let by_blocks = |values: Tensor, scales: &Tensor, block: usize, len: usize| {
            let padded = values.pad_with_zeros(0, 0, scales.elem_count() * block - values.elem_count())?;
            padded
                .reshape(((), block))?
                .broadcast_mul(&scales.unsqueeze(1)?)?
                .flatten_all()?
                .narrow(0, 0, len)
        };
        let len = self.shape[0] * self.shape[1];
        let values = match self.format {
            Format::Dense => self.parts[0].to_dtype(DType::F32)?,
            Format::Int8 => {
                let table = Tensor::from_iter((0..=255u8).map(|code| f32::from(code.cast_signed())), device)?;
                let units = self.parts[1].broadcast_div(&Tensor::new(int8::LEVELS, device)?)?;
                by_blocks(look_up(table, &self.parts[0])?, &units, self.shape[1], len)?
            }
            Format::FourBit { levels, double } => {
                let mut peaks = self.parts[1].clone();
                if double {
                    let shares = look_up(Tensor::new(&dynamic::SIGNED.levels, device)?, &peaks)?;
                    let centred = by_blocks(shares, &self.parts[2], dynamic::BLOCK, peaks.elem_count())?;
                    peaks = (centred + f64::from(self.nested_offset))?;
                }
                let pairs = (0..256).flat_map(|byte| [levels[byte / 16], levels[byte % 16]]);
                let table = Tensor::from_iter(pairs, device)?.reshape((256, 2))?;
                by_blocks(look_up(table, &self.parts[0])?.flatten_all()?, &peaks, four_bit::BLOCK, len)?
            }
        };
        Ok(values.reshape(&self.shape)?)
    }

    pub(super) fn lock(&self) -> Result<LockedWeight<'_>> {
        Ok(LockedWeight { weight: self, parts: self.parts.iter().map(Locked::new).collect::<Result<_>>()? })
    }
}

pub(super) struct LockedWeight<'a> {
    weight: &'a Weight,
    parts: Vec<Locked<'a>>,
}

impl LockedWeight<'_> {
    pub fn matrix(&self) -> Result<Matrix<'_>> {
        let parts = &self.parts;
        let values = match self.weight.format {
            Format::Dense => match self.weight.parts[0].dtype() {
                DType::F16 => Values::F16(parts[0].slice()?),
                DType::BF16 => Values::Bf16(parts[0].slice()?),
                _ => Values::F32(parts[0].slice()?),
            },
            Format::Int8 => Values::Int8 { codes: parts[0].slice()?, row_peaks: parts[1].slice()? },
            Format::FourBit { levels, double } => {
                let offset = self.weight.nested_offset;
                let scales = match double {
                    true => {
                        Scales::Nested(Nested { codes: parts[1].slice()?, peaks: parts[2].slice()?, offset })
                    }
                    false => Scales::Plain(parts[1].slice()?),
                };
                Values::FourBit(four_bit::View { levels, codes: parts[0].slice()?, scales })
            }
        };
        Ok(Matrix { values, shape: self.weight.shape })
    }
}

/// Some neighbouring rows of a matrix.
pub(super) struct RowRange<'a>(pub &'a dyn Rows, pub Range<usize>);

impl Rows for RowRange<'_> {
    fn shape(&self) -> [usize; 2] {
        [self.1.len(), self.0.shape()[1]]
    }

    fn read(&self, isa: Isa, row: usize, first_col: usize, out: &mut [f32]) {
        self.0.read(isa, self.1.start + row, first_col, out);
    }
}
