//! From a config and weights to an embedding, a list of blocks and a head.

mod activations;
mod architecture;
mod config_json;
mod families;
mod family;
mod footprint;
#[cfg(test)]
mod fuzzed;
pub mod gguf;
mod head_kind;
mod input;
pub mod layered;
mod layers;
mod layoutlmv2;
mod load;
mod parts;
mod pass;
pub mod probe;
mod prompt;
mod rope;
mod sentences;
mod source;
mod transformer;

pub use self::activations::{Activations, Retention};
pub use self::architecture::{Architecture, HEAD};
pub use self::family::{Family, GgufArchitecture, Wrapper};
pub use self::footprint::{Footprint, Workload};
pub use self::head_kind::HeadKind;
pub use self::input::{Checkpointing, Input};
pub use self::layers::{Cache, KvCache, States};
pub use self::load::{
    Base, BaseIdentity, CONFIG_KEY as QUANTIZATION_KEY, Expected, INDEX_FILE, OTHER_BASE_KEY, StoredExperts,
    StoredTensors, WEIGHTS_FILE,
};
pub use self::parts::{Companion, Layer, Mixer, PerLayerInputs, SelfAttention};
pub use self::pass::Pass;
pub use self::rope::Scaling;
pub use self::sentences::{MODULES_FILE, Pooling, SENTENCE_FILES};
pub use self::transformer::Model;
