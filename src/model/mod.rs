//! From a config and weights to an embedding, a list of blocks and a head.

mod architecture;
mod base;
mod block;
pub mod devices;
mod generate;
mod loader;
mod pass;
mod rope;

pub use self::architecture::Architecture;
use self::architecture::{EMBEDDING, FINAL_NORM, HEAD};
pub use self::base::{Base, INDEX_FILE, WEIGHTS_FILE};
use self::block::Block;
pub use self::generate::Generation;
use self::loader::Loader;
pub use self::pass::{Input, Keep, Pass};
use crate::config::{Bytes, Quant};
use crate::error::{Error, Result};
use crate::files::tensors::TensorFiles;
use crate::ops::check::{self, Scope};
use crate::ops::{Format, Normalizer, Place, Value, Weight};
use crate::random::Key;

pub struct Model {
    pub architecture: Architecture,
    pub place: Place,
    /// Tells this model from any other: a hash of its config and of the weights that it holds.
    pub fingerprint: u64,
    /// A table that is not also the head stays on disk: a batch needs few of its rows.
    stored_embedding: Option<TensorFiles>,
    blocks: Vec<Block>,
    final_norm: Normalizer,
    pub head: Weight,
}

impl Model {
    /// Checks the device's kernels first; one that fails is replaced by its portable form.
    pub fn load_checked(base: &Base) -> Result<Self> {
        let findings = check::run(&base.place, Scope::Quick { head_dim: base.architecture.head_dim });
        for finding in findings.iter().filter(|finding| !finding.passed) {
            let (operation, device) = (finding.operation, base.place.name());
            tracing::warn!(
                "on {device}, the kernel for `{operation}` fails its check, so its portable form is used: {finding}"
            );
        }
        let (held, limit) = (base.place.settle(), base.place.limit().unwrap_or(0));
        Self::load(base)
            .map_err(|error| if error.is_out_of_memory() { too_large(base, held, limit) } else { error })
    }

    pub fn load(base: &Base) -> Result<Self> {
        let files = base.weights()?.files;
        let tied = !files.contains(&format!("{HEAD}.weight"));
        let mut loader =
            Loader { base, files: &files, fingerprint: Key::new(0).named(&base.config.to_string()) };
        let (blocks, final_norm, head) = base.place.run(|| -> Result<_> {
            let blocks = (0..base.architecture.blocks).map(|index| Block::load(&mut loader, index));
            let blocks = blocks.collect::<Result<_>>()?;
            let final_norm = loader.norm(FINAL_NORM)?;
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
        Value::activations(&self.place, &files.read_rows(&format!("{EMBEDDING}.weight"), tokens)?)
    }
}

/// `held` is what the adapter takes.
fn too_large(base: &Base, held: usize, limit: usize) -> Error {
    let [needed, in_nf4] = [base.quant, Quant::Nf4].map(|quant| held + base.weight_bytes(quant));
    let missing = if needed > limit {
        format!(": {} is missing", Bytes(needed - limit))
    } else {
        ", and more while they load".to_owned()
    };
    let cause = format!(
        "{} has {}, and the weights take {}{missing}",
        base.place.name(),
        Bytes(limit),
        Bytes(needed)
    );
    Error::out_of_memory(cause).with_hint(match in_nf4 < needed {
        true => format!("with `model.quant = \"nf4\"` they take {}", Bytes(in_nf4)),
        false => "choose a smaller model, or a device with more memory".to_owned(),
    })
}
