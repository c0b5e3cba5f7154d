//! llama.cpp's name for each of transformers' tensors.

use crate::model::architecture::{Architecture, HEAD};
use crate::model::family::GgufArchitecture;
use crate::model::parts::{
    Companion, DeltaNet, FeedForward, Layer, Mixer, Mixture, Mlp, PerLayerInputs, ShortConvolution,
};

pub const EMBEDDING: &str = "token_embd";
pub const POSITIONS: &str = "position_embd";
pub const OUTPUT: &str = "output";
pub const PER_LAYER_TABLE: &str = "per_layer_token_embd";
pub const GATES_AND_UPS: &str = "ffn_gate_up_exps";

/// A tensor's name is `blk.{block}.{part}{ending}`.
pub struct Name {
    pub block: Option<usize>,
    pub part: &'static str,
    pub ending: &'static str,
}

/// The tensors that are no module's `weight` or `bias`, with their part and their ending.
const LOOSE: [(&str, &str, &str); 7] = [
    (DeltaNet::LOG_RATES, "ssm_a", ""),
    (DeltaNet::BIASES, "ssm_dt", ".bias"),
    (DeltaNet::NORM, "ssm_norm", ".weight"),
    (Companion::ROUTER_SCALE, "ffn_gate_inp", ".scale"),
    (Companion::EXPERT_SCALES, "ffn_down_exps", ".scale"),
    ("self_attn.sinks", "attn_sinks", ".weight"),
    ("layer_scalar", "layer_output_scale", ".weight"),
];

/// The paths of modules, each with its part.
type Parts = Vec<(String, &'static str)>;

fn add<'a>(parts: &mut Parts, ours: impl IntoIterator<Item = &'a str>, theirs: &[&'static str]) {
    parts.extend(ours.into_iter().map(str::to_owned).zip(theirs.iter().copied()));
}

/// `source` is a tensor of the living model, in which each layer of experts is one tensor.
pub fn locate(model: &Architecture, target: &GgufArchitecture, source: &str) -> Option<Name> {
    let Some(rest) = source.strip_prefix(&model.path(model.names.blocks)) else {
        return find(&outer_parts(model, target), source, None);
    };
    let (block, own) = rest.split_once('.')?;
    let block: usize = block.parse().ok()?;
    match LOOSE.iter().find(|(ours, ..)| *ours == own) {
        Some(&(_, part, ending)) => Some(Name { block: Some(block), part, ending }),
        None => find(&block_parts(model.layers.get(block)?, target), own, Some(block)),
    }
}

fn find(parts: &Parts, name: &str, block: Option<usize>) -> Option<Name> {
    parts.iter().find_map(|(path, part)| {
        // The experts' matrices are parameters, whose names have no ending.
        let ending = match name.strip_prefix(path)? {
            ".weight" | "" => ".weight",
            ".bias" | "_bias" => ".bias",
            _ => return None,
        };
        Some(Name { block, part, ending })
    })
}

fn outer_parts(model: &Architecture, target: &GgufArchitecture) -> Parts {
    let names = model.names;
    let under_root = [
        (Some(names.tokens), EMBEDDING),
        (names.positions, POSITIONS),
        (names.final_norm, target.final_norm),
        (Some(PerLayerInputs::TABLE), PER_LAYER_TABLE),
        (Some(PerLayerInputs::PROJECTION), "per_layer_model_proj"),
        (Some(PerLayerInputs::PROJECTION_NORM), "per_layer_proj_norm"),
    ];
    let parts = under_root.into_iter().filter_map(|(ours, part)| Some((model.path(ours?), part)));
    parts.chain([(HEAD.to_owned(), OUTPUT)]).collect()
}

fn block_parts(layer: &Layer, target: &GgufArchitecture) -> Parts {
    let mut parts = Parts::new();
    let [first, second] = layer.norms;
    add(&mut parts, first.input, &["attn_norm"]);
    add(&mut parts, first.output, &["post_attention_norm"]);
    add(&mut parts, second.input, &[target.feed_forward_norm]);
    add(&mut parts, second.output, &["post_ffw_norm"]);
    add_mixer(&mut parts, &layer.mixer);
    match &layer.feed_forward {
        FeedForward::Dense(mlp) => add_mlp(&mut parts, mlp),
        FeedForward::Experts(mixture) => add_mixture(&mut parts, mixture),
    }
    let per_layer = [PerLayerInputs::GATE, PerLayerInputs::OUTPUT, PerLayerInputs::OUTPUT_NORM];
    add(&mut parts, per_layer, &["inp_gate", "proj", "post_norm"]);
    parts
}

fn add_mixer(parts: &mut Parts, mixer: &Mixer) {
    match mixer {
        Mixer::Attention(attention) => {
            let is_fused = attention.inputs.len() == 1;
            let inputs: &[_] = if is_fused { &["attn_qkv"] } else { &["attn_q", "attn_k", "attn_v"] };
            add(parts, attention.inputs.iter().copied(), inputs);
            add(parts, [attention.output], &["attn_output"]);
            add(parts, attention.head_norms.into_iter().flatten(), &["attn_q_norm", "attn_k_norm"]);
        }
        Mixer::Convolution(_) => {
            let ours = [ShortConvolution::INPUT, ShortConvolution::FILTER, ShortConvolution::OUTPUT];
            add(parts, ours, &["shortconv.in_proj", "shortconv.conv", "shortconv.out_proj"]);
        }
        Mixer::DeltaNet(_) => {
            add(parts, DeltaNet::INPUTS, &["attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha"]);
            add(parts, [DeltaNet::FILTER, DeltaNet::OUTPUT], &["ssm_conv1d", "ssm_out"]);
        }
    }
}

fn add_mlp(parts: &mut Parts, mlp: &Mlp) {
    let inputs: &[_] = if mlp.inputs.len() == 1 { &["ffn_up"] } else { &["ffn_gate", "ffn_up"] };
    add(parts, mlp.inputs.iter().copied(), inputs);
    add(parts, [mlp.output], &["ffn_down"]);
}

fn add_mixture(parts: &mut Parts, mixture: &Mixture) {
    add(parts, [mixture.names.router], &["ffn_gate_inp"]);
    parts.extend(mixture.paths().into_iter().zip([GATES_AND_UPS, "ffn_down_exps"]));
    match &mixture.companion {
        None => {}
        Some(Companion::Gated { mlp, gate }) => {
            add(parts, mlp.inputs.iter().copied(), &["ffn_gate_shexp", "ffn_up_shexp"]);
            add(parts, [mlp.output, *gate], &["ffn_down_shexp", "ffn_gate_inp_shexp"]);
        }
        Some(Companion::Normed(mlp)) => {
            add_mlp(parts, mlp);
            let norms =
                [Companion::EXPERTS_INPUT_NORM, Companion::MLP_OUTPUT_NORM, Companion::EXPERTS_OUTPUT_NORM];
            add(parts, norms, &["pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"]);
        }
    }
}
