//! A model as one of llama.cpp's architectures, and what that architecture cannot express.

use crate::error::{Error, Result};
use crate::model::gguf::Layout;
use crate::model::{Architecture, GgufArchitecture, Layer, Mixer, Scaling, SelfAttention};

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
        if !model.writes_text() {
            return Err(Error::input(
                "GGUF is written for models that write text, and this one gives scores or embeddings",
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
            // `gemma4` needs a table of divisors.
            Scaling::Linear { .. } => !target.lists_windows,
            Scaling::Llama3 { .. } => target.supports_llama3_rope,
            Scaling::Long { .. } => target.supports_long_rope,
            Scaling::Proportional { .. } => target.lists_windows,
            Scaling::Yarn { turns, .. } => *turns == [32.0, 1.0],
        };
        let is_plain = |scaling: &Scaling| matches!(scaling, Scaling::Linear { factor: 1.0 });
        let has_usual_windows = target.window_period.is_none_or(|period| {
            (1..)
                .zip(model.attentions())
                .all(|(block, attention)| attention.window.is_some() == (block % period != 0))
        });
        let has_usual_ropes = target.ropeless_period.is_none_or(|period| {
            (1..)
                .zip(model.attentions())
                .all(|(block, attention)| attention.rope.is_some() == (block % period != 0))
        });
        let mixtures = Vec::from_iter(model.layers.iter().filter_map(Layer::mixture));
        let has_mlp_bias = model.layers.iter().filter_map(Layer::mlp).any(|mlp| mlp.has_bias);
        let has_filter_bias = |layer: &Layer| matches!(&layer.mixer, Mixer::Convolution(own) if own.has_bias);
        let obstacles = [
            (model.activation != target.activation, "this activation function"),
            (model.ropes.first().is_some_and(|rope| !can_scale(&rope.scaling)), "this `rope_type`"),
            (model.ropes.get(1).is_some_and(|local| !is_plain(&local.scaling)), "scaled RoPE in its windows"),
            (
                !has_usual_windows || !self.has_usual_mixers() || !self.has_usual_lenders(),
                "these `layer_types`",
            ),
            (!has_usual_ropes, "these `no_rope_layers`"),
            (
                attention.has_output_bias != target.supports_output_bias && self.minds_bias(),
                "this `attention_bias`",
            ),
            (has_mlp_bias && !target.supports_output_bias, "`mlp_bias`"),
            (model.layers.iter().any(has_filter_bias), "`conv_bias`"),
            (!target.supports_head_dim && attention.query_width() != model.hidden, "a `head_dim` of its own"),
            (!mixtures.is_empty() && mixtures.len() < model.blocks(), "experts in only some blocks"),
            (mixtures.iter().any(|mixture| !mixture.renormalizes), "`norm_topk_prob = false`"),
            (!self.has_square_state(), "key heads and value heads of different sizes"),
        ];
        obstacles.into_iter().find(|(applies, _)| *applies).map(|(_, what)| what)
    }

    /// Whether the attention has a bias that may have no place, or has sinks, with which llama.cpp needs one.
    fn minds_bias(&self) -> bool {
        self.attention.has_output_bias || self.attention.sinks.is_some()
    }

    fn has_square_state(&self) -> bool {
        let is_oblong =
            |layer: &Layer| matches!(&layer.mixer, Mixer::DeltaNet(net) if net.key_dim != net.value_dim);
        !self.model.layers.iter().any(is_oblong)
    }

    /// The number of the first block with attention, counted from 1.
    pub fn attention_period(&self) -> usize {
        1 + self.model.layers.iter().take_while(|layer| layer.attention().is_none()).count()
    }

    /// Among delta nets, attention must come at even steps.
    fn has_usual_mixers(&self) -> bool {
        let layers = &self.model.layers;
        let is_usual = |(number, layer): (usize, &Layer)| {
            layer.attention().is_some() == number.is_multiple_of(self.attention_period())
        };
        !layers.iter().any(|layer| matches!(layer.mixer, Mixer::DeltaNet(_)))
            || (1..).zip(layers).all(is_usual)
    }

    /// llama.cpp borrows from the last block that has keys, or for a window from the one before.
    fn has_usual_lenders(&self) -> bool {
        let owners = self.model.attentions().filter(|attention| attention.lender().is_none()).count();
        self.model.attentions().all(|attention| {
            let distance = if attention.window.is_some() { 2 } else { 1 };
            attention.lender().is_none_or(|lender| lender + distance == owners)
        })
    }

    pub fn layout(&self) -> Layout<'a> {
        Layout { model: self.model, target: self.target }
    }

    pub fn context(&self) -> usize {
        self.model.max_positions.unwrap_or(USUAL_CONTEXT)
    }

    fn window(&self) -> Option<usize> {
        self.model.attentions().find_map(|attention| attention.window)
    }

    /// llama.cpp has windows only for Gemma and gpt-oss.
    pub fn applied_window(&self) -> Option<usize> {
        self.window().filter(|_| self.target.window_period.is_some() || self.target.lists_windows)
    }

    fn ignored_window(&self) -> Option<usize> {
        self.window().filter(|window| self.applied_window().is_none() && *window < self.context())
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
        if self.model.ropes.iter().any(|rope| matches!(rope.scaling, Scaling::Yarn { truncates: false, .. }))
        {
            tracing::warn!("llama.cpp has no `truncate = false` for YaRN, so answers differ slightly");
        }
        if let Some(short) = self.model.ropes.iter().find_map(|rope| Some(rope.long_from()? - 1)) {
            tracing::warn!(
                "with a context above {short} tokens, llama.cpp gives short texts LongRoPE's long frequencies too; `-c {short}` avoids that"
            );
        }
    }
}
