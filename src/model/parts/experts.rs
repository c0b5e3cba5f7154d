//! A mixture of experts: a router sends each token to a few of many gated MLPs.

use peft_kernels::Activation;

use super::inventory::{Inventory, Widths};
use super::mlp::Mlp;
use crate::adapter::{Experts, Kind};

#[derive(Debug, Clone, PartialEq)]
pub struct Mixture {
    pub names: &'static ExpertNames,
    pub count: usize,
    /// The number of experts that a token goes to.
    pub chosen: usize,
    pub width: usize,
    /// Whether the chosen experts' weights are made to add up to 1.
    pub renormalizes: bool,
    /// Whether the router and the experts have biases.
    pub has_bias: bool,
    pub activation: Activation,
    pub companion: Option<Companion>,
}

/// The names that transformers gives a mixture's parts, and how files and PEFT treat them.
#[derive(Debug, PartialEq)]
pub struct ExpertNames {
    pub router: &'static str,
    /// The module that has the parameters `gate_up_proj` and `down_proj`.
    pub experts: &'static str,
    /// What files call an expert's gate, `up` and `down` where each is a tensor of its own.
    pub separate: [&'static str; 3],
    /// Whether PEFT's `target_modules` reach the router and the experts, by the names of `separate`.
    pub are_targets: bool,
    /// Whether files hold each matrix as [inputs, outputs], with the gates and the ups taking turns.
    pub is_transposed: bool,
}

/// A dense MLP that every token passes through, beside its experts.
#[derive(Debug, Clone, PartialEq)]
pub enum Companion {
    /// Qwen's shared expert. The layer at `gate` gives the logit of its weight.
    Gated { mlp: Mlp, gate: &'static str },
    /// Gemma 4's. The router and the experts have their own norms on the residual stream, both results have one, and
    /// each expert's weight has a scale.
    Normed(Mlp),
}

impl Companion {
    pub const EXPERTS_INPUT_NORM: &str = "pre_feedforward_layernorm_2";
    pub const MLP_OUTPUT_NORM: &str = "post_feedforward_layernorm_1";
    pub const EXPERTS_OUTPUT_NORM: &str = "post_feedforward_layernorm_2";
    /// The weight of the router's norm, times the root of the hidden size.
    pub const ROUTER_SCALE: &str = "router.scale";
    pub const EXPERT_SCALES: &str = "router.per_expert_scale";

    pub fn mlp(&self) -> &Mlp {
        match self {
            Self::Gated { mlp, .. } | Self::Normed(mlp) => mlp,
        }
    }
}

impl Mixture {
    /// The paths of the experts' two layers.
    pub fn paths(&self) -> [String; 2] {
        ["gate_up_proj", "down_proj"].map(|name| format!("{}.{name}", self.names.experts))
    }

    pub(super) fn list(&self, hidden: usize, inventory: &mut Inventory) {
        let ExpertNames { router, are_targets, is_transposed, .. } = *self.names;
        // Only Gemma 4's router is a linear layer to PEFT.
        let is_linear = matches!(self.companion, Some(Companion::Normed(_)));
        let router_kind = if is_linear { Kind::Plain } else { Kind::Router { is_target: are_targets } };
        inventory.module(router, [self.count, hidden], router_kind, self.has_bias);

        let (gate_and_up, down) = self.names.separate.split_at(2);
        let layers = [(gate_and_up, [2 * self.width, hidden]), (down, [hidden, self.width])];
        for (path, (parts, shape)) in self.paths().iter().zip(layers) {
            let is_interleaved = is_transposed && parts.len() > 1;
            let experts =
                Experts { count: self.count, parts, is_target: are_targets, is_transposed, is_interleaved };
            inventory.module(path, shape, Kind::Experts(experts), self.has_bias);
        }

        let Some(companion) = &self.companion else { return };
        companion.mlp().list(hidden, inventory);
        if let Companion::Gated { gate, .. } = companion {
            return inventory.linear(gate, [1, hidden], false);
        }
        let norms =
            [Companion::EXPERTS_INPUT_NORM, Companion::MLP_OUTPUT_NORM, Companion::EXPERTS_OUTPUT_NORM];
        inventory.norms.extend(norms.map(|path| (path, hidden)));
        inventory.other(Companion::ROUTER_SCALE, &[hidden]);
        inventory.other(Companion::EXPERT_SCALES, &[self.count]);
    }

    /// Only adapters on the experts keep those layers' inputs.
    pub(super) fn widths(&self, hidden: usize, are_adapted: bool) -> Widths {
        let weighed = if self.has_bias { hidden } else { self.width };
        let inputs = if are_adapted { hidden + self.width } else { 0 };
        let dense = self.companion.as_ref().map(|companion| companion.mlp().widths()).unwrap_or_default();
        let beside = if self.companion.is_some() { 2 * hidden } else { 0 };
        Widths {
            recorded: self.count
                + self.chosen * (2 * self.width + weighed + inputs)
                + dense.recorded
                + beside,
            gradient: self.chosen * (hidden + 2 * self.width) + dense.gradient,
            projected: self.chosen * (hidden + 4 * self.width) + dense.projected,
            inner: self.chosen * self.width,
            ..Widths::default()
        }
    }
}
