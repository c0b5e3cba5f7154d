//! From tokens to the first block's input.

use candle_core::{DType, Device, Tensor};

use super::Pass;
use super::head::Head;
use crate::error::{Error, Result};
use crate::files::tensors::TensorFiles;
use crate::ops::{self, Normalizer, Tape, Value, Var};

pub(super) struct Embedding {
    /// The tables stay on disk: a batch needs few of their rows.
    pub files: TensorFiles,
    /// Whether the tokens' rows come from the head instead, which is the same table, on the same device.
    pub is_head: bool,
    pub norm: Option<Normalizer>,
}

impl Embedding {
    pub fn forward<'a>(&'a self, pass: &'a Pass) -> Result<Value> {
        let (shape, input, place) = (&pass.model.architecture, pass.input, pass.model.placement.embedding());
        let rows = |table: &str, rows: &[u32]| self.files.read_rows(&(shape.path(table) + ".weight"), rows);
        let mut tokens = match &pass.model.head {
            Head::Language(head) if self.is_head => head.weight.rows(&input.tokens)?,
            _ => Value::activations(place, &rows(shape.names.tokens, &input.tokens)?)?,
        };
        if shape.is_gemma {
            // transformers rounds this factor to the model's type.
            let factor = Tensor::new((shape.hidden as f32).sqrt(), &Device::Cpu)?.to_dtype(place.dtype())?;
            tokens = ops::scale_rows(
                &tokens,
                &vec![factor.to_dtype(DType::F32)?.to_scalar()?; input.tokens.len()],
            )?;
        }
        let Some(table) = shape.names.positions else { return Ok(tokens) };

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
        let others = Var::constant(Value::activations(place, &others)?);
        place.run(|| {
            Tape::run(tokens, |tape, tokens| {
                let sum = ops::add(tape, &tokens, &others)?;
                let normed = self.norm.iter().try_fold(sum, |sum, norm| ops::normalize(tape, &sum, norm))?;
                Ok(ops::dropout(tape, normed, pass.dropout(shape.dropout.embedding, "embedding", ""))?.into())
            })
        })
    }
}
