//! Qwen3.5's gated delta net: a short convolution, the gated delta rule, and a gated norm on each head.

use super::inventory::{Inventory, Widths};

#[derive(Debug, Clone, PartialEq)]
pub struct DeltaNet {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    pub taps: usize,
}

impl DeltaNet {
    /// They give the queries, keys and values side by side; the norm's gates; and the rule's `b` and `a`.
    pub const INPUTS: [&str; 4] = [
        "linear_attn.in_proj_qkv",
        "linear_attn.in_proj_z",
        "linear_attn.in_proj_b",
        "linear_attn.in_proj_a",
    ];
    pub const FILTER: &str = "linear_attn.conv1d";
    /// The logarithm of each head's rate of decay.
    pub const LOG_RATES: &str = "linear_attn.A_log";
    pub const BIASES: &str = "linear_attn.dt_bias";
    /// Its weight is stored as it is used, whatever the model's other norms add to theirs.
    pub const NORM: &str = "linear_attn.norm.weight";
    pub const OUTPUT: &str = "linear_attn.out_proj";

    pub fn key_width(&self) -> usize {
        self.key_heads * self.key_dim
    }

    pub fn value_width(&self) -> usize {
        self.value_heads * self.value_dim
    }

    fn convolved_width(&self) -> usize {
        2 * self.key_width() + self.value_width()
    }

    pub(super) fn list(&self, hidden: usize, inventory: &mut Inventory) {
        let widths = [self.convolved_width(), self.value_width(), self.value_heads, self.value_heads];
        inventory.inputs(&Self::INPUTS, &widths, hidden, false);
        inventory.linear(Self::OUTPUT, [hidden, self.value_width()], false);
        inventory.other(format!("{}.weight", Self::FILTER), &[self.convolved_width(), 1, self.taps]);
        inventory.other(Self::LOG_RATES, &[self.value_heads]);
        inventory.other(Self::BIASES, &[self.value_heads]);
        inventory.other(Self::NORM, &[self.value_dim]);
    }

    pub(super) fn widths(&self) -> Widths {
        let values = self.value_width();
        let convolved = self.convolved_width();
        Widths {
            recorded: convolved + 4 * self.key_width() + 5 * values + 2 * self.value_heads,
            gradient: 2 * convolved,
            gpu_gradient_floats: 2 * (values + self.value_heads * self.key_dim),
            projected: 3 * convolved + values,
            inner: values,
            ..Widths::default()
        }
    }
}
