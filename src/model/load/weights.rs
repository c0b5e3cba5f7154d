//! Checks a base model's tensors against its architecture.

use std::collections::{BTreeMap, BTreeSet};

use candle_core::DType;

use super::base::Base;
use super::experts::StoredExperts;
use super::stored::StoredTensors;
use crate::error::{Error, Result};
use crate::files::tensors::Tensors;
use crate::hub::CONFIG;
use crate::model::architecture::HEAD;
use crate::model::head_kind::HeadKind;
use crate::model::parts::Layer;

/// Files often hold these tables, which are computed here.
const COMPUTED: [&str; 5] =
    ["inv_freq", "position_ids", ".attn.bias", ".attn.masked_bias", "num_batches_tracked"];

pub struct Weights {
    pub files: StoredTensors,
    /// The names and shapes of the tensors that the model uses.
    pub used: Vec<(String, Vec<usize>)>,
    /// Those of the tensors that it has no use for, and that a merge keeps for other programs.
    pub carried: Vec<(String, Vec<usize>)>,
}

impl Base {
    /// Downloads the weights if need be, and reads their headers.
    pub fn weights(&self) -> Result<Weights> {
        let files = self.tensor_files()?;
        self.check_vocabulary()?;
        let mut used = self.stored_tensors(&files)?;
        let head = format!("{HEAD}.weight");
        if self.architecture.tied && !files.contains(&head) {
            used.retain(|(name, _)| *name != head);
        }
        for (name, shape) in &used {
            files.expect(name, &self.stored_shape(name, shape))?;
        }
        let used_names = BTreeSet::from_iter(used.iter().map(|(name, _)| name.as_str()));
        let others = files.names().into_iter().filter(|name| !used_names.contains(name));
        let (carried, unused): (Vec<_>, Vec<_>) = others.partition(|name| self.is_carried(name));
        let unused = Vec::from_iter(unused.into_iter().filter(|name| !self.is_known_spare(name)));
        // Without a block, or a bias or a norm of one, the model would compute something else than it was made to.
        let blocks = self.architecture.path(self.architecture.names.blocks);
        if let Some(name) = unused.iter().find(|name| name.starts_with(&blocks)) {
            let cause =
                format!("{} has the tensor `{name}`, for which its {CONFIG} has no place", self.files.name());
            let hint = format!(
                "restore the model's own {CONFIG}; or, to leave the tensor out, load and save the model in transformers"
            );
            return Err(Error::input(cause, hint));
        }
        if let Some(name) = unused.first() {
            self.unused_warning.call_once(|| {
                tracing::warn!("the model has tensors that its config.json gives no use, such as `{name}`");
            });
        }
        let carried = carried
            .into_iter()
            .filter_map(|name| Some((name.to_owned(), files.shape(name)?.to_vec())))
            .collect();
        Ok(Weights { files, used, carried })
    }

    /// The architecture's tensors, with the experts as the files have them.
    fn stored_tensors(&self, files: &StoredTensors) -> Result<Vec<(String, Vec<usize>)>> {
        let mut parts = BTreeMap::new();
        for module in self.architecture.modules().iter().filter(|module| module.experts().is_some()) {
            parts
                .extend(StoredExperts::new(module, files)?.parts().map(|parts| (module.path.clone(), parts)));
        }
        let tensors = self.architecture.tensors().into_iter();
        Ok(tensors.flat_map(|tensor| parts.remove(&tensor.0).unwrap_or_else(|| vec![tensor])).collect())
    }

    fn check_vocabulary(&self) -> Result<()> {
        let tokens = self.architecture.vocabulary;
        let Some(inputs) = self.architecture.per_layer_inputs.filter(|inputs| inputs.vocabulary < tokens)
        else {
            return Ok(());
        };
        Err(Error::input(
            format!("the model has {tokens} tokens, and per-layer embeddings for only {}", inputs.vocabulary),
            "in place of added tokens, use some that its tokenizer has to spare",
        ))
    }

    /// Whether a tensor belongs to another tower, a draft head or an idle pooler, or gives keys that a block borrows instead.
    fn is_carried(&self, name: &str) -> bool {
        let shape = &self.architecture;
        let is_of_text =
            name.starts_with(shape.root()) || name.starts_with(HEAD) || name.starts_with(shape.label_layer());
        let is_borrowed = |(block, layer): (usize, &Layer)| {
            let Some(attention) = layer.attention().filter(|attention| attention.lender().is_some()) else {
                return false;
            };
            let mut paths =
                attention.inputs[1..].iter().chain(attention.head_norms.as_ref().map(|[_, keys]| keys));
            paths.any(|path| name.starts_with(&(shape.block_path(block) + path)))
        };
        name.starts_with("mtp.")
            || (shape.head == HeadKind::Embedding && name.starts_with("pooler."))
            || (shape.wrapper.is_some() && !is_of_text)
            || shape.layers.iter().enumerate().any(is_borrowed)
    }

    /// A tensor as f32, if the model has it in that shape. It downloads the weights if need be.
    pub fn floats(&self, name: &str, shape: &[usize]) -> Result<Option<Vec<f32>>> {
        let files = self.tensor_files()?;
        if files.shape(&self.stored_name(&files, name)) != Some(&self.stored_shape(name, shape)) {
            return Ok(None);
        }
        let tensor = self.read(&files, name)?.to_dtype(DType::F32)?;
        Ok(Some(tensor.flatten_all()?.to_vec1()?))
    }

    /// Whether a tensor is computed here, or belongs to the head of another task.
    fn is_known_spare(&self, name: &str) -> bool {
        let is_computed = COMPUTED.iter().any(|ending| name.ends_with(ending));
        let shape = &self.architecture;
        let is_of_head = match shape.head {
            HeadKind::Language => false,
            HeadKind::Sequence | HeadKind::Token => {
                !name.starts_with(shape.root()) || name.contains(".pooler.")
            }
            HeadKind::Embedding => !name.starts_with(shape.names.blocks),
        };
        is_computed || is_of_head
    }
}
