//! The kernels' sources, and the constants that they are compiled with.

use candle_core::DType;

use super::attention::Tiling;

/// Columns that a thread takes at once, where the rows' length allows 16-byte loads.
const WIDE: usize = 8;

pub(super) fn width_for(cols: usize) -> usize {
    if cols.is_multiple_of(WIDE) { WIDE } else { 1 }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum File {
    Rowwise { width: usize },
    Weights { width: usize },
    Softmax,
    AdamW,
    Attention(Tiling),
}

/// One file, for one storage type.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Program {
    pub file: File,
    pub dtype: DType,
}

macro_rules! sources {
    ($($name:literal),*) => {
        [$(($name, include_str!(concat!("source/", $name)))),*].as_slice()
    };
}

impl Program {
    /// Whether it must round as the CPU's kernels do, with no fused multiply-add.
    pub fn is_exact(&self) -> bool {
        matches!(self.file, File::Weights { .. } | File::AdamW)
    }

    /// The whole text to compile. `hardware` is the file that stands for the card's own instructions.
    pub fn source(&self, hardware: (&str, &str)) -> String {
        let storage = match self.dtype {
            DType::F16 => 1,
            DType::BF16 => 2,
            _ => 0,
        };
        let (files, constants) = match self.file {
            File::Rowwise { width } => (sources!("rowwise.cu"), vec![("WIDTH", width)]),
            File::Weights { width } => (sources!("weights.cu"), vec![("WIDTH", width)]),
            File::Softmax => (sources!("softmax.cu"), Vec::new()),
            File::AdamW => (sources!("adamw.cu"), Vec::new()),
            File::Attention(tiling) => (sources!("tiles.cuh", "attention.cu"), tiling.constants()),
        };
        let constants =
            [("F32", 0), ("F16", 1), ("BF16", 2), ("STORAGE", storage)].into_iter().chain(constants);
        let files = [&[hardware], sources!("common.cuh"), files].concat();
        (constants.map(|(name, value)| format!("#define {name} {value}\n")))
            .chain(files.iter().map(|(name, text)| format!("#line 1 \"{name}\"\n{text}")))
            .collect()
    }
}
