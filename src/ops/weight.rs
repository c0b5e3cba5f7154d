//! A frozen matrix [outputs, inputs] on a device, in the format that it was quantized to.

use std::ops::Range;

use candle_core::{DType, Device::Cpu, Tensor};

use crate::backend::cpu::Locked;
use super::memory::{Lease, bytes_of};
use super::rowwise::gather;
use super::{Backend, Device, Operation, Value};
use crate::backend::cuda::{FourBit, Gpu};
use crate::error::Result;
use peft_kernels::cpu::matmul::Rows;
use peft_kernels::cpu::{Isa, MatMut};
use peft_kernels::quant::four_bit::{self, Levels, Nested, Scales};
use peft_kernels::quant::{Matrix, Values, dynamic, int8};

#[derive(Debug, Clone, Copy)]
pub enum Format {
    /// On a CPU, as the file has it: f32, f16 or bf16. On a GPU, in its storage type.
    Dense,
    FourBit {
        levels: &'static Levels,
        double: bool,
    },
    Int8,
}

impl Format {
    /// What a matrix takes that its file stores as `stored`. `on_gpu_as` is a GPU's storage type.
    pub fn bytes(self, [rows, cols]: [usize; 2], stored: DType, on_gpu_as: Option<DType>) -> usize {
        let (len, blocks) = (rows * cols, (rows * cols).div_ceil(four_bit::BLOCK));
        match self {
            Self::Dense => len * on_gpu_as.unwrap_or(stored).size_in_bytes(),
            Self::Int8 => len + 4 * rows,
            Self::FourBit { double: false, .. } => len.div_ceil(2) + 4 * blocks,
            Self::FourBit { double: true, .. } => {
                len.div_ceil(2) + blocks + 4 * blocks.div_ceil(dynamic::BLOCK)
            }
        }
    }
}

/// A matrix in its format, before it is on a device.
pub struct Packed {
    pub shape: [usize; 2],
    pub format: Format,
    /// As a [`Weight`] has them.
    pub parts: Vec<Tensor>,
    pub nested_offset: f32,
}

impl Packed {
    /// In f32, on the host.
    pub fn expand(self) -> Result<Tensor> {
        Weight::from_packed(&Device::host()?, self)?.on_host()
    }
}

pub struct Weight {
    shape: [usize; 2],
    format: Format,
    /// Dense: the values. Int8: codes, row peaks. Four bits: codes, then block peaks or, doubly
    /// quantized, their codes and their groups' peaks.
    parts: Vec<Tensor>,
    nested_offset: f32,
    /// For the CUDA kernel of four bits: the levels of the codes, and those of the peaks' codes.
    tables: Option<[Tensor; 2]>,
    lease: Lease,
}

fn flat<T: candle_core::WithDType>(values: Vec<T>) -> candle_core::Result<Tensor> {
    let len = values.len();
    Tensor::from_vec(values, len, &Cpu)
}

/// The codes and the peaks.
fn quantize_on_cpu(source: &Tensor, levels: Option<&Levels>) -> Result<[Tensor; 2]> {
    let source = source.to_dtype(DType::F32)?;
    let locked = Locked::new(&source)?;
    let (codes, peaks) = match levels {
        Some(levels) => four_bit::quantize(Isa::detect(), levels, locked.slice()?),
        None => int8::quantize(locked.slice()?, source.dim(1)?),
    };
    Ok([flat(codes)?, flat(peaks)?])
}

fn quantize_on_gpu(gpu: &Gpu, source: &Tensor, levels: Option<&Levels>) -> Result<[Tensor; 2]> {
    let (source, len) = (source.to_device(gpu.device())?, source.elem_count());
    let sizes = levels.map_or([len, source.dim(0)?], |_| [len.div_ceil(2), len.div_ceil(four_bit::BLOCK)]);
    let codes = Tensor::zeros(sizes[0], DType::U8, gpu.device())?;
    let peaks = Tensor::zeros(sizes[1], DType::F32, gpu.device())?;
    match levels.map(four_bit::ranking) {
        Some((by_rank, bounds)) => gpu.quantize_four_bit([&codes, &peaks], &source, &bounds, &by_rank)?,
        None => gpu.quantize_int8([&codes, &peaks], &source)?,
    }
    Ok([codes, peaks])
}

impl Weight {
    /// Quantizes a CPU tensor and moves it to `device`.
    pub fn new(device: &Device, source: Tensor, format: Format) -> Result<Self> {
        let (shape, on_gpu_as) = (source.dims2()?.into(), device.on_gpu_as());
        let lease = device.charge(format.bytes(shape, source.dtype(), on_gpu_as))?;
        let quantize = |levels| match device.backend_for(Operation::Quantize) {
            Backend::Gpu(gpu) => {
                device.charge(bytes_of(&source)).and_then(|_copy| quantize_on_gpu(gpu, &source, levels))
            }
            _ => quantize_on_cpu(&source, levels),
        };
        let mut nested_offset = 0.0;
        let parts = match format {
            Format::Dense => vec![source.to_dtype(on_gpu_as.unwrap_or(source.dtype()))?],
            Format::Int8 => quantize(None)?.into(),
            Format::FourBit { levels, double } => {
                let [codes, peaks] = quantize(Some(levels))?;
                if double {
                    // There is one peak for 64 values, so the CPU does this for every device.
                    let nested = four_bit::nest(&peaks.to_vec1()?);
                    nested_offset = nested.offset;
                    vec![codes, flat(nested.codes)?, flat(nested.peaks)?]
                } else {
                    vec![codes, peaks]
                }
            }
        };
        Self::placed(Packed { shape, format, parts, nested_offset }, lease)
    }

    /// Moves a matrix that is quantized already to `device`.
    pub fn from_packed(device: &Device, packed: Packed) -> Result<Self> {
        let lease = device.charge(packed.parts.iter().map(bytes_of).sum())?;
        Self::placed(packed, lease)
    }

    fn placed(Packed { shape, format, parts, nested_offset }: Packed, lease: Lease) -> Result<Self> {
        let tables = match (format, lease.device.gpu()) {
            (Format::FourBit { levels, .. }, Some(gpu)) => {
                Some([gpu.upload(levels)?, gpu.upload(&dynamic::SIGNED.levels)?])
            }
            _ => None,
        };
        let parts =
            parts.iter().map(|part| part.to_device(lease.device.candle())).collect::<Result<_, _>>()?;
        Ok(Self { shape, format, parts, nested_offset, tables, lease })
    }

    /// All its values, in f32.
    pub fn on_host(&self) -> Result<Tensor> {
        let rows: Vec<u32> = (0..self.shape[0] as u32).collect();
        Ok(Tensor::from_vec(self.rows(&rows)?.to_vec()?, &self.shape, &Cpu)?)
    }

    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    pub fn device(&self) -> &Device {
        &self.lease.device
    }

    /// The rows numbered `rows`, as activations.
    pub fn rows(&self, rows: &[u32]) -> Result<Value> {
        let &Backend::Cpu { isa, .. } = self.device().backend_for(Operation::Expand) else {
            if let Format::Dense = self.format {
                return gather(self.device(), &self.parts[0], rows);
            }
            return gather(self.device(), self.expanded()?.tensor(), rows);
        };
        let (locked, out) = (self.lock()?, Value::scratch(self.device(), [rows.len(), self.shape[1]])?);
        let matrix = locked.matrix()?;
        out.write(|out| {
            out.chunks_mut(self.shape[1])
                .zip(rows)
                .for_each(|(out, row)| matrix.read_row(isa, *row as usize, 0, out));
        })?;
        Ok(out)
    }

    /// The whole matrix as cuBLAS takes it. The buffer is one of the device's, and so is used again.
    pub(super) fn expanded(&self) -> Result<Value> {
        let (device, parts) = (self.device(), &self.parts);
        let gpu = match (self.format, device.backend_for(Operation::Expand)) {
            (Format::Dense, _) => return Value::borrowed(device, &parts[0]),
            (_, Backend::Gpu(gpu)) => gpu,
            _ => return Value::rounded(device, &self.expand()?),
        };
        let out = Value::scratch(device, self.shape)?;
        if let Some([levels, peak_levels]) = &self.tables {
            let (peaks, nested) =
                parts.get(2).map_or((&parts[1], None), |peaks| (peaks, Some((&parts[1], peak_levels))));
            let weight = FourBit { codes: &parts[0], levels, peaks, nested, offset: self.nested_offset };
            gpu.expand_four_bit(out.tensor(), weight)?;
        } else {
            gpu.expand_int8(out.tensor(), [&parts[0], &parts[1]])?;
        }
        Ok(out)
    }

    /// The whole matrix in f32, by the portable form.
    pub fn expand(&self) -> Result<Tensor> {
        let device = self.device().candle();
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

    fn read(&self, isa: Isa, [row, col]: [usize; 2], out: MatMut) {
        self.0.read(isa, [self.1.start + row, col], out);
    }
}
