//! A model as one of llama.cpp's architectures: its settings, and what that architecture cannot express.

use candle_core::{Device::Cpu, Tensor};

use super::container::Metadata;
use crate::error::{Error, Result};
use crate::model::{Architecture, GgufArchitecture, Scaling, SelfAttention};

/// `gemma2` always has caps. This one changes no value that f32 can tell.
const NO_CAP: f32 = 1e6;
/// For a model whose config names no limit.
const USUAL_CONTEXT: usize = 2048;

pub struct Dialect<'a> {
    pub model: &'a Architecture,
    pub target: GgufArchitecture,
    /// That of the first block with attention.
    pub attention: &'a SelfAttention,
}

impl<'a> Dialect<'a> {
    pub fn of(model: &'a Architecture) -> Result<Self> {
        let hint = "use `peft merge --format safetensors`";
        if model.labels.is_some() {
            return Err(Error::input(
                "GGUF is written for models that write text, and this is a classifier",
                hint,
            ));
        }
        let Some((target, attention)) = model.family.gguf.zip(model.attentions().next()) else {
            return Err(Error::input(
                format!("GGUF is not written for `{}` models", model.family.model_type),
                hint,
            ));
        };
        let name = target.name;
        let dialect = Self { model, target, attention };
        match dialect.obstacle() {
            Some(what) => {
                Err(Error::input(format!("llama.cpp cannot run a `{name}` model with {what}"), hint))
            }
            None => Ok(dialect),
        }
    }

    /// A setting that llama.cpp has no key for, and would silently get wrong.
    fn obstacle(&self) -> Option<&'static str> {
        let Self { model, target, attention } = *self;
        let can_scale = |scaling: &Scaling| match scaling {
            Scaling::Linear { .. } => true,
            Scaling::Llama3 { .. } => target.supports_llama3_rope,
            Scaling::Long { .. } => target.supports_long_rope,
            Scaling::Proportional { .. } | Scaling::Yarn { .. } => false,
        };
        let is_plain = |scaling: &Scaling| matches!(scaling, Scaling::Linear { factor: 1.0 });
        let has_usual_windows = target.window_period.is_none_or(|period| {
            (1..)
                .zip(model.attentions())
                .all(|(block, attention)| attention.window.is_some() == (block % period != 0))
        });
        let obstacles = [
            (model.activation != target.activation, "this activation function"),
            (!model.ropes.iter().all(|rope| can_scale(&rope.scaling)), "this `rope_type`"),
            (model.ropes.get(1).is_some_and(|local| !is_plain(&local.scaling)), "scaled RoPE in its windows"),
            (!has_usual_windows, "these `layer_types`"),
            (attention.has_output_bias && !target.supports_output_bias, "`attention_bias`"),
            (!target.supports_head_dim && attention.query_width() != model.hidden, "a `head_dim` of its own"),
        ];
        obstacles.into_iter().find(|(applies, _)| *applies).map(|(_, what)| what)
    }

    /// llama.cpp takes Gemma's attention scale from its shape, so the queries must make up the difference.
    pub fn query_factor(&self) -> f64 {
        let model = self.model;
        let scales_by_hidden = self.target.blocks_scaled_by_hidden == Some(model.blocks());
        let width =
            if scales_by_hidden { model.hidden / self.attention.heads } else { self.attention.head_dim };
        f64::from(self.attention.scale / (width as f32).sqrt().recip())
    }

    /// Whether the head can be another table than the embedding.
    pub fn has_own_head(&self) -> bool {
        self.target.supports_untied_head
    }

    pub fn context(&self) -> usize {
        self.model.max_positions.unwrap_or(USUAL_CONTEXT)
    }

    fn window(&self) -> Option<usize> {
        self.model.attentions().find_map(|attention| attention.window)
    }

    /// llama.cpp has windows only for Gemma.
    fn ignored_window(&self) -> Option<usize> {
        self.window().filter(|window| self.target.window_period.is_none() && *window < self.context())
    }

    /// The longest context with which llama.cpp computes what transformers does for a short text. It picks
    /// LongRoPE's frequencies by the size of the context, not by the length of the text.
    pub fn faithful_context(&self) -> usize {
        let short = self.model.ropes.iter().filter_map(|rope| Some(rope.long_from()? - 1));
        short.chain(self.ignored_window()).fold(self.context(), usize::min)
    }

    pub fn warn_of_differences(&self) {
        if let Some(window) = self.ignored_window() {
            let name = self.target.name;
            tracing::warn!(
                "llama.cpp's `{name}` has no sliding window, so answers differ beyond {window} tokens"
            );
        }
        if let Some(short) = self.model.ropes.iter().find_map(|rope| Some(rope.long_from()? - 1)) {
            tracing::warn!(
                "with a context above {short} tokens, llama.cpp gives short texts LongRoPE's long frequencies too; `-c {short}` avoids that"
            );
        }
    }

    pub fn describe(&self, metadata: &mut Metadata) {
        let model = self.model;
        let sizes = [
            ("vocab_size", model.vocabulary),
            ("context_length", self.context()),
            ("embedding_length", model.hidden),
            ("block_count", model.blocks()),
            ("feed_forward_length", model.layers[0].mlp().map_or(0, |mlp| mlp.width)),
            ("attention.head_count", self.attention.heads),
            ("attention.head_count_kv", self.attention.kv_heads),
            ("attention.key_length", self.attention.head_dim),
            ("attention.value_length", self.attention.head_dim),
        ];
        let window = self.window().filter(|_| self.target.window_period.is_some());
        for (key, size) in sizes.into_iter().chain(window.map(|window| ("attention.sliding_window", window)))
        {
            metadata.set(self.key(key), size as u32);
        }
        let epsilon = if model.norm.centred { "layer_norm_epsilon" } else { "layer_norm_rms_epsilon" };
        metadata.set(self.key(&format!("attention.{epsilon}")), model.norm.epsilon);
        for (key, cap) in [
            ("attn_logit_softcapping", self.attention.score_cap),
            ("final_logit_softcapping", model.logit_cap),
        ] {
            if let Some(cap) = cap.or(self.target.always_caps.then_some(NO_CAP)) {
                metadata.set(self.key(key), cap);
            }
        }
        self.describe_ropes(metadata);
    }

    fn key(&self, key: &str) -> String {
        format!("{}.{key}", self.target.name)
    }

    fn describe_ropes(&self, metadata: &mut Metadata) {
        let Some(rope) = self.model.ropes.first() else { return };
        metadata.set(self.key("rope.dimension_count"), rope.paired as u32);
        metadata.set(self.key("rope.freq_base"), rope.theta);
        if let Some(local) = self.model.ropes.get(1) {
            // llama.cpp reads the first, and Ollama the second.
            metadata.set(self.key("rope.freq_base_swa"), local.theta);
            metadata.set(self.key("rope.local.freq_base"), local.theta);
        }
        match rope.scaling {
            Scaling::Linear { factor: 1.0 }
            | Scaling::Llama3 { .. }
            | Scaling::Proportional { .. }
            | Scaling::Yarn { .. } => {}
            Scaling::Linear { factor } => {
                metadata.set(self.key("rope.scaling.type"), "linear");
                metadata.set(self.key("rope.scaling.factor"), factor);
            }
            Scaling::Long { original_length, amplitude, .. } => {
                metadata.set(self.key("rope.scaling.original_context_length"), original_length as u32);
                metadata.set(self.key("rope.scaling.attn_factor"), amplitude);
            }
        }
    }

    /// The tensors that divide RoPE's frequencies.
    pub fn rope_tables(&self) -> Result<Vec<(String, Tensor)>> {
        let Some(rope) = self.model.ropes.first() else { return Ok(Vec::new()) };
        let tables: &[_] = match rope.scaling {
            Scaling::Linear { .. } | Scaling::Proportional { .. } | Scaling::Yarn { .. } => &[],
            Scaling::Llama3 { .. } => &[("rope_freqs", false)],
            Scaling::Long { .. } => &[("rope_factors_short", false), ("rope_factors_long", true)],
        };
        let table = |(name, is_long): &(&str, bool)| {
            let divisors = rope.divisors(*is_long);
            Ok((format!("{name}.weight"), Tensor::new(divisors, &Cpu)?))
        };
        tables.iter().map(table).collect()
    }
}
