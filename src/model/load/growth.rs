//! Rows for added tokens, in the embedding and in the head. Each starts as the mean of the stored rows,
//! unless an adapter brings it.

use candle_core::{DType, Device::Cpu, Tensor};

use super::base::Base;
use super::stored::StoredTensors;
use crate::adapter::{Kind, Module};
use crate::error::Result;
use crate::files::tensors::Tensors;
use crate::model::architecture::HEAD;

/// This many rows are held in f32 at a time.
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
        self.architecture.vocabulary.saturating_sub(self.stored_vocabulary)
    }

    /// `copy` gives a table as an adapter was trained with it.
    pub fn take_new_rows(&mut self, copy: impl Fn(&Module) -> Result<Option<Tensor>>) -> Result<()> {
        let count = self.new_rows();
        if count == 0 {
            return Ok(());
        }
        for table in self.grown_tables() {
            let rows = match copy(&table)? {
                Some(whole) => Some(whole.narrow(0, self.stored_vocabulary, count)?.force_contiguous()?),
                None => None,
            };
            if table.kind == Kind::LanguageHead {
                self.given_rows.head = rows;
            } else {
                self.given_rows.embedding = rows;
            }
        }
        Ok(())
    }

    /// The rows that follow the `stored` ones of the table `name`.
    fn rows_after(&self, name: &str, stored: &Tensor) -> Result<Tensor> {
        let embedding = self.given_rows.embedding.as_ref();
        let head = self.given_rows.head.as_ref();
        let (own, other) = if name == self.embedding_name() { (embedding, head) } else { (head, embedding) };
        let given = if self.architecture.tied { own.or(other) } else { own };
        Ok(match given {
            Some(given) => given.to_dtype(stored.dtype())?,
            None => mean_row(stored)?.repeat((self.new_rows(), 1))?,
        })
    }

    pub fn new_embedding_rows(&self, files: &dyn Tensors) -> Result<Option<NewRows>> {
        if self.new_rows() == 0 {
            return Ok(None);
        }
        let name = self.embedding_name();
        let (stored, _) = files.read_hashed(&name)?;
        Ok(Some(NewRows { first: self.stored_vocabulary as u32, rows: self.rows_after(&name, &stored)? }))
    }

    /// The tables that have more rows, or fewer, than in the model's files.
    pub fn grown_tables(&self) -> Vec<Module> {
        if self.architecture.vocabulary == self.stored_vocabulary {
            return Vec::new();
        }
        let mut modules = self.architecture.modules();
        modules.retain(|module| module.is_table());
        modules
    }

    pub fn embedding_name(&self) -> String {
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
    pub(super) fn stored_name(&self, files: &StoredTensors, name: &str) -> String {
        if self.is_table(name) && !files.contains(name) { self.embedding_name() } else { name.to_owned() }
    }

    /// The shape in the files of the model's tensor with `shape`.
    pub(super) fn stored_shape(&self, name: &str, shape: &[usize]) -> Vec<usize> {
        match shape {
            [_, channels] if self.is_table(name) => vec![self.stored_vocabulary, *channels],
            _ => shape.to_vec(),
        }
    }

    /// Another program's `resize_token_embeddings` may have cut a table's spare rows off.
    pub(super) fn resized(&self, name: &str, stored: Tensor) -> Result<Tensor> {
        Ok(match self.architecture.vocabulary {
            rows if rows == self.stored_vocabulary || !self.is_table(name) => stored,
            rows if rows < self.stored_vocabulary => stored.narrow(0, 0, rows)?.force_contiguous()?,
            _ => Tensor::cat(&[&stored, &self.rows_after(name, &stored)?], 0)?,
        })
    }

    /// One of the model's tensors, with the rows of added tokens.
    pub fn read(&self, files: &StoredTensors, name: &str) -> Result<Tensor> {
        self.resized(name, files.read(&self.stored_name(files, name))?)
    }
}

/// The end of an embedding that stays on disk.
pub struct NewRows {
    first: u32,
    rows: Tensor,
}

impl NewRows {
    /// The rows of `tokens`, of which `read` gives the stored ones.
    pub fn among(&self, tokens: &[u32], read: impl FnOnce(&[u32]) -> Result<Tensor>) -> Result<Tensor> {
        let stored = read(&tokens.iter().map(|token| *token.min(&(self.first - 1))).collect::<Vec<_>>())?;
        let source = |(at, token): (u32, &u32)| token.checked_sub(self.first).unwrap_or(at);
        let sources = (self.rows.dim(0)? as u32..).zip(tokens).map(source);
        Ok(Tensor::cat(&[&self.rows, &stored], 0)?.index_select(&Tensor::from_iter(sources, &Cpu)?, 0)?)
    }
}
