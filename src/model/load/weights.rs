//! Checks a base model's tensors against its architecture.

use candle_core::DType;

use super::base::Base;
use super::stored::StoredTensors;
use crate::error::{Error, Result};
use crate::files::tensors::Tensors;
use crate::hub::CONFIG;
use crate::model::architecture::HEAD;

/// Files often hold these tables, which are computed here.
const COMPUTED: [&str; 5] =
    ["inv_freq", "position_ids", ".attn.bias", ".attn.masked_bias", "num_batches_tracked"];

pub struct Weights {
    pub files: StoredTensors,
    /// The names and shapes of the tensors that the model uses.
    pub used: Vec<(String, Vec<usize>)>,
}

impl Base {
    /// Downloads the weights if need be, and reads their headers.
    pub fn weights(&self) -> Result<Weights> {
        let files = self.tensor_files()?;
        let mut used = self.architecture.tensors();
        let head = format!("{HEAD}.weight");
        if self.architecture.tied && !files.contains(&head) {
            used.retain(|(name, _)| *name != head);
        }
        for (name, shape) in &used {
            files.expect(name, &self.stored_shape(name, shape))?;
        }
        let is_expected = |name: &str| self.is_known_spare(name) || used.iter().any(|(used, _)| used == name);
        let unused: Vec<&str> = files.names().filter(|name| !is_expected(name)).collect();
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
        Ok(Weights { files, used })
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
        let is_of_head = !name.starts_with(self.architecture.names.root) || name.contains(".pooler.");
        is_computed || (is_of_head && self.architecture.labels.is_some())
    }
}
