//! The embedding, the blocks and the head. Each is a forward pass over `ops`, from which its backward pass follows.

mod attention;
mod balance;
mod block;
mod branch;
mod cache;
mod context;
mod convolution;
mod delta_net;
mod embedding;
mod experts;
mod head;
mod linear;
mod mlp;
mod per_layer;
mod reader;

pub use self::balance::Balance;
pub use self::block::Block;
pub use self::cache::{Cache, KvCache, States};
pub use self::context::{Context, Tokens};
pub use self::embedding::{Embedding, trained_table};
pub use self::head::{Classifier, Head, LanguageHead, Scores};
