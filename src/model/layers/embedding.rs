//! From tokens to the first block's input.

use std::sync::Arc;

use candle_core::{DType, Device::Cpu, Tensor};

use super::context::{Context, Tokens};
use super::head::Head;
use crate::error::{Error, Result};
use crate::files::tensors::Tensors;
use crate::model::load::{Base, NewRows};
use crate::ops::{self, Deferred, Device, Normalizer, Tape, TrainedEmbedding, Value, Var};

/// This many rows, spread over the table, are hashed to tell it from other tables.
const HASHED_ROWS: usize = 256;

pub struct Embedding {
    /// The tables stay on disk, because a batch needs few of their rows.
    pub files: Arc<dyn Tensors>,
    pub device: Device,
    pub new_rows: Option<NewRows>,
    /// Whether the tokens' rows come from the head instead, which is the same table on the same device.
    pub is_head: bool,
    pub norm: Option<Normalizer>,
}

/// What the adapter trains of the tokens' table.
pub fn trained_table<'a>(context: &Context<'a>) -> Option<TrainedEmbedding<'a>> {
    let adapter = context.adapter?;
    let path = context.architecture.path(context.architecture.names.tokens);
    match adapter.layer(&path) {
        Some(lora) => Some(TrainedEmbedding::Adapted(lora)),
        None => adapter.saved(&path).map(TrainedEmbedding::Whole),
    }
}

/// Applies the family's factor on the tokens' vectors. Being linear, this is its own backward pass.
fn scaled(context: &Context, x: Value) -> Result<Value> {
    let shape = context.architecture;
    if !shape.scales_embeddings {
        return Ok(x);
    }
    // transformers rounds this factor to the model's type.
    let factor = Tensor::new((shape.hidden as f32).sqrt(), &Cpu)?.to_dtype(x.device().dtype())?;
    ops::scale_rows(&x, &vec![factor.to_dtype(DType::F32)?.to_scalar()?; x.shape()[0]])
}

impl Embedding {
    pub fn fingerprint(&self, base: &Base) -> Result<u64> {
        let last_row = base.stored_vocabulary - 1;
        let rows: Vec<u32> = (0..HASHED_ROWS).map(|at| (at * last_row / (HASHED_ROWS - 1)) as u32).collect();
        let table = self.files.read_rows(&base.embedding_name(), &rows)?;
        let values: Vec<f32> = table.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?;
        Ok(xxhash_rust::xxh3::xxh3_64(bytemuck::cast_slice(&values)))
    }

    pub fn forward(&self, context: &Context, head: &Head) -> Result<Value> {
        self.device.run(|| {
            let tokens = self.token_vectors(context, head)?;
            Tape::run(tokens, |tape, tokens| self.finish(tape, context, tokens))
        })
    }

    /// Adds to the gradients of a `table` that is trained. It runs the forward pass again.
    pub fn backward(
        &self,
        context: &Context,
        head: &Head,
        table: TrainedEmbedding,
        d_output: Value,
    ) -> Result<()> {
        let device = &self.device;
        let d_output = d_output.depart(device)?.arrive(device)?;
        device.run(|| {
            let tokens = self.token_vectors(context, head)?;
            let (_, recording) = Tape::record(tokens, true, |tape, x| self.finish(tape, context, x))?;
            let d_tokens = recording.backward(d_output)?;
            let d_tokens = d_tokens.ok_or_else(|| Error::failure("the embedding passed no gradient back"))?;
            table.backward(&context.input.tokens, &scaled(context, d_tokens)?)
        })
    }

    fn read_rows(&self, context: &Context, table: &str, rows: &[u32]) -> Result<Tensor> {
        self.files.read_rows(&(context.architecture.path(table) + ".weight"), rows)
    }

    fn token_vectors(&self, context: &Context, head: &Head) -> Result<Value> {
        let frozen = || self.frozen_vectors(context, head);
        let vectors = match trained_table(context) {
            Some(table) if context.cache.is_some() => table.decoded_rows(&context.input.tokens, frozen)?,
            Some(table) => table.rows(&context.input.tokens, frozen)?,
            None => frozen()?,
        };
        scaled(context, vectors)
    }

    fn frozen_vectors(&self, context: &Context, head: &Head) -> Result<Value> {
        let tokens = &context.input.tokens;
        if let Head::Language(head) = head
            && self.is_head
        {
            return head.weight.rows(tokens);
        }
        if !self.device.is_gpu() {
            return self.read_vectors(context, tokens);
        }
        // A GPU waits for these rows, so a token that repeats is read and sent once.
        let mut distinct = tokens.clone();
        distinct.sort_unstable();
        distinct.dedup();
        let row_of = |token: &u32| distinct.partition_point(|other| other < token) as u32;
        let rows: Vec<u32> = tokens.iter().map(row_of).collect();
        let vectors = self.read_vectors(context, &distinct)?;
        Tape::run(vectors, |tape, vectors| Ok(ops::select_rows(tape, &vectors, &rows)?.into()))
    }

    fn read_vectors(&self, context: &Context, tokens: &[u32]) -> Result<Value> {
        let read = |rows: &[u32]| self.read_rows(context, context.architecture.names.tokens, rows);
        let rows = match &self.new_rows {
            Some(new_rows) => new_rows.among(tokens, read)?,
            None => read(tokens)?,
        };
        Value::activations(&self.device, &rows)
    }

    /// All that lies between the tokens' vectors and the first block.
    fn finish<'a>(&'a self, tape: &mut Tape<'a>, context: &'a Context, tokens: Var) -> Result<Deferred<'a>> {
        let mut x = self.add_positions(tape, context, tokens)?;
        if let Some(norm) = &self.norm {
            x = ops::normalize(tape, &x, norm)?;
        }
        if let Some(pages) = &context.pages {
            x = pages.insert_visual_tokens(tape, &x)?;
        }
        let dropout = context.dropout(context.architecture.dropout.embedding, "embedding", "", Tokens::All);
        Ok(ops::dropout(tape, x, dropout)?.into())
    }

    /// Adds the positions and the token types, if the model has tables of them.
    fn add_positions(&self, tape: &mut Tape, context: &Context, tokens: Var) -> Result<Var> {
        let shape = context.architecture;
        let input = context.input;
        let Some(table) = shape.names.positions else { return Ok(tokens) };

        let limit = shape.position_limit().unwrap_or(usize::MAX);
        if input.positions.iter().any(|position| *position as usize >= limit) {
            let cause = format!("the text has more than the model's {limit} positions");
            return Err(Error::input(cause, "shorten it"));
        }
        let positions: Vec<u32> = input.positions.iter().map(|at| at + shape.first_position as u32).collect();
        let mut others = self.read_rows(context, table, &positions)?.to_dtype(DType::F32)?;
        if let Some(table) = shape.names.token_types {
            // A model with one type, such as RoBERTa, gives it to both texts of a pair.
            let last = shape.token_types as u32 - 1;
            let mut types: Vec<u32> = input.token_types.iter().map(|kind| last.min(*kind)).collect();
            types.resize(positions.len(), 0);
            others = (others + self.read_rows(context, table, &types)?.to_dtype(DType::F32)?)?;
        }
        if let Some(pages) = &context.pages {
            others = (others + pages.box_embeddings()?)?;
        }
        let others = Var::constant(Value::activations(&self.device, &others)?);
        ops::add(tape, &tokens, &others)
    }
}
