//! LFM's short convolution: `out(C × conv(B × x))`, where one layer gives `B`, `C` and `x`.

use super::inventory::{Inventory, Widths};

#[derive(Debug, Clone, PartialEq)]
pub struct ShortConvolution {
    pub taps: usize,
    /// Whether the filter and both layers have a bias.
    pub has_bias: bool,
}

impl ShortConvolution {
    pub const INPUT: &str = "conv.in_proj";
    pub const FILTER: &str = "conv.conv";
    pub const OUTPUT: &str = "conv.out_proj";

    pub(super) fn list(&self, hidden: usize, inventory: &mut Inventory) {
        inventory.linear(Self::INPUT, [3 * hidden, hidden], self.has_bias);
        inventory.linear(Self::OUTPUT, [hidden, hidden], self.has_bias);
        inventory.other(format!("{}.weight", Self::FILTER), &[hidden, 1, self.taps]);
        if self.has_bias {
            inventory.other(format!("{}.bias", Self::FILTER), &[hidden]);
        }
    }

    pub(super) fn widths(&self, hidden: usize) -> Widths {
        Widths {
            recorded: 5 * hidden,
            gradient: 3 * hidden,
            projected: 6 * hidden,
            inner: hidden,
            ..Widths::default()
        }
    }
}
