//! CPU kernels. They run on the calling rayon pool, and no result depends on its number of threads.

pub mod adamw;
pub mod attention;
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod avx2;
pub mod expand;
mod lanes;
pub mod matmul;
#[allow(unsafe_code)]
mod matrix;
pub mod rowwise;

pub use lanes::abs_max;
pub use matrix::{Mat, MatMut};

/// The instruction set that kernels use, chosen at run time.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Isa {
    /// Plain Rust, vectorized by the compiler for the build's target.
    Baseline,
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
}

impl Isa {
    pub fn detect() -> Self {
        #[cfg(target_arch = "x86_64")]
        if let Some(proof) = avx2::Avx2::detect() {
            return Self::Avx2(proof);
        }
        Self::Baseline
    }

    #[cfg(test)]
    pub fn available() -> Vec<Self> {
        if Self::detect() == Self::Baseline {
            eprintln!("skipped: the AVX2 kernels, which this processor cannot run");
            return vec![Self::Baseline];
        }
        vec![Self::Baseline, Self::detect()]
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Baseline => "baseline",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "AVX2",
        }
    }

    /// Whether 16-bit integer products are faster here than f32 ones.
    pub fn favours_integers(self) -> bool {
        self != Self::Baseline
    }

    /// Runs plain Rust compiled for this instruction set. Only what is inlined into `work` gains,
    /// so mark it and its callees `#[inline(always)]`.
    #[inline(always)]
    pub fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        match self {
            Self::Baseline => work(),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(proof) => proof.vectorize(work),
        }
    }
}
