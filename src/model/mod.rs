//! From a config and weights to an embedding, a list of blocks and a head.

mod architecture;
mod families;
pub mod footprint;
#[cfg(test)]
mod fuzzed;
pub mod layered;
mod layers;
mod layoutlmv2;
mod load;
pub mod pass;
pub mod probe;
mod rope;

use std::sync::Arc;

pub use self::architecture::{Architecture, HEAD};
pub use self::footprint::{Candidate, Footprint, Workload};
use self::layers::block::Block;
use self::layers::embedding::Embedding;
use self::layers::head::{Head, LanguageHead};
use self::layoutlmv2::Pages;
pub use self::load::base::{Base, INDEX_FILE, WEIGHTS_FILE};
pub use self::load::bitsandbytes::CONFIG_KEY as QUANTIZATION_KEY;
use self::load::growth::NewRows;
use self::load::loader::Loader;
pub use self::load::stored::StoredTensors;
pub use self::pass::{Checkpointing, Input, Pass};
pub use self::rope::Scaling;
use crate::adapter::{Adapter, Kind};
use crate::config::{Bytes, Recipe};
use crate::error::{Error, Result};
use crate::files::tensors::Tensors;
use crate::ops::check::{self, Scope};
use crate::ops::{Device, Format, Normalizer};
use crate::placement::{LocalRank, Placement, devices};
use peft_kernels::random::Key;

pub struct Model {
    pub architecture: Architecture,
    pub placement: Placement,
    /// Tells this model from any other: a hash of its config and of the weights that it holds.
    pub fingerprint: u64,
    /// A hash of some rows of the embedding, which it may not hold.
    pub table_fingerprint: u64,
    embedding: Embedding,
    pages: Option<Arc<Pages>>,
    blocks: Vec<Block>,
    final_norm: Option<Normalizer>,
    head: Head,
}

impl Model {
    /// The model and `adapter`, placed for evaluating or generating texts of up to `tokens`.
    pub fn for_inference(
        recipe: &Recipe,
        base: &Base,
        adapter: Option<&Adapter>,
        tokens: usize,
    ) -> Result<(Self, Option<Adapter>)> {
        let work = Workload { adapter, quant: base.quant, tokens, outputs: tokens, training: None };
        let placement = Placement::new(recipe, base, work, LocalRank::ALONE)?;
        devices::warn_of_unused(recipe, &placement.devices.iter().collect::<Vec<_>>());
        let model = Self::load_checked(base, &placement)?;
        let adapter = adapter.map(|adapter| model.adopt(adapter)).transpose()?;
        Ok((model, adapter))
    }

    /// Checks the devices' kernels first; one that fails is replaced by its portable form.
    pub fn load_checked(base: &Base, placement: &Placement) -> Result<Self> {
        for device in &placement.devices {
            let findings = check::run(device, Scope::Quick { head_dim: base.architecture.head_dim });
            for finding in findings.iter().filter(|finding| !finding.passed) {
                let (operation, device) = (finding.operation, device.name());
                tracing::warn!(
                    "on {device}, the kernel for `{operation}` fails its check, so its portable form is used: {finding}"
                );
            }
        }
        Self::load(base, placement)
    }

    pub fn load(base: &Base, placement: &Placement) -> Result<Self> {
        Self::load_first(base.architecture.blocks, base, Arc::new(base.weights()?.files), placement)
    }

    /// With only so many of its `blocks`.
    fn load_first(
        blocks: usize,
        base: &Base,
        files: Arc<dyn Tensors>,
        placement: &Placement,
    ) -> Result<Self> {
        let (shape, count) = (&base.architecture, base.architecture.blocks);
        let tied = !files.contains(&format!("{HEAD}.weight"));
        let pages = base.pages()?;
        let fingerprint = Key::new(0).named(&base.config.to_string());
        let fingerprint = pages.iter().fold(fingerprint, |key, pages| key.with(pages.fingerprint));
        let loader = &mut Loader { base, device: placement.head().clone(), files: &*files, fingerprint };
        fn at<T: Send>(
            loader: &mut Loader,
            (placement, device): (&Placement, &Device),
            load: impl FnOnce(&mut Loader) -> Result<T> + Send,
        ) -> Result<T> {
            loader.device = device.clone();
            let loaded = device.run(|| load(loader));
            loaded.map_err(|error| {
                if error.is_out_of_memory() { too_large(loader.base, placement, device) } else { error }
            })
        }
        let stage = |index| (placement, placement.stage(index));
        let blocks = (0..blocks).map(|index| at(loader, stage(index), |loader| Block::load(loader, index)));
        let blocks = blocks.collect::<Result<_>>()?;
        let norm = |name: Option<&'static str>| {
            move |loader: &mut Loader| name.map(|name| loader.norm(&shape.path(name))).transpose()
        };
        let final_norm = at(loader, stage(count), norm(shape.names.final_norm))?;
        let embedding_norm =
            at(loader, (placement, placement.embedding()), norm(shape.names.embedding_norm))?;
        let head = at(loader, stage(count + 1), |loader| {
            if shape.labels.is_some() {
                let frozen = shape.head_modules().into_iter().filter(|module| module.kind == Kind::Plain);
                return frozen
                    .map(|module| loader.linear(&module))
                    .collect::<Result<_>>()
                    .map(Head::Classifier);
            }
            let path = if tied { shape.path(shape.names.tokens) } else { HEAD.to_owned() };
            Ok(Head::Language(LanguageHead {
                weight: loader.matrix(&path, Format::Dense)?,
                cap: shape.logit_cap,
            }))
        })?;
        let (fingerprint, is_head) =
            (loader.fingerprint.bits(), tied && placement.embedding().is(placement.head()));
        let embedding =
            Embedding { new_rows: NewRows::of(base, &*files)?, files, is_head, norm: embedding_norm };
        Ok(Self {
            architecture: shape.clone(),
            placement: placement.clone(),
            fingerprint,
            table_fingerprint: embedding.fingerprint(base)?,
            embedding,
            pages,
            blocks,
            final_norm,
            head,
        })
    }

    pub fn language_head(&self) -> Result<&LanguageHead> {
        match &self.head {
            Head::Language(head) => Ok(head),
            Head::Classifier(_) => {
                Err(Error::input("the model is a classifier, and writes no text", "use `peft predict`"))
            }
        }
    }

    /// What makes this the base model again, where the start of `adapter` was taken out of its weights.
    pub fn restoring(&self, base: &Base, adapter: &Adapter) -> Result<Option<Adapter>> {
        let start = if base.init_deltas.is_empty() { None } else { adapter.initial_adapter()? };
        start.map(|start| self.adopt(&start)).transpose()
    }

    /// A copy of `adapter` whose layers lie with their modules.
    pub fn adopt(&self, adapter: &Adapter) -> Result<Adapter> {
        adapter.placed(|path| self.placement.of_module(&self.architecture, path)).map_err(|error| {
            let size = Bytes(8 * adapter.trained_weights());
            error.at(format!("the adapter and its gradients take {size}"))
        })
    }
}

fn too_large(base: &Base, placement: &Placement, device: &Device) -> Error {
    let [needed, in_nf4] = [base.quant, base.smallest_quant()]
        .map(|quant| base.weight_bytes(placement.parts_on(device), quant, device.on_gpu_as()));
    let limit = device.limit().unwrap_or(0);
    let missing = match needed.checked_sub(limit) {
        Some(missing) => format!(": {} is missing", Bytes(missing)),
        None => ", and more while they load".to_owned(),
    };
    let cause =
        format!("{} has {}, and its weights take {}{missing}", device.name(), Bytes(limit), Bytes(needed));
    Error::out_of_memory(cause).with_hint(match in_nf4 < needed {
        true => format!("with `model.quant = \"nf4\"` they take {}", Bytes(in_nf4)),
        false => "choose a smaller model, or spread it over more devices with `model.device_map`".to_owned(),
    })
}
