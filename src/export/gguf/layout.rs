//! Where llama.cpp keeps each of transformers' tensors, and in what form.

use candle_core::quantized::GgmlDType;
use candle_core::{DType, Tensor};

use super::dialect::Dialect;
use crate::error::{Error, Result};
use crate::model::{Architecture, HEAD};

pub const EMBEDDING: &str = "token_embd";
pub const POSITIONS: &str = "position_embd";
pub const OUTPUT: &str = "output";

/// One tensor of the file.
pub struct Slot {
    /// As transformers names it.
    pub source: String,
    pub name: String,
    pub block: Option<usize>,
    /// The name without its block and its ending: `attn_q`.
    pub part: &'static str,
    /// In the file.
    pub shape: Vec<usize>,
    is_transposed: bool,
    /// The number of heads whose rows are reordered: `llama` rotates neighbouring channels, and transformers
    /// those half a head apart.
    interleaved: Option<usize>,
    /// The file has `(value + offset) × factor`.
    offset: f64,
    factor: f64,
}

/// The two names of each module of a block.
fn block_parts(model: &Architecture) -> Vec<(&'static str, &'static str)> {
    let names = model.names;
    let attention: &[_] =
        if names.attention_in.len() == 1 { &["attn_qkv"] } else { &["attn_q", "attn_k", "attn_v"] };
    let mlp: &[_] = if names.mlp_in.len() == 1 { &["ffn_up"] } else { &["ffn_gate", "ffn_up"] };
    let norms = [
        (names.input_norms, ["attn_norm", "ffn_norm"]),
        (names.output_norms, ["post_attention_norm", "post_ffw_norm"]),
        (names.head_norms, ["attn_q_norm", "attn_k_norm"]),
    ];
    let inputs = names.attention_in.iter().zip(attention).chain(names.mlp_in.iter().zip(mlp));
    inputs
        .map(|(ours, theirs)| (*ours, *theirs))
        .chain([(names.attention_out, "attn_output"), (names.mlp_out, "ffn_down")])
        .chain(norms.into_iter().flat_map(|(ours, theirs)| ours.into_iter().flatten().zip(theirs)))
        .collect()
}

/// The block and the part that the module at `path` is.
fn locate(model: &Architecture, path: &str) -> Option<(Option<usize>, &'static str)> {
    let names = model.names;
    if let Some(rest) = path.strip_prefix(&model.path(names.blocks)) {
        let (block, module) = rest.split_once('.')?;
        let (_, part) = block_parts(model).into_iter().find(|(ours, _)| *ours == module)?;
        return Some((Some(block.parse().ok()?), part));
    }
    let outer =
        [(Some(names.tokens), EMBEDDING), (names.positions, POSITIONS), (names.final_norm, "output_norm")];
    let found = outer.into_iter().find(|(ours, _)| ours.is_some_and(|ours| model.path(ours) == path));
    found.map(|(_, part)| part).or((path == HEAD).then_some(OUTPUT)).map(|part| (None, part))
}

impl Slot {
    /// `shape` is that in transformers' files.
    pub fn new(dialect: &Dialect, source: &str, shape: &[usize]) -> Result<Self> {
        let model = dialect.model;
        let (path, ending) = source.rsplit_once('.').unwrap_or_default();
        let (block, part) = locate(model, path).ok_or_else(|| {
            Error::input(format!("GGUF has no place for `{source}`"), "merge with --format safetensors")
        })?;
        let is_transposed = model.names.is_transposed && block.is_some() && shape.len() == 2;
        let heads = match part {
            "attn_q" => Some(dialect.attention.heads),
            "attn_k" => Some(dialect.attention.kv_heads),
            _ => None,
        };
        let last_on_queries = if model.names.head_norms.is_some() { "attn_q_norm" } else { "attn_q" };
        Ok(Self {
            source: source.to_owned(),
            name: format!("{}{part}.{ending}", block.map_or(String::new(), |block| format!("blk.{block}."))),
            block,
            part,
            shape: if is_transposed { vec![shape[1], shape[0]] } else { shape.to_vec() },
            is_transposed,
            interleaved: heads.filter(|_| dialect.target.interleaves_rope),
            offset: if part.ends_with("_norm") { model.norm_offset } else { 0.0 },
            factor: if part == last_on_queries { dialect.query_factor() } else { 1.0 },
        })
    }

    /// The type in memory of the whole tensor, which the file has in `stored`. The tables are by far the largest.
    pub fn held_as(&self, stored: GgmlDType) -> DType {
        match stored {
            _ if ![EMBEDDING, OUTPUT].contains(&self.part) => DType::F32,
            GgmlDType::F32 => DType::F32,
            GgmlDType::BF16 => DType::BF16,
            _ => DType::F16,
        }
    }

    /// Whether the file has transformers' rows as they are.
    pub fn is_verbatim(&self) -> bool {
        !self.is_transposed && self.interleaved.is_none() && !self.is_rescaled()
    }

    fn is_rescaled(&self) -> bool {
        (self.offset, self.factor) != (0.0, 1.0)
    }

    /// From transformers' form to the file's.
    pub fn arrange(&self, tensor: Tensor) -> Result<Tensor> {
        self.arrange_outputs(if self.is_transposed { tensor.t()?.contiguous()? } else { tensor })
    }

    /// For anything with a row for each output: the weight, its bias, or an adapter's B.
    pub fn arrange_outputs(&self, mut tensor: Tensor) -> Result<Tensor> {
        if self.is_rescaled() {
            tensor = tensor.to_dtype(DType::F32)?.affine(self.factor, self.offset * self.factor)?;
        }
        self.regroup(tensor, |half| [2, half])
    }

    /// From the file's form to transformers'.
    pub fn restore(&self, mut tensor: Tensor) -> Result<Tensor> {
        if self.is_rescaled() {
            tensor = tensor.to_dtype(DType::F32)?.affine(self.factor.recip(), -self.offset)?;
        }
        let tensor = self.regroup(tensor, |half| [half, 2])?;
        Ok(if self.is_transposed { tensor.t()?.contiguous()? } else { tensor })
    }

    /// Takes each head's rows as a grid, which `grid` makes of half their number, and transposes it.
    fn regroup(&self, tensor: Tensor, grid: impl Fn(usize) -> [usize; 2]) -> Result<Tensor> {
        let Some(heads) = self.interleaved else { return Ok(tensor) };
        let [rows, cols] = grid(tensor.dim(0)? / heads / 2);
        let grids = tensor.reshape((heads, rows, cols, ()))?;
        Ok(grids.transpose(1, 2)?.contiguous()?.reshape(tensor.shape())?)
    }
}
