//! A layer is a mixer, which lets tokens see each other, and a feed-forward part. Each is a branch of the residual
//! stream.

use super::attention::SelfAttention;
use super::convolution::ShortConvolution;
use super::delta_net::DeltaNet;
use super::experts::Mixture;
use super::inventory::{Inventory, Widths};
use super::mlp::Mlp;

#[derive(Debug, Clone, PartialEq)]
pub struct Layer {
    pub mixer: Mixer,
    pub feed_forward: FeedForward,
    /// Those of the mixer, and those of the feed-forward part.
    pub norms: [BranchNorms; 2],
    /// The name of a tensor of one number, which the layer's output is multiplied by.
    pub scalar: Option<&'static str>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Mixer {
    Attention(SelfAttention),
    Convolution(ShortConvolution),
    DeltaNet(DeltaNet),
}

#[derive(Debug, Clone, PartialEq)]
pub enum FeedForward {
    Dense(Mlp),
    Experts(Mixture),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BranchNorms {
    pub input: Option<&'static str>,
    pub output: Option<&'static str>,
    /// It follows the residual sum.
    pub sum: Option<&'static str>,
}

impl Layer {
    pub fn attention(&self) -> Option<&SelfAttention> {
        if let Mixer::Attention(attention) = &self.mixer { Some(attention) } else { None }
    }

    pub fn attention_mut(&mut self) -> Option<&mut SelfAttention> {
        if let Mixer::Attention(attention) = &mut self.mixer { Some(attention) } else { None }
    }

    pub fn mlp(&self) -> Option<&Mlp> {
        if let FeedForward::Dense(mlp) = &self.feed_forward { Some(mlp) } else { None }
    }

    pub fn mixture(&self) -> Option<&Mixture> {
        if let FeedForward::Experts(mixture) = &self.feed_forward { Some(mixture) } else { None }
    }

    pub fn inventory(&self, hidden: usize) -> Inventory {
        let mut inventory = Inventory::default();
        let [first, second] = self.norms;
        let norms = [first.input, second.input, first.output, second.output, first.sum, second.sum];
        inventory.norms.extend(norms.into_iter().flatten().map(|path| (path, hidden)));
        self.mixer.list(hidden, &mut inventory);
        match &self.feed_forward {
            FeedForward::Dense(mlp) => mlp.list(hidden, &mut inventory),
            FeedForward::Experts(mixture) => mixture.list(hidden, &mut inventory),
        }
        if let Some(name) = self.scalar {
            inventory.other(name, &[1]);
        }
        inventory
    }
}

impl Mixer {
    /// The last of its modules is the one that gives its output.
    pub fn list(&self, hidden: usize, inventory: &mut Inventory) {
        match self {
            Self::Attention(attention) => attention.list(hidden, inventory),
            Self::Convolution(convolution) => convolution.list(hidden, inventory),
            Self::DeltaNet(net) => net.list(hidden, inventory),
        }
    }

    /// The number of its linear layers that take the layer's input.
    pub fn input_count(&self) -> usize {
        let mut inventory = Inventory::default();
        self.list(1, &mut inventory);
        inventory.modules.len() - 1
    }

    pub fn widths(&self, hidden: usize) -> Widths {
        match self {
            Self::Attention(attention) => attention.widths(),
            Self::Convolution(convolution) => convolution.widths(hidden),
            Self::DeltaNet(net) => net.widths(),
        }
    }
}

impl FeedForward {
    pub fn widths(&self, hidden: usize, has_adapted_experts: bool) -> Widths {
        match self {
            Self::Dense(mlp) => mlp.widths(),
            Self::Experts(mixture) => mixture.widths(hidden, has_adapted_experts),
        }
    }
}
