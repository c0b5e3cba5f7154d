//! The form in which llama.cpp keeps each of transformers' tensors.

use candle_core::{DType, Device::Cpu, Tensor};

use super::names::{self, EMBEDDING, GATES_AND_UPS, Name, OUTPUT, PER_LAYER_TABLE};
use crate::error::{Error, Result};
use crate::model::architecture::Architecture;
use crate::model::family::GgufArchitecture;
use crate::model::parts::{DeltaNet, Layer, Mixer};

#[derive(Clone, Copy)]
pub struct Layout<'a> {
    pub model: &'a Architecture,
    pub target: GgufArchitecture,
}

/// One tensor of the file. It holds one of transformers' tensors, or the gates or the ups of a layer of experts.
#[derive(Clone)]
pub struct Slot {
    /// As transformers names it.
    pub source: String,
    pub name: String,
    pub block: Option<usize>,
    /// The name without its block and its ending: `attn_q`.
    pub part: &'static str,
    /// The shape that it has in the file.
    pub shape: Vec<usize>,
    /// The source as [matrices, outputs, inputs]. Only experts have several matrices, and a vector has one input.
    pub grid: [usize; 3],
    /// Whether the source has [inputs, outputs].
    is_transposed: bool,
    /// Which of the source's outputs each row of a matrix is, unless they are all there in order.
    pub(super) rows: Option<Vec<u32>>,
    /// The same for the inputs.
    pub(super) columns: Option<Vec<u32>>,
    values: Values,
}

#[derive(Clone, Copy, PartialEq)]
enum Values {
    Same,
    /// The file has `(value + offset) × factor`.
    Scaled {
        offset: f64,
        factor: f64,
    },
    /// The file has `−exp(value)`.
    Decay,
}

impl Layout<'_> {
    /// llama.cpp takes Gemma's attention scale from its shape, so the queries must make up the difference.
    fn query_factor(&self, layer: &Layer) -> f64 {
        let Some(attention) = layer.attention().filter(|_| self.target.scales_scores) else { return 1.0 };
        let scales_by_hidden = self.target.blocks_scaled_by_hidden == Some(self.model.blocks());
        let width = if scales_by_hidden { self.model.hidden / attention.heads } else { attention.head_dim };
        f64::from(attention.scale / (width as f32).sqrt().recip())
    }

    /// The tensors of the file that hold `source`, which has `shape` in transformers.
    pub fn slots(&self, source: &str, shape: &[usize]) -> Result<Vec<Slot>> {
        let name = names::locate(self.model, &self.target, source).ok_or_else(|| {
            Error::input(format!("GGUF has no place for `{source}`"), "merge with --format safetensors")
        })?;
        let whole = self.whole(source, shape, &name);
        if name.part != GATES_AND_UPS {
            return Ok(vec![whole]);
        }
        let width = whole.grid[1] as u32 / 2;
        let is_interleaved = self.has_transposed_experts(&name);
        let half = |(index, part): (u32, &'static str)| {
            let row = |at: u32| if is_interleaved { 2 * at + index } else { index * width + at };
            let mut half = Slot { part, rows: Some((0..width).map(row).collect()), ..whole.clone() };
            half.name = whole.name.replace(GATES_AND_UPS, part);
            half.shape[1] /= 2;
            half
        };
        let halves = [(0, "ffn_gate_exps"), (1, "ffn_up_exps")].map(half);
        Ok(if self.target.fuses_experts { vec![whole] } else { halves.into() })
    }

    fn has_transposed_experts(&self, name: &Name) -> bool {
        let mixture = name.block.and_then(|block| self.model.layers[block].mixture());
        mixture.is_some_and(|mixture| mixture.names.is_transposed)
    }

    fn whole(&self, source: &str, shape: &[usize], name: &Name) -> Slot {
        let Name { block, part, ending } = *name;
        let is_of_experts = part.ends_with("_exps");
        let is_transposed = match shape {
            [_, _, _] => is_of_experts && self.has_transposed_experts(name),
            [_, _] => self.model.names.is_transposed && block.is_some(),
            _ => false,
        };
        let (grid, stored) = match *shape {
            [count, inputs, outputs] if is_transposed => ([count, outputs, inputs], 0..3),
            [count, outputs, inputs] if is_of_experts => ([count, outputs, inputs], 0..3),
            [channels, _, taps] => ([1, channels, taps], 1..3),
            [count, outputs] if is_of_experts => ([count, outputs, 1], 0..2),
            [inputs, outputs] if is_transposed => ([1, outputs, inputs], 1..3),
            [1, inputs] if part == "ffn_gate_inp_shexp" => ([1, 1, inputs], 2..3),
            [outputs, inputs] => ([1, outputs, inputs], 1..3),
            _ => ([1, shape.iter().product(), 1], 1..2),
        };
        let layer = block.map(|block| &self.model.layers[block]);
        let [rows, columns] = layer.map_or([None, None], |layer| self.orders(layer, part));
        Slot {
            source: source.to_owned(),
            name: format!("{}{part}{ending}", block.map_or(String::new(), |block| format!("blk.{block}."))),
            block,
            part,
            shape: grid[stored].to_vec(),
            grid,
            is_transposed,
            rows,
            columns,
            values: self.values(layer, part),
        }
    }

    /// The order of the rows, and that of the columns.
    fn orders(&self, layer: &Layer, part: &str) -> [Option<Vec<u32>>; 2] {
        match &layer.mixer {
            // `llama` rotates neighbouring channels, and transformers those half a head apart.
            Mixer::Attention(attention) if self.target.interleaves_rope => {
                let heads = match part {
                    "attn_q" => attention.heads,
                    "attn_k" => attention.kv_heads,
                    _ => return [None, None],
                };
                let len = attention.head_dim;
                let order = (0..heads).flat_map(|head| transposed(head * len, [2, len / 2], 1));
                [Some(order.collect()), None]
            }
            Mixer::DeltaNet(net) if net.value_heads != net.key_heads => value_head_orders(net, part),
            _ => [None, None],
        }
    }

    fn values(&self, layer: Option<&Layer>, part: &str) -> Values {
        let is_norm = part.ends_with("_norm") && part != "ssm_norm";
        let offset = if is_norm { self.model.norm_offset } else { 0.0 };
        let last_on_queries = if self.model.names.head_norms.is_some() { "attn_q_norm" } else { "attn_q" };
        let factor = layer.filter(|_| part == last_on_queries).map_or(1.0, |layer| self.query_factor(layer));
        match part {
            "ssm_a" => Values::Decay,
            _ if offset == 0.0 && factor == 1.0 => Values::Same,
            _ => Values::Scaled { offset, factor },
        }
    }
}

/// The numbers from `first` on, taken as a grid of runs of `len`, column by column.
fn transposed(first: usize, [rows, cols]: [usize; 2], len: usize) -> impl Iterator<Item = u32> {
    let runs = (0..cols).flat_map(move |col| (0..rows).map(move |row| row * cols + col));
    runs.flat_map(move |run| (0..len).map(move |at| (first + run * len + at) as u32))
}

/// In transformers the value heads that share a key head are neighbours. In llama.cpp the key heads take turns.
fn value_head_orders(net: &DeltaNet, part: &str) -> [Option<Vec<u32>>; 2] {
    let heads = [net.key_heads, net.value_heads / net.key_heads];
    let after =
        |first: usize, len: usize| Some((0..first as u32).chain(transposed(first, heads, len)).collect());
    match part {
        "attn_qkv" | "ssm_conv1d" => [after(2 * net.key_width(), net.value_dim), None],
        "attn_gate" => [after(0, net.value_dim), None],
        "ssm_beta" | "ssm_alpha" | "ssm_a" | "ssm_dt" => [after(0, 1), None],
        "ssm_out" => [None, after(0, net.value_dim)],
        _ => [None, None],
    }
}

/// Where each number is in `order`.
pub(super) fn inverse(order: &[u32]) -> Vec<u32> {
    let mut places = vec![0; order.len()];
    for (place, number) in (0..).zip(order) {
        places[*number as usize] = place;
    }
    places
}

/// Where each of the source's outputs is among the rows of its `slots`, one after the other.
pub(super) fn row_places(slots: &[Slot]) -> Option<Vec<u32>> {
    let orders: Option<Vec<&[u32]>> = slots.iter().map(|slot| slot.rows.as_deref()).collect();
    orders.map(|orders| inverse(&orders.concat()))
}

fn select(tensor: Tensor, order: Option<&[u32]>, axis: usize) -> Result<Tensor> {
    let Some(order) = order else { return Ok(tensor) };
    Ok(tensor.contiguous()?.index_select(&Tensor::new(order, &Cpu)?, axis)?)
}

impl Slot {
    /// The embedding's table once more, for an architecture that needs a head of its own.
    pub fn as_head(&self) -> Self {
        Self { name: format!("{OUTPUT}.weight"), part: OUTPUT, ..self.clone() }
    }

    pub fn is_table(&self) -> bool {
        [EMBEDDING, OUTPUT, PER_LAYER_TABLE].contains(&self.part)
    }

    /// Whether it is a table or a layer of experts, which are by far the largest tensors.
    pub fn is_large(&self) -> bool {
        self.is_table() || self.shape.len() == 3
    }

    /// Whether llama.cpp can compute with it in another type than f32.
    pub fn is_quantizable(&self) -> bool {
        let exact = [names::POSITIONS, "ffn_gate_inp", "ssm_conv1d", "shortconv.conv"];
        self.shape.len() > 1 && self.name.ends_with(".weight") && !exact.contains(&self.part)
    }

    /// Whether the file has the source's own numbers, in any order.
    pub(super) fn keeps_values(&self) -> bool {
        self.values == Values::Same
    }

    /// From transformers' form to the file's.
    pub fn arrange(&self, tensor: Tensor) -> Result<Tensor> {
        let [count, outputs, inputs] = self.grid;
        let matrices = match self.is_transposed {
            true => tensor.reshape((count, inputs, outputs))?.t()?.contiguous()?,
            false => tensor.reshape((count, outputs, inputs))?,
        };
        self.arrange_outputs(self.arrange_inputs(matrices)?)
    }

    /// For the weight, its bias, or an adapter's B, as [matrices, outputs, any].
    pub fn arrange_outputs(&self, tensor: Tensor) -> Result<Tensor> {
        let tensor = select(tensor, self.rows.as_deref(), 1)?;
        Ok(match self.values {
            Values::Same => tensor,
            Values::Scaled { offset, factor } => {
                tensor.to_dtype(DType::F32)?.affine(factor, offset * factor)?
            }
            Values::Decay => tensor.to_dtype(DType::F32)?.exp()?.neg()?,
        })
    }

    /// For the weight or an adapter's A, as [matrices, any, inputs].
    pub fn arrange_inputs(&self, tensor: Tensor) -> Result<Tensor> {
        select(tensor, self.columns.as_deref(), 2)
    }

    /// From the file's values to transformers', for [matrices, outputs, inputs] whose rows are in order again.
    pub(super) fn restore(&self, tensor: Tensor) -> Result<Tensor> {
        let tensor = select(tensor, self.columns.as_deref().map(inverse).as_deref(), 2)?;
        let tensor = match self.values {
            Values::Same => tensor,
            Values::Scaled { offset, factor } => {
                tensor.to_dtype(DType::F32)?.affine(factor.recip(), -offset)?
            }
            Values::Decay => tensor.to_dtype(DType::F32)?.neg()?.log()?,
        };
        Ok(if self.is_transposed { tensor.t()?.contiguous()? } else { tensor })
    }
}
