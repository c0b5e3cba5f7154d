//! From a config and weights to an embedding, a list of blocks and a head.

mod architecture;
mod base;
mod block;
mod generate;
mod loader;
mod pass;
mod rope;

use candle_core::DType;

pub use self::architecture::Architecture;
use self::architecture::{EMBEDDING, FINAL_NORM, HEAD};
pub use self::base::{Base, INDEX_FILE, WEIGHTS_FILE};
use self::block::Block;
pub use self::generate::Generation;
use self::loader::Loader;
pub use self::pass::{Input, Pass};
use crate::error::Result;
use crate::files::tensors::TensorFiles;
use crate::ops::{Format, Place, Value, Weight};
use crate::random::Key;

pub struct Model {
    pub architecture: Architecture,
    pub place: Place,
    /// Tells this model from any other: a hash of its config and of the weights that it holds.
    pub fingerprint: u64,
    /// A table that is not also the head stays on disk: a batch needs few of its rows.
    stored_embedding: Option<TensorFiles>,
    blocks: Vec<Block>,
    final_norm: Value,
    pub head: Weight,
}

impl Model {
    pub fn load(base: &Base) -> Result<Self> {
        let files = base.weights()?.files;
        let tied = !files.contains(&format!("{HEAD}.weight"));
        let mut loader =
            Loader { base, files: &files, fingerprint: Key::new(0).named(&base.config.to_string()) };
        let (blocks, final_norm, head) = base.place.run(|| -> Result<_> {
            let blocks = (0..base.architecture.blocks).map(|index| Block::load(&mut loader, index));
            let blocks = blocks.collect::<Result<_>>()?;
            let final_norm = loader.vector(&format!("{FINAL_NORM}.weight"))?;
            Ok((blocks, final_norm, loader.matrix(if tied { EMBEDDING } else { HEAD }, Format::Dense)?))
        })?;
        Ok(Self {
            architecture: base.architecture.clone(),
            place: base.place.clone(),
            fingerprint: loader.fingerprint.bits(),
            stored_embedding: (!tied).then_some(files),
            blocks,
            final_norm,
            head,
        })
    }

    fn embed(&self, tokens: &[u32]) -> Result<Value> {
        let Some(files) = &self.stored_embedding else { return self.head.rows(tokens) };
        let rows = files.read_rows(&format!("{EMBEDDING}.weight"), tokens)?.to_dtype(DType::F32)?;
        Value::from_vec(&self.place, rows.flatten_all()?.to_vec1()?, [tokens.len(), self.architecture.hidden])
    }
}
