//! A dense feed-forward part.

use super::inventory::{Inventory, Widths};

#[derive(Debug, Clone, PartialEq)]
pub struct Mlp {
    /// The gate and `up` have two layers or one for both. An MLP without a gate has one.
    pub inputs: &'static [&'static str],
    pub output: &'static str,
    pub width: usize,
    pub is_gated: bool,
    pub has_bias: bool,
}

impl Mlp {
    /// The widths of what its input layers give, once a fused layer's output is split.
    pub fn input_widths(&self) -> Vec<usize> {
        vec![self.width; if self.is_gated { 2 } else { 1 }]
    }

    pub(super) fn list(&self, hidden: usize, inventory: &mut Inventory) {
        inventory.inputs(self.inputs, &self.input_widths(), hidden, self.has_bias);
        inventory.linear(self.output, [hidden, self.width], self.has_bias);
    }

    pub(super) fn widths(&self) -> Widths {
        let projected = self.input_widths().iter().sum::<usize>();
        let inner = self.width;
        Widths { recorded: projected + inner, gradient: 2 * inner, projected, inner, ..Widths::default() }
    }
}
