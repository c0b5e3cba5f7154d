//! From tokens to the first block's input.

use std::sync::Arc;

use candle_core::{DType, Device::Cpu, Tensor};

use super::head::Head;
use crate::error::{Error, Result};
use crate::files::tensors::Tensors;
use crate::model::load::growth::NewRows;
use crate::model::{Base, Pass};
use crate::ops::{self, Deferred, Normalizer, Tape, TrainedEmbedding, Value, Var};

/// So many rows, spread over the table, tell it from others.
const HASHED_ROWS: usize = 256;

pub struct Embedding {
    /// The tables stay on disk: a batch needs few of their rows.
    pub files: Arc<dyn Tensors>,
    pub new_rows: Option<NewRows>,
    /// Whether the tokens' rows come from the head instead, which is the same table, on the same device.
    pub is_head: bool,
    pub norm: Option<Normalizer>,
}

/// What the pass's adapter trains of the tokens' table.
pub fn trained<'a>(pass: &Pass<'a>) -> Option<TrainedEmbedding<'a>> {
    let (shape, adapter) = (&pass.model.architecture, pass.adapter?);
    let path = shape.path(shape.names.tokens);
    adapter.layer(&path).map(TrainedEmbedding::Adapted).or(adapter.saved(&path).map(TrainedEmbedding::Whole))
}

/// Gemma multiplies its tokens' vectors. It is its own backward pass.
fn scaled(pass: &Pass, x: Value) -> Result<Value> {
    let shape = &pass.model.architecture;
    if !shape.is_gemma {
        return Ok(x);
    }
    // transformers rounds this factor to the model's type.
    let factor = Tensor::new((shape.hidden as f32).sqrt(), &Cpu)?.to_dtype(x.device().dtype())?;
    ops::scale_rows(&x, &vec![factor.to_dtype(DType::F32)?.to_scalar()?; x.shape()[0]])
}

impl Embedding {
    pub fn fingerprint(&self, base: &Base) -> Result<u64> {
        let row = |at: usize| (at * (base.stored_vocabulary - 1) / (HASHED_ROWS - 1)) as u32;
        let rows =
            self.files.read_rows(&base.embedding_name(), &Vec::from_iter((0..HASHED_ROWS).map(row)))?;
        let values: Vec<f32> = rows.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?;
        Ok(xxhash_rust::xxh3::xxh3_64(bytemuck::cast_slice(&values)))
    }

    pub fn forward(&self, pass: &Pass) -> Result<Value> {
        let device = pass.model.placement.embedding();
        device.run(|| Tape::run(self.tokens(pass)?, |tape, tokens| self.finish(tape, pass, tokens)))
    }

    /// Adds to the gradients of a table that is trained. It runs the forward pass again.
    pub fn backward(&self, pass: &Pass, table: TrainedEmbedding, d_output: Value) -> Result<()> {
        let device = pass.model.placement.embedding();
        let d_output = d_output.depart(device)?.arrive(device)?;
        device.run(|| {
            let (_, recording) =
                Tape::record(self.tokens(pass)?, true, |tape, x| self.finish(tape, pass, x))?;
            let lost = || Error::failure("the embedding passed no gradient back");
            table
                .backward(&pass.input.tokens, &scaled(pass, recording.backward(d_output)?.ok_or_else(lost)?)?)
        })
    }

    fn tokens(&self, pass: &Pass) -> Result<Value> {
        let (shape, tokens) = (&pass.model.architecture, &pass.input.tokens);
        let read = |rows: &[u32]| self.files.read_rows(&(shape.path(shape.names.tokens) + ".weight"), rows);
        let frozen = || match (&pass.model.head, &self.new_rows) {
            (Head::Language(head), _) if self.is_head => head.weight.rows(tokens),
            (_, new_rows) => {
                let rows = new_rows.as_ref().map_or_else(|| read(tokens), |new| new.among(tokens, read))?;
                Value::activations(pass.model.placement.embedding(), &rows)
            }
        };
        scaled(pass, trained(pass).map_or_else(frozen, |table| table.rows(tokens, frozen))?)
    }

    /// Adds the positions and the types, where the model has tables of them.
    fn finish<'a>(&'a self, tape: &mut Tape<'a>, pass: &'a Pass, tokens: Var) -> Result<Deferred<'a>> {
        let (shape, input, device) = (&pass.model.architecture, pass.input, pass.model.placement.embedding());
        let rows = |table: &str, rows: &[u32]| self.files.read_rows(&(shape.path(table) + ".weight"), rows);
        let Some(table) = shape.names.positions else { return Ok(tokens.into()) };

        let limit = shape.position_limit().unwrap_or(usize::MAX);
        if input.positions.iter().any(|position| *position as usize >= limit) {
            return Err(Error::input(
                format!("the text has more than the model's {limit} positions"),
                "shorten it",
            ));
        }
        let positions: Vec<u32> = input.positions.iter().map(|at| at + shape.first_position as u32).collect();
        let mut others = rows(table, &positions)?.to_dtype(DType::F32)?;
        if let Some(table) = shape.names.token_types {
            // A model with one type, as RoBERTa is, gives it to both texts of a pair.
            let last = shape.token_types as u32 - 1;
            let types: Vec<u32> = (0..positions.len())
                .map(|at| input.token_types.get(at).map_or(0, |one| last.min(*one)))
                .collect();
            others = (others + rows(table, &types)?.to_dtype(DType::F32)?)?;
        }
        if let Some(pages) = &pass.pages {
            others = (others + pages.box_embeddings()?)?;
        }
        let others = Var::constant(Value::activations(device, &others)?);
        let sum = ops::add(tape, &tokens, &others)?;
        let normed = self.norm.iter().try_fold(sum, |sum, norm| ops::normalize(tape, &sum, norm))?;
        let normed =
            pass.pages.iter().try_fold(normed, |words, pages| pages.insert_visual_tokens(tape, &words))?;
        Ok(ops::dropout(tape, normed, pass.dropout(shape.dropout.embedding, "embedding", ""))?.into())
    }
}
