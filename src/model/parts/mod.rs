//! The kinds of parts that a layer is made of. Each kind's file has its sizes, its tensors and its cost, and the file
//! of the same name in `layers/` has its forward pass and its cache.

mod attention;
mod convolution;
mod delta_net;
mod experts;
mod inventory;
mod layer;
mod mlp;
mod per_layer;

pub use self::attention::{Gate, KeySource, QueryScaling, SelfAttention};
pub use self::convolution::ShortConvolution;
pub use self::delta_net::DeltaNet;
pub use self::experts::{Companion, ExpertNames, Mixture};
pub use self::inventory::{Inventory, Widths};
pub use self::layer::{BranchNorms, FeedForward, Layer, Mixer};
pub use self::mlp::Mlp;
pub use self::per_layer::PerLayerInputs;
