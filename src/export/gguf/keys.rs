//! The keys and the tables that tell llama.cpp a model's shape.

use candle_core::{Device::Cpu, Tensor};

use super::container::{Encode, Metadata};
use super::dialect::Dialect;
use crate::error::Result;
use crate::model::gguf::{NO_CAP, STILL, TABLES};
use crate::model::{Companion, Layer, Mixer, Scaling, SelfAttention};

/// Sets keys under the architecture's name.
struct Keys<'a> {
    name: &'static str,
    metadata: &'a mut Metadata,
}

impl Keys<'_> {
    fn set(&mut self, key: &str, value: impl Encode) {
        self.metadata.set(format!("{}.{key}", self.name), value);
    }

    fn size(&mut self, key: &str, size: usize) {
        self.set(key, size as u32);
    }

    /// One number if all blocks have the same, and else a list.
    fn by_block(&mut self, key: &str, layers: &[Layer], size: impl Fn(&Layer) -> usize) {
        let sizes = Vec::from_iter(layers.iter().map(|layer| size(layer) as u32));
        if sizes.iter().all(|size| *size == sizes[0]) {
            self.set(key, sizes[0])
        } else {
            self.set(key, sizes)
        }
    }
}

/// The width of a layer's MLP, or else of its experts.
fn feed_forward_width(layer: &Layer) -> usize {
    match layer.mixture() {
        Some(mixture) => mixture.companion.as_ref().map_or(mixture.width, |companion| companion.mlp().width),
        None => layer.mlp().map_or(0, |mlp| mlp.width),
    }
}

impl Dialect<'_> {
    pub fn describe(&self, metadata: &mut Metadata) {
        let model = self.model;
        let keys = &mut Keys { name: self.target.name, metadata };
        keys.size("vocab_size", model.vocabulary);
        keys.size("context_length", self.context());
        keys.size("embedding_length", model.hidden);
        keys.size("block_count", model.blocks());
        keys.by_block("feed_forward_length", &model.layers, feed_forward_width);
        self.describe_attention(keys);
        let epsilon = if model.norm.centred { "layer_norm_epsilon" } else { "layer_norm_rms_epsilon" };
        keys.set(&format!("attention.{epsilon}"), model.norm.epsilon);
        for (key, cap) in [
            ("attn_logit_softcapping", self.attention.score_cap),
            ("final_logit_softcapping", model.logit_cap),
        ] {
            if let Some(cap) = cap.or(self.target.always_caps.then_some(NO_CAP)) {
                keys.set(key, cap);
            }
        }
        self.describe_ropes(keys);
        self.describe_other_mixers(keys);
        self.describe_experts(keys);
    }

    /// The first attention that has a window, or that has none.
    fn first_attention(&self, has_window: bool) -> &SelfAttention {
        self.model.attentions().find(|own| own.window.is_some() == has_window).unwrap_or(self.attention)
    }

    fn describe_attention(&self, keys: &mut Keys) {
        let model = self.model;
        keys.size("attention.head_count", self.attention.heads);
        keys.by_block("attention.head_count_kv", &model.layers, |layer| match &layer.mixer {
            Mixer::Attention(attention) => attention.kv_heads,
            Mixer::Convolution(_) => 0,
            Mixer::DeltaNet(_) => self.attention.kv_heads,
        });
        keys.size("attention.key_length", self.first_attention(false).head_dim);
        keys.size("attention.value_length", self.first_attention(false).head_dim);
        if let Some(window) = self.applied_window() {
            keys.size("attention.sliding_window", window);
        }
        if let Some(scaling) = self.attention.query_scaling {
            keys.set("attention.temperature_scale", scaling.beta);
        }
        if !self.target.lists_windows {
            return;
        }
        let has_window = model.attentions().map(|attention| attention.window.is_some());
        keys.set("attention.sliding_window_pattern", Vec::from_iter(has_window));
        for key in ["attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"] {
            keys.size(key, self.first_attention(true).head_dim);
        }
        keys.size("attention.shared_kv_layers", model.attentions().filter_map(SelfAttention::lender).count());
        keys.size(
            "embedding_length_per_layer_input",
            model.per_layer_inputs.map_or(0, |inputs| inputs.width),
        );
    }

    fn describe_ropes(&self, keys: &mut Keys) {
        let Some(rope) = self.model.ropes.first() else { return };
        keys.size("rope.dimension_count", rope.paired);
        keys.set("rope.freq_base", rope.theta);
        if let Some(local) = self.model.ropes.get(1) {
            // llama.cpp reads the first, and Ollama the second.
            keys.set("rope.freq_base_swa", local.theta);
            keys.set("rope.local.freq_base", local.theta);
        }
        let mut original = self.attention.query_scaling.map(|scaling| scaling.period);
        match rope.scaling {
            Scaling::Linear { factor: 1.0 } | Scaling::Llama3 { .. } | Scaling::Proportional { .. } => {}
            Scaling::Linear { factor } => {
                keys.set("rope.scaling.type", "linear");
                keys.set("rope.scaling.factor", factor);
            }
            Scaling::Yarn { factor, original_length, amplitude, .. } => {
                original = Some(original_length as usize);
                keys.set("rope.scaling.type", "yarn");
                keys.set("rope.scaling.factor", factor);
                // llama.cpp multiplies this by YaRN's usual amplitude.
                keys.set("rope.scaling.attn_factor", amplitude / (1.0 + 0.1 * factor.max(1.0).ln()));
            }
            Scaling::Long { original_length, amplitude, .. } => {
                original = Some(original_length);
                keys.set("rope.scaling.attn_factor", amplitude);
            }
        }
        if let Some(original) = original {
            keys.size("rope.scaling.original_context_length", original);
        }
    }

    fn describe_other_mixers(&self, keys: &mut Keys) {
        let other = self.model.layers.iter().find(|layer| layer.attention().is_none());
        match other.map(|layer| &layer.mixer) {
            Some(Mixer::Convolution(convolution)) => keys.size("shortconv.l_cache", convolution.taps),
            Some(Mixer::DeltaNet(net)) => {
                keys.size("ssm.conv_kernel", net.taps);
                keys.size("ssm.inner_size", net.value_width());
                keys.size("ssm.state_size", net.key_dim);
                keys.size("ssm.time_step_rank", net.value_heads);
                keys.size("ssm.group_count", net.key_heads);
                keys.size("full_attention_interval", self.attention_period());
                // The pairs take turns among three axes, which are one for text.
                let pairs = self.model.ropes[0].paired as i32 / 2;
                keys.set("rope.dimension_sections", vec![(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0]);
            }
            _ => {}
        }
    }

    fn describe_experts(&self, keys: &mut Keys) {
        let Some(mixture) = self.model.layers[0].mixture() else { return };
        keys.size("expert_count", mixture.count);
        keys.size("expert_used_count", mixture.chosen);
        keys.size("expert_feed_forward_length", mixture.width);
        if let Some(Companion::Gated { mlp, .. }) = &mixture.companion {
            keys.size("expert_shared_feed_forward_length", mlp.width);
        }
    }

    /// The tensors that divide RoPE's frequencies.
    pub fn rope_tables(&self) -> Result<Vec<(String, Tensor)>> {
        let Some(rope) = self.model.ropes.first() else { return Ok(Vec::new()) };
        let [any, short, long] = TABLES;
        let tables: &[_] = match rope.scaling {
            Scaling::Long { .. } => &[(short, false), (long, true)],
            Scaling::Llama3 { .. } | Scaling::Proportional { .. } => &[(any, false)],
            Scaling::Linear { .. } | Scaling::Yarn { .. } => &[],
        };
        let table = |(name, is_long): &(&str, bool)| {
            let divisors = rope.divisors(*is_long).into_iter().map(|divisor| divisor.min(STILL));
            Ok(((*name).to_owned(), Tensor::from_iter(divisors, &Cpu)?))
        };
        tables.iter().map(table).collect()
    }
}
