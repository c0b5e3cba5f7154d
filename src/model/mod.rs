//! From a config and weights to an embedding, a list of blocks and a head.

mod architecture;
mod base;
mod block;
mod device_map;
pub mod devices;
mod footprint;
mod generate;
mod loader;
mod pages;
mod pass;
mod pipeline;
mod placement;
mod rope;

pub use self::architecture::Architecture;
use self::architecture::{EMBEDDING, FINAL_NORM, HEAD};
pub use self::base::{Base, INDEX_FILE, WEIGHTS_FILE};
use self::block::Block;
pub use self::footprint::Workload;
pub use self::generate::Generation;
use self::loader::Loader;
pub use self::pass::{Input, Keep, Pass};
pub use self::pipeline::Lane;
pub use self::placement::{Placement, Seat};
use crate::adapter::Adapter;
use crate::config::{Bytes, Quant, Recipe};
use crate::error::{Error, Result};
use crate::files::tensors::TensorFiles;
use crate::ops::check::{self, Scope};
use crate::ops::{Format, Normalizer, Place, Value, Weight};
use crate::random::Key;

pub struct Model {
    pub architecture: Architecture,
    pub placement: Placement,
    /// Tells this model from any other: a hash of its config and of the weights that it holds.
    pub fingerprint: u64,
    /// The table stays on disk, unless it is also the head, on the same device: a batch needs few of its rows.
    stored_embedding: Option<TensorFiles>,
    blocks: Vec<Block>,
    final_norm: Normalizer,
    pub head: Weight,
}

impl Model {
    /// The model and `adapter`, placed for evaluating or generating texts of up to `tokens`.
    pub fn for_inference(
        recipe: &Recipe,
        base: &Base,
        adapter: Option<&Adapter>,
        tokens: usize,
    ) -> Result<(Self, Option<Adapter>)> {
        let placement =
            Placement::new(recipe, base, Workload { adapter, tokens, training: None }, Seat::ALONE)?;
        devices::warn_of_unused(recipe, &placement.places.iter().collect::<Vec<_>>());
        let model = Self::load_checked(base, &placement)?;
        let adapter = adapter.map(|adapter| model.adopt(adapter)).transpose()?;
        Ok((model, adapter))
    }

    /// Checks the devices' kernels first; one that fails is replaced by its portable form.
    pub fn load_checked(base: &Base, placement: &Placement) -> Result<Self> {
        for place in &placement.places {
            let findings = check::run(place, Scope::Quick { head_dim: base.architecture.head_dim });
            for finding in findings.iter().filter(|finding| !finding.passed) {
                let (operation, device) = (finding.operation, place.name());
                tracing::warn!(
                    "on {device}, the kernel for `{operation}` fails its check, so its portable form is used: {finding}"
                );
            }
        }
        Self::load(base, placement)
    }

    pub fn load(base: &Base, placement: &Placement) -> Result<Self> {
        let (files, count) = (base.weights()?.files, base.architecture.blocks);
        let tied = !files.contains(&format!("{HEAD}.weight"));
        let fingerprint = Key::new(0).named(&base.config.to_string());
        let mut loader = Loader { base, place: placement.head().clone(), files: &files, fingerprint };
        fn at<T: Send>(
            loader: &mut Loader,
            (placement, stage): (&Placement, usize),
            load: impl FnOnce(&mut Loader) -> Result<T> + Send,
        ) -> Result<T> {
            let place = placement.stage(stage);
            loader.place = place.clone();
            let loaded = place.run(|| load(loader));
            loaded.map_err(|error| {
                if error.is_out_of_memory() { too_large(loader.base, placement, place) } else { error }
            })
        }
        let blocks =
            (0..count).map(|index| at(&mut loader, (placement, index), |loader| Block::load(loader, index)));
        let blocks = blocks.collect::<Result<_>>()?;
        let final_norm = at(&mut loader, (placement, count), |loader| loader.norm(FINAL_NORM))?;
        let head_path = if tied { EMBEDDING } else { HEAD };
        let head = at(&mut loader, (placement, count + 1), |loader| loader.matrix(head_path, Format::Dense))?;
        Ok(Self {
            architecture: base.architecture.clone(),
            placement: placement.clone(),
            fingerprint: loader.fingerprint.bits(),
            stored_embedding: (!tied || !placement.embedding().is(head.place())).then_some(files),
            blocks,
            final_norm,
            head,
        })
    }

    /// A copy of `adapter` whose layers lie with their modules.
    pub fn adopt(&self, adapter: &Adapter) -> Result<Adapter> {
        adapter.placed(|path| self.placement.of_module(path)).map_err(|error| {
            let size = Bytes(8 * adapter.trained_weights());
            error.at(format!("the adapter and its gradients take {size}"))
        })
    }

    fn embed(&self, tokens: &[u32]) -> Result<Value> {
        let Some(files) = &self.stored_embedding else { return self.head.rows(tokens) };
        Value::activations(
            self.placement.embedding(),
            &files.read_rows(&format!("{EMBEDDING}.weight"), tokens)?,
        )
    }
}

fn too_large(base: &Base, placement: &Placement, place: &Place) -> Error {
    let [needed, in_nf4] = [base.quant, Quant::Nf4]
        .map(|quant| base.weight_bytes(placement.parts_on(place), quant, place.on_gpu_as()));
    let limit = place.limit().unwrap_or(0);
    let missing = match needed.checked_sub(limit) {
        Some(missing) => format!(": {} is missing", Bytes(missing)),
        None => ", and more while they load".to_owned(),
    };
    let cause =
        format!("{} has {}, and its weights take {}{missing}", place.name(), Bytes(limit), Bytes(needed));
    Error::out_of_memory(cause).with_hint(match in_nf4 < needed {
        true => format!("with `model.quant = \"nf4\"` they take {}", Bytes(in_nf4)),
        false => "choose a smaller model, or spread it over more devices with `model.device_map`".to_owned(),
    })
}
