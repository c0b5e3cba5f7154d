//! Gemma 4's per-layer embeddings. Each token has a small vector for each block, from a table and from its own
//! embedding. The block ends with a third branch, in which that vector is gated by the hidden state.

use super::inventory::{Inventory, Widths};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PerLayerInputs {
    /// The channels of one block's vector.
    pub width: usize,
    /// The rows of the table.
    pub vocabulary: usize,
}

impl PerLayerInputs {
    /// These three paths start at the model's root. The first block computes all blocks' vectors.
    pub const TABLE: &str = "embed_tokens_per_layer";
    pub const PROJECTION: &str = "per_layer_model_projection";
    pub const PROJECTION_NORM: &str = "per_layer_projection_norm";

    pub const GATE: &str = "per_layer_input_gate";
    pub const OUTPUT: &str = "per_layer_projection";
    pub const OUTPUT_NORM: &str = "post_per_layer_input_norm";

    pub fn list(&self, hidden: usize, inventory: &mut Inventory) {
        inventory.linear(Self::GATE, [self.width, hidden], false);
        inventory.linear(Self::OUTPUT, [hidden, self.width], false);
        inventory.norms.push((Self::OUTPUT_NORM, hidden));
    }

    pub fn widths(&self, hidden: usize) -> Widths {
        Widths { recorded: 2 * hidden + 2 * self.width, ..Widths::default() }
    }
}
