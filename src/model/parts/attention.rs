//! Attention, with all that one family or another adds to it.

use super::inventory::{Inventory, Widths};

#[derive(Debug, Clone, PartialEq)]
pub struct SelfAttention {
    /// Queries, keys and values have three layers, or one for all. `keys` says which of them the block has.
    pub inputs: &'static [&'static str],
    pub output: &'static str,
    /// The norms on each head of the queries and of the keys.
    pub head_norms: Option<[&'static str; 2]>,
    /// Whether each head of the values is normalized too, with no weight.
    pub normalizes_values: bool,
    pub has_input_bias: bool,
    pub has_output_bias: bool,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub scale: f32,
    pub window: Option<usize>,
    /// Which of the model's RoPEs it uses, if any.
    pub rope: Option<usize>,
    pub score_cap: Option<f32>,
    pub query_scaling: Option<QueryScaling>,
    pub keys: KeySource,
    pub gate: Option<Gate>,
    /// The name of the tensor that has each head's sink.
    pub sinks: Option<&'static str>,
}

/// Queries grow with their position, by `1 + beta × ln(1 + ⌊position / period⌋)`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct QueryScaling {
    pub beta: f32,
    pub period: usize,
}

impl QueryScaling {
    pub fn at(self, position: u32) -> f32 {
        1.0 + self.beta * ((position as usize / self.period) as f32).ln_1p()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KeySource {
    /// Keys and values each have their own weights.
    Own,
    /// The keys' layer gives the values too.
    AlsoValues,
    /// It attends to the keys and values of this earlier block.
    Block(usize),
}

/// What the attention's result is multiplied by, after a sigmoid.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Gate {
    /// In the queries' layer, each head's channels are followed by as many gates.
    InQueries,
    /// This layer gives a gate for each head.
    PerHead(&'static str),
}

impl SelfAttention {
    pub fn query_width(&self) -> usize {
        self.heads * self.head_dim
    }

    pub fn key_width(&self) -> usize {
        self.kv_heads * self.head_dim
    }

    /// The widths of what its input layers give, once a fused layer's output is split.
    pub fn input_widths(&self) -> Vec<usize> {
        let queries = self.query_width() * if self.gate == Some(Gate::InQueries) { 2 } else { 1 };
        match self.keys {
            KeySource::Own => vec![queries, self.key_width(), self.key_width()],
            KeySource::AlsoValues => vec![queries, self.key_width()],
            KeySource::Block(_) => vec![queries],
        }
    }

    /// Those of `inputs` that the block has.
    pub fn own_inputs(&self) -> &'static [&'static str] {
        &self.inputs[..self.inputs.len().min(self.input_widths().len())]
    }

    /// Those of `head_norms` that the block has.
    pub fn own_head_norms(&self) -> [Option<&'static str>; 2] {
        let Some([queries, keys]) = self.head_norms else { return [None; 2] };
        [Some(queries), Some(keys).filter(|_| self.lender().is_none())]
    }

    /// The earlier block whose keys and values it uses.
    pub fn lender(&self) -> Option<usize> {
        if let KeySource::Block(block) = self.keys { Some(block) } else { None }
    }

    /// Whether it has queries, keys and values of its own, and no more than norms and RoPE on them.
    pub fn is_plain(&self) -> bool {
        self.keys == KeySource::Own && self.gate.is_none() && !self.normalizes_values
    }

    pub(super) fn list(&self, hidden: usize, inventory: &mut Inventory) {
        inventory.inputs(self.own_inputs(), &self.input_widths(), hidden, self.has_input_bias);
        if let Some(Gate::PerHead(path)) = self.gate {
            inventory.linear(path, [self.heads, hidden], false);
        }
        inventory.linear(self.output, [hidden, self.query_width()], self.has_output_bias);
        inventory.norms.extend(self.own_head_norms().into_iter().flatten().map(|path| (path, self.head_dim)));
        if let Some(name) = self.sinks {
            inventory.other(name, &[self.heads]);
        }
    }

    pub(super) fn widths(&self) -> Widths {
        let queries = self.query_width();
        let keys = if self.lender().is_some() { 0 } else { self.key_width() };
        let normed = if self.head_norms.is_some() { queries + keys } else { 0 };
        let normed_values = if self.normalizes_values { keys } else { 0 };
        let gated = match self.gate {
            None => 0,
            Some(Gate::InQueries) => 2 * queries,
            Some(Gate::PerHead(_)) => queries + 2 * self.heads,
        };
        Widths {
            recorded: 2 * queries + 2 * keys + normed + normed_values + gated,
            recorded_floats: self.heads,
            gradient: queries + 2 * self.key_width(),
            gpu_gradient_floats: 0,
            projected: self.input_widths().iter().sum(),
            inner: queries,
            cache: 2 * keys,
        }
    }
}
