//! The forward pass of a mixture of experts.

use peft_kernels::{Activation, Router};

use super::context::{Context, Tokens};
use super::linear::Linear;
use super::mlp::MlpLayer;
use super::reader::BlockReader;
use crate::error::Result;
use crate::model::parts::{Companion, Mixture};
use crate::ops::{self, ExpertLayer, Normalizer, Routed, Tape, Value, Var, Weight};

/// One linear layer of all experts.
struct Stack {
    path: String,
    weights: Vec<Weight>,
    bias: Option<Value>,
}

impl Stack {
    fn load(reader: &mut BlockReader, path: &str) -> Result<Self> {
        let module = reader.module(path)?;
        let weights = reader.loader.expert_weights(&module)?;
        Ok(Self { weights, bias: reader.loader.expert_biases(&module)?, path: module.path })
    }

    fn layer<'a>(&'a self, context: &'a Context) -> ExpertLayer<'a> {
        let lora = context.adapter.and_then(|adapter| adapter.layer(&self.path));
        ExpertLayer { weights: &self.weights, bias: self.bias.as_ref(), lora }
    }
}

enum CompanionLayer {
    Gated { mlp: Box<MlpLayer>, gate: Box<Linear> },
    Normed(Box<Normed>),
}

struct Normed {
    mlp: MlpLayer,
    router_norm: Normalizer,
    input_norm: Normalizer,
    mlp_output_norm: Normalizer,
    output_norm: Normalizer,
    expert_scales: Vec<f32>,
}

impl CompanionLayer {
    fn load(reader: &mut BlockReader, shape: &Companion) -> Result<Self> {
        let mlp = MlpLayer::load(reader, shape.mlp())?;
        if let Companion::Gated { gate, .. } = shape {
            return Ok(Self::Gated { mlp: Box::new(mlp), gate: Box::new(reader.linear(gate)?) });
        }
        let scale = reader.floats(Companion::ROUTER_SCALE)?;
        let root = (scale.len() as f32).sqrt();
        Ok(Self::Normed(Box::new(Normed {
            mlp,
            router_norm: reader
                .norm_of(scale.iter().map(|weight| weight / root).collect(), reader.epsilon())?,
            input_norm: reader.norm(Companion::EXPERTS_INPUT_NORM)?,
            mlp_output_norm: reader.norm(Companion::MLP_OUTPUT_NORM)?,
            output_norm: reader.norm(Companion::EXPERTS_OUTPUT_NORM)?,
            expert_scales: reader.floats(Companion::EXPERT_SCALES)?,
        })))
    }
}

pub struct MixtureLayer {
    block: usize,
    shape: Mixture,
    router: Linear,
    gate_up: Stack,
    down: Stack,
    companion: Option<CompanionLayer>,
}

impl MixtureLayer {
    pub fn load(reader: &mut BlockReader, shape: &Mixture) -> Result<Self> {
        let [gate_up, down] = shape.paths();
        Ok(Self {
            block: reader.index,
            shape: shape.clone(),
            router: reader.linear(shape.names.router)?,
            gate_up: Stack::load(reader, &gate_up)?,
            down: Stack::load(reader, &down)?,
            companion: shape
                .companion
                .as_ref()
                .map(|shape| CompanionLayer::load(reader, shape))
                .transpose()?,
        })
    }

    /// `normed` is `residual` after the branch's input norm.
    pub fn forward<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        context: &'a Context,
        [normed, residual]: [&Var; 2],
        tokens: Tokens,
    ) -> Result<Var> {
        match &self.companion {
            None => {
                let routed = self.route(tape, context, normed, None, tokens)?;
                self.run_experts(tape, context, normed, routed)
            }
            Some(CompanionLayer::Gated { mlp, gate }) => {
                let routed = self.route(tape, context, normed, None, tokens)?;
                let sparse = self.run_experts(tape, context, normed, routed)?;
                let dense = mlp.forward(tape, context, normed.clone(), tokens)?;
                let [logit] = ops::project(tape, normed, [gate.projection(context, tokens)])?;
                let weight = ops::activate(tape, Activation::Sigmoid, logit, None)?;
                let dense = ops::weigh_rows(tape, &dense, &weight)?;
                ops::add(tape, &sparse, &dense)
            }
            Some(CompanionLayer::Normed(parts)) => {
                let for_router = ops::normalize(tape, residual, &parts.router_norm)?;
                let routed = self.route(tape, context, &for_router, Some(&parts.expert_scales), tokens)?;
                let for_experts = ops::normalize(tape, residual, &parts.input_norm)?;
                let sparse = self.run_experts(tape, context, &for_experts, routed)?;
                let sparse = ops::normalize(tape, &sparse, &parts.output_norm)?;
                let dense = parts.mlp.forward(tape, context, normed.clone(), tokens)?;
                let dense = ops::normalize(tape, &dense, &parts.mlp_output_norm)?;
                ops::add(tape, &sparse, &dense)
            }
        }
    }

    fn route<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        context: &'a Context,
        x: &Var,
        scales: Option<&'a [f32]>,
        tokens: Tokens,
    ) -> Result<Routed> {
        let Mixture { count, chosen, renormalizes, .. } = self.shape;
        let [logits] = ops::project(tape, x, [self.router.projection(context, tokens)])?;
        let router = Router { experts: count, chosen, renormalizes, scales };
        let mut routed = ops::route(tape, &logits, router, context.balance.is_some())?;
        if let Some((balance, shares)) = context.balance.as_ref().zip(routed.shares.take()) {
            balance.note(tape, self.block, &shares)?;
        }
        Ok(routed)
    }

    fn run_experts<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        context: &'a Context,
        x: &Var,
        routed: Routed,
    ) -> Result<Var> {
        let Routed { routing, weights, .. } = &routed;
        let mut rows = ops::dispatch(tape, x, routing)?;
        rows = ops::project_experts(tape, &rows, self.gate_up.layer(context), routing)?;
        let [gate, up] = ops::split_columns(tape, &rows, [self.shape.width; 2])?;
        rows = ops::activate(tape, self.shape.activation, gate, Some(up))?;
        // Without a bias, the weights can apply before the last layer, where the rows that they keep are narrower.
        if !self.shape.has_bias {
            rows = ops::weigh_rows(tape, &rows, weights)?;
        }
        rows = ops::project_experts(tape, &rows, self.down.layer(context), routing)?;
        if self.shape.has_bias {
            rows = ops::weigh_rows(tape, &rows, weights)?;
        }
        ops::collect(tape, &rows, routing)
    }
}
