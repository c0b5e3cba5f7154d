//! Rows for added tokens, in the embedding and in the head. Each starts as the mean of the stored rows.

use candle_core::{DType, Device, Tensor};

use super::Base;
use super::architecture::HEAD;
use crate::adapter::{Kind, Module};
use crate::error::Result;
use crate::files::tensors::{TensorFiles, Tensors};

/// So many rows are held in f32 at a time.
const SUMMED_ROWS: usize = 4096;

fn mean_row(table: &Tensor) -> Result<Tensor> {
    let parts = table.chunk(table.dim(0)?.div_ceil(SUMMED_ROWS), 0)?;
    let sums = parts.iter().map(|part| part.to_dtype(DType::F32)?.sum_keepdim(0));
    let total = Tensor::cat(&sums.collect::<Result<Vec<_>, _>>()?, 0)?.sum_keepdim(0)?;
    Ok((total / table.dim(0)? as f64)?.to_dtype(table.dtype())?)
}

impl Base {
    /// Tables that have rows to spare stay as they are.
    pub fn grow_to(&mut self, vocabulary: usize) {
        self.architecture.vocabulary = self.architecture.vocabulary.max(vocabulary);
    }

    fn new_rows(&self) -> usize {
        self.architecture.vocabulary - self.stored_vocabulary
    }

    /// The tables that have more rows than in the model's files.
    pub fn grown_tables(&self) -> Vec<Module> {
        let mut modules = self.architecture.modules();
        modules.retain(|module| {
            self.new_rows() > 0 && matches!(module.kind, Kind::Embedding | Kind::LanguageHead)
        });
        modules
    }

    fn embedding_name(&self) -> String {
        self.architecture.path(self.architecture.names.tokens) + ".weight"
    }

    fn is_table(&self, name: &str) -> bool {
        name.strip_suffix(".weight") == Some(HEAD) || name == self.embedding_name()
    }

    /// Those of the embedding's `rows` that are in the model's files, as f32.
    pub fn stored_embeddings(&self, rows: &[u32]) -> Result<Vec<(u32, Vec<f32>)>> {
        let rows: Vec<u32> =
            rows.iter().copied().filter(|row| (*row as usize) < self.stored_vocabulary).collect();
        let table = self.tensor_files()?.read_rows(&self.embedding_name(), &rows)?;
        Ok(rows.into_iter().zip(table.to_dtype(DType::F32)?.to_vec2()?).collect())
    }

    /// A tied head is stored as the embedding.
    pub(super) fn stored_name(&self, files: &TensorFiles, name: &str) -> String {
        if self.is_table(name) && !files.contains(name) { self.embedding_name() } else { name.to_owned() }
    }

    /// The shape in the files of the model's tensor with `shape`.
    pub(super) fn stored_shape(&self, name: &str, shape: &[usize]) -> Vec<usize> {
        match shape {
            [_, channels] if self.is_table(name) => vec![self.stored_vocabulary, *channels],
            _ => shape.to_vec(),
        }
    }

    pub(super) fn grown(&self, name: &str, stored: Tensor) -> Result<Tensor> {
        if self.new_rows() == 0 || !self.is_table(name) {
            return Ok(stored);
        }
        Ok(Tensor::cat(&[&stored, &mean_row(&stored)?.repeat((self.new_rows(), 1))?], 0)?)
    }

    /// One of the model's tensors, with the rows of added tokens.
    pub fn read(&self, files: &TensorFiles, name: &str) -> Result<Tensor> {
        self.grown(name, files.read(&self.stored_name(files, name))?)
    }
}

/// The end of an embedding that stays on disk.
pub(super) struct NewRows {
    first: u32,
    row: Tensor,
}

impl NewRows {
    pub fn of(base: &Base, files: &dyn Tensors) -> Result<Option<Self>> {
        let read = || {
            Ok(Self {
                first: base.stored_vocabulary as u32,
                row: mean_row(&files.read_hashed(&base.embedding_name())?.0)?,
            })
        };
        (base.new_rows() > 0).then(read).transpose()
    }

    /// The rows of `tokens`, of which `read` gives the stored ones.
    pub fn among(&self, tokens: &[u32], read: impl FnOnce(&[u32]) -> Result<Tensor>) -> Result<Tensor> {
        let stored = read(&tokens.iter().map(|token| *token.min(&(self.first - 1))).collect::<Vec<_>>())?;
        let sources = (1..).zip(tokens).map(|(at, token)| if *token < self.first { at } else { 0u32 });
        Ok(Tensor::cat(&[&self.row, &stored], 0)?
            .index_select(&Tensor::from_iter(sources, &Device::Cpu)?, 0)?)
    }
}
