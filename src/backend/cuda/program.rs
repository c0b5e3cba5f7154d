//! The kernels' sources, and the constants that they are compiled with.

use candle_core::DType;

use super::tiling::{SharedMemory, Tiling};
use crate::backend::accelerator::Needs;
use crate::backend::operation::Operation;

/// The columns that a thread takes at once, where the rows' length allows 16-byte loads.
const WIDE: usize = 8;

pub fn width_for(cols: usize) -> usize {
    if cols.is_multiple_of(WIDE) { WIDE } else { 1 }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum File {
    Rowwise { width: usize },
    Weights { width: usize },
    Elements,
    Softmax,
    AdamW,
    Recurrence,
    Experts,
    Decoding,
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
    /// The programs that a model runs. Those that compile longest come first.
    pub fn needed(Needs { dtype, head_dims, operations }: Needs, shared: SharedMemory) -> Vec<Self> {
        let mut files = Vec::new();
        for head_dim in head_dims {
            for extras in [true, false] {
                files.extend(Tiling::choose(*head_dim, extras, dtype, shared).map(File::Attention));
            }
        }
        for (operation, file) in [
            (Operation::Experts, File::Experts),
            (Operation::Recurrence, File::Recurrence),
            (Operation::Decoding, File::Decoding),
        ] {
            if operations.contains(&operation) {
                files.push(file);
            }
        }
        for width in [WIDE, 1] {
            files.extend([File::Rowwise { width }, File::Weights { width }]);
        }
        files.extend([File::Elements, File::Softmax, File::AdamW]);
        let mut programs: Vec<_> = files.into_iter().map(|file| Self { file, dtype }).collect();
        // Gradients and logits are f32 whatever the storage type, and most files of weights are bf16.
        let others = [
            Self { file: File::Elements, dtype: DType::F32 },
            Self { file: File::Softmax, dtype: DType::F32 },
            Self { file: File::Weights { width: WIDE }, dtype: DType::BF16 },
        ];
        programs.extend(others.into_iter().filter(|other| other.dtype != dtype));
        programs
    }

    /// Whether it must round as the CPU's kernels do, with no fused multiply-add.
    pub fn is_exact(&self) -> bool {
        matches!(self.file, File::Weights { .. } | File::AdamW)
    }

    /// The whole text to compile. `hardware` is the name and text of the file with the GPU's own instructions.
    pub fn source(&self, hardware: (&str, &str)) -> String {
        let storage = match self.dtype {
            DType::F16 => 1,
            DType::BF16 => 2,
            _ => 0,
        };
        let (files, constants) = match self.file {
            File::Rowwise { width } => (sources!("rowwise.cu", "heads.cu"), vec![("WIDTH", width)]),
            File::Weights { width } => {
                (sources!("ggml.cuh", "pieces.cuh", "weights.cu"), vec![("WIDTH", width)])
            }
            File::Elements => (sources!("elements.cu"), Vec::new()),
            File::Softmax => (sources!("softmax.cu", "sampling.cu"), Vec::new()),
            File::AdamW => (sources!("adamw.cu"), Vec::new()),
            File::Recurrence => (sources!("recurrence.cu"), Vec::new()),
            File::Experts => {
                (sources!("ggml.cuh", "pieces.cuh", "tiles.cuh", "routing.cu", "experts.cu"), Vec::new())
            }
            File::Decoding => (sources!("ggml.cuh", "pieces.cuh", "tiles.cuh", "decoding.cu"), Vec::new()),
            File::Attention(tiling) => {
                (sources!("tiles.cuh", "sweep.cuh", "attention.cu"), tiling.constants())
            }
        };
        let mut source = String::new();
        for (name, value) in
            [("F32", 0), ("F16", 1), ("BF16", 2), ("STORAGE", storage)].into_iter().chain(constants)
        {
            source += &format!("#define {name} {value}\n");
        }
        for (name, text) in [&[hardware], sources!("common.cuh"), files].concat() {
            source += &format!("#line 1 \"{name}\"\n{text}");
        }
        source
    }
}
