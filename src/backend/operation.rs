//! The groups of kernels that are checked, and replaced, together.

use std::fmt;

/// A group of kernels. Each group may use those that come before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    /// Adding, scaling, selecting, splitting and dropping out rows.
    Rows,
    Norm,
    Rope,
    Activation,
    Expand,
    Quantize,
    Matmul,
    Attention,
    /// The causal convolution of each channel by itself.
    Convolution,
    /// The gated delta rule.
    Recurrence,
    /// Routing, and the matmuls of a mixture of experts.
    Experts,
    Head,
    Dora,
    /// An embedding or a language head that is trained.
    Tables,
    /// Generation's matmuls, its attention over the KV cache, and sampling.
    Decoding,
    Optimizer,
    /// A block whose layers share their matmuls. Without these kernels, each layer runs by itself.
    Joined,
}

impl Operation {
    pub const ALL: [Self; 17] = [
        Self::Rows,
        Self::Norm,
        Self::Rope,
        Self::Activation,
        Self::Expand,
        Self::Quantize,
        Self::Matmul,
        Self::Attention,
        Self::Convolution,
        Self::Recurrence,
        Self::Experts,
        Self::Head,
        Self::Dora,
        Self::Tables,
        Self::Decoding,
        Self::Optimizer,
        Self::Joined,
    ];

    /// Only some families use these.
    pub const OF_SOME_MODELS: [Self; 3] = [Self::Convolution, Self::Recurrence, Self::Experts];
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
