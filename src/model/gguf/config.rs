//! The `config.json` of the model that llama.cpp makes of a file. A key that llama.cpp does not read has no effect.

use serde_json::{Value, json};

use super::keys::Keys;
use super::names::{EMBEDDING, OUTPUT, PER_LAYER_TABLE};
use super::rope;
use crate::error::{Error, Result, quoted};
use crate::files::damaged;
use crate::files::gguf::{Element, GgufFile};
use crate::model::config_json::{FULL, MAX_BLOCKS, SLIDING};
use crate::model::family::{Family, GgufArchitecture};

/// Some architectures always have caps. This one changes no value that f32 can tell.
pub const NO_CAP: f32 = 1e6;

pub fn of(file: &GgufFile) -> Result<Value> {
    let general = Keys { file, prefix: "general" };
    if let Some(kind) = general.optional::<String>("type")?.filter(|kind| kind != "model") {
        let cause =
            format!("{} holds no language model: its `general.type` is `{kind}`", file.path().display());
        return Err(Error::input(cause, "give the GGUF file of the model itself"));
    }
    let name: String = general.required("architecture")?;
    let keys = Keys { file, prefix: &name };
    let (family, target) = family_of(keys)?;
    let blocks = keys.required::<usize>("block_count")?.saturating_sub(keys.drafts()?);
    if !(1..=MAX_BLOCKS).contains(&blocks) {
        return Err(keys.damaged("block_count", "is out of range"));
    }
    let mut reader = Reader { keys, target, blocks, config: json!({}) };
    reader.set(json!({
        "model_type": family.model_type,
        "architectures": [family.language_class()],
    }));
    reader.read_tables()?;
    if name == "gpt2" {
        reader.read_gpt2()?;
        return Ok(reader.config);
    }
    reader.read_decoder()?;
    reader.read_experts()?;
    match name.as_str() {
        "gemma2" | "gemma3" => reader.read_gemma()?,
        "gemma4" => reader.read_gemma4()?,
        "gpt-oss" => {
            reader.set(json!({ "sliding_window": keys.required::<u32>("attention.sliding_window")? }))
        }
        "lfm2" => reader.read_lfm2()?,
        "mistral3" => reader.read_mistral3()?,
        "qwen35" | "qwen35moe" => reader.read_delta_nets()?,
        _ => {}
    }
    Ok(reader.config)
}

fn family_of(keys: Keys) -> Result<(&'static Family, GgufArchitecture)> {
    let all = || Family::all().filter_map(|family| Some((family, family.gguf?)));
    // llama.cpp's `llama` is Mixtral too.
    let is_mixtral =
        keys.prefix == "llama" && keys.optional::<u32>("expert_count")?.is_some_and(|count| count > 0);
    let found = all().find(|(family, target)| {
        target.name == keys.prefix && (family.model_type == "mixtral") == is_mixtral
    });
    found.ok_or_else(|| {
        let names = std::collections::BTreeSet::from_iter(all().map(|(_, target)| target.name));
        Error::input(
            format!(
                "{}: the architecture `{}` is not supported yet",
                keys.file.path().display(),
                keys.prefix
            ),
            format!("use a file whose `general.architecture` is one of {}", quoted(names)),
        )
    })
}

struct Reader<'a> {
    keys: Keys<'a>,
    target: GgufArchitecture,
    blocks: usize,
    config: Value,
}

impl Reader<'_> {
    fn set(&mut self, entries: Value) {
        for (key, value) in entries.as_object().into_iter().flatten() {
            self.config[key] = value.clone();
        }
    }

    fn size(&self, key: &str) -> Result<u32> {
        self.keys.required(key)
    }

    /// The one size of all blocks that have such a part.
    fn uniform(&self, key: &str) -> Result<Option<u32>> {
        let mut sizes = self.keys.by_block(key, self.blocks)?.unwrap_or_default();
        sizes.retain(|size| *size > 0);
        sizes.dedup();
        // Gemma 4's blocks differ, which `read_gemma4` sees to.
        if sizes.len() > 1 && self.target.name != "gemma4" {
            return Err(self.keys.unsupported(key));
        }
        Ok(sizes.first().copied())
    }

    fn has_in_blocks(&self, part: &str) -> bool {
        (0..self.blocks).any(|block| self.keys.file.tensor(&format!("blk.{block}.{part}")).is_some())
    }

    fn read_tables(&mut self) -> Result<()> {
        let file = self.keys.file;
        let missing = || damaged(file.path(), format!("the tensor `{EMBEDDING}.weight` is missing"));
        let table = file.tensor(&format!("{EMBEDDING}.weight")).ok_or_else(missing)?;
        let dtype = match table.element {
            Element::Float(candle_core::DType::F32) => "float32",
            Element::Float(candle_core::DType::BF16) => "bfloat16",
            _ => "float16",
        };
        self.set(json!({
            "dtype": dtype,
            "vocab_size": table.shape[0],
            "tie_word_embeddings": file.tensor(&format!("{OUTPUT}.weight")).is_none(),
        }));
        Ok(())
    }

    fn read_gpt2(&mut self) -> Result<()> {
        self.set(json!({
            "n_embd": self.size("embedding_length")?,
            "n_inner": self.size("feed_forward_length")?,
            "n_head": self.size("attention.head_count")?,
            "n_layer": self.blocks,
            "n_positions": self.size("context_length")?,
            "layer_norm_epsilon": self.keys.required::<f32>("attention.layer_norm_epsilon")?,
        }));
        Ok(())
    }

    fn read_decoder(&mut self) -> Result<()> {
        let keys = self.keys;
        let hidden = self.size("embedding_length")?;
        let context = self.size("context_length")?;
        let heads = self.uniform("attention.head_count")?;
        let heads = heads.ok_or_else(|| keys.damaged("attention.head_count", "is missing"))?;
        let head_dim = keys.optional("attention.key_length")?.unwrap_or(hidden / heads);
        if keys.optional::<u32>("attention.value_length")?.is_some_and(|len| len != head_dim) {
            return Err(keys.unsupported("attention.value_length"));
        }
        if keys.optional("attention.causal")? == Some(false) {
            return Err(keys.unsupported("attention.causal"));
        }
        let rope = rope::parameters(keys, head_dim, context)?;
        if let Some(original) = rope.get("original_max_position_embeddings") {
            // Phi-3's own key comes before that of its RoPE.
            self.set(json!({ "original_max_position_embeddings": original }));
        }
        self.set(json!({
            "hidden_size": hidden,
            "num_hidden_layers": self.blocks,
            "num_attention_heads": heads,
            "num_key_value_heads": self.uniform("attention.head_count_kv")?.unwrap_or(heads),
            "head_dim": head_dim,
            "max_position_embeddings": context,
            "rms_norm_eps": keys.required::<f32>("attention.layer_norm_rms_epsilon")?,
            "rope_parameters": rope,
            "attention_bias": self.has_in_blocks("attn_output.bias"),
            "mlp_bias": self.has_in_blocks("ffn_down.bias"),
            "sliding_window": null,
        }));
        if let Some(width) = self.uniform("feed_forward_length")? {
            self.set(json!({ "intermediate_size": width }));
        }
        Ok(())
    }

    fn read_experts(&mut self) -> Result<()> {
        let Some(count) = self.keys.optional::<u32>("expert_count")?.filter(|count| *count > 0) else {
            return Ok(());
        };
        let chosen = self.size("expert_used_count")?;
        let width = self.uniform("expert_feed_forward_length")?.or(self.uniform("feed_forward_length")?);
        self.set(match self.target.name {
            "gemma4" => json!({
                "enable_moe_block": true,
                "num_experts": count,
                "top_k_experts": chosen,
                "moe_intermediate_size": width,
            }),
            "qwen3moe" | "qwen35moe" => json!({
                "num_experts": count,
                "num_experts_per_tok": chosen,
                "moe_intermediate_size": width,
                "norm_topk_prob": true,
            }),
            _ => json!({ "num_local_experts": count, "num_experts_per_tok": chosen, "intermediate_size": width }),
        });
        if let Some(shared) = self.keys.optional::<u32>("expert_shared_feed_forward_length")? {
            self.set(json!({ "shared_expert_intermediate_size": shared }));
        }
        Ok(())
    }

    /// A cap of 0 is none too.
    fn cap(&self, key: &str, usual: f32) -> Result<Option<f32>> {
        Ok(Some(self.keys.optional(key)?.unwrap_or(usual)).filter(|cap| ![0.0, NO_CAP].contains(cap)))
    }

    /// Moves the RoPE that was read to the blocks that see everything, and gives the others their own.
    fn read_two_ropes(&mut self) -> Result<()> {
        // Ollama's own files have this base under another key, and llama.cpp's default would be wrong for them.
        self.keys.required::<f32>("rope.freq_base")?;
        let theta: f32 = self.keys.optional("rope.freq_base_swa")?.unwrap_or(10_000.0);
        let local = json!({ "rope_type": "default", "rope_theta": theta });
        self.config["rope_parameters"] = json!({ FULL: self.config["rope_parameters"], SLIDING: local });
        Ok(())
    }

    fn read_gemma(&mut self) -> Result<()> {
        let window = self.keys.optional::<u32>("attention.sliding_window")?;
        let scales_by_hidden = self.target.blocks_scaled_by_hidden == Some(self.blocks);
        let by_hidden = self.size("embedding_length")? / self.size("attention.head_count")?.max(1);
        let scalar = if scales_by_hidden { by_hidden.into() } else { self.config["head_dim"].clone() };
        self.set(json!({ "query_pre_attn_scalar": scalar }));
        if self.target.name == "gemma2" {
            self.set(json!({
                "sliding_window": window.unwrap_or(4096),
                "attn_logit_softcapping": self.cap("attn_logit_softcapping", 50.0)?,
                "final_logit_softcapping": self.cap("final_logit_softcapping", 30.0)?,
            }));
            return Ok(());
        }
        let window = window.filter(|window| *window > 0);
        let pattern = "attention.sliding_window_pattern";
        let has_window = match self.keys.optional::<usize>(pattern) {
            Ok(period) => {
                let period = period.or(self.target.window_period).unwrap_or(1);
                (1..=self.blocks).map(|number| !number.is_multiple_of(period)).collect()
            }
            Err(_) => self.keys.required::<Vec<bool>>(pattern)?,
        };
        let types = has_window.into_iter().map(|own| if own && window.is_some() { SLIDING } else { FULL });
        self.set(json!({
            "sliding_window": window.unwrap_or(4096),
            "layer_types": Vec::from_iter(types),
            "final_logit_softcapping": self.cap("final_logit_softcapping", 0.0)?,
        }));
        self.read_two_ropes()
    }

    fn read_gemma4(&mut self) -> Result<()> {
        let keys = self.keys;
        let pattern = "attention.sliding_window_pattern";
        let has_window: Vec<bool> = keys.required(pattern)?;
        if has_window.len() != self.blocks || has_window[self.blocks - 1] {
            return Err(keys.unsupported(pattern));
        }
        let kv_heads = keys.by_block("attention.head_count_kv", self.blocks)?.unwrap_or_default();
        let kv_heads_of = |kind: bool| {
            kv_heads.iter().zip(&has_window).find(|(_, own)| **own == kind).map(|(heads, _)| heads)
        };
        let widths = keys.by_block("feed_forward_length", self.blocks)?.unwrap_or_default();
        let first_global = has_window.iter().position(|has_window| !has_window).unwrap_or(0);
        let has = |part: &str| keys.file.tensor(&format!("blk.{first_global}.{part}.weight")).is_some();
        let has_values = has("attn_v") || has("attn_qkv");
        let table = keys.file.tensor(&format!("{PER_LAYER_TABLE}.weight"));
        let own_sizes =
            json!({ "head_dim": self.config["head_dim"], "num_key_value_heads": kv_heads_of(false) });
        let globals = (0..self.blocks).filter(|block| !has_window[*block]);
        self.set(json!({
            "layer_types": Vec::from_iter(has_window.iter().map(|own| if *own { SLIDING } else { FULL })),
            "sliding_window": self.size("attention.sliding_window")?,
            "per_layer_config": Value::from_iter(globals.map(|block| (block.to_string(), own_sizes.clone()))),
            "head_dim": self.size("attention.key_length_swa")?,
            "num_key_value_heads": kv_heads_of(true).or(kv_heads_of(false)),
            "attention_k_eq_v": !has_values,
            "num_kv_shared_layers": keys.optional::<u32>("attention.shared_kv_layers")?.unwrap_or(0),
            "use_double_wide_mlp": widths.first() != widths.last(),
            "hidden_size_per_layer_input": self.size("embedding_length_per_layer_input")?,
            "vocab_size_per_layer_input": table.map_or(self.config["vocab_size"].clone(), |table| table.shape[0].into()),
            "final_logit_softcapping": self.cap("final_logit_softcapping", 30.0)?,
        }));
        self.read_two_ropes()
    }

    fn read_lfm2(&mut self) -> Result<()> {
        if self.keys.optional::<u32>("attention.sliding_window")?.is_some_and(|window| window > 0) {
            return Err(self.keys.unsupported("attention.sliding_window"));
        }
        let kv_heads = self.keys.by_block("attention.head_count_kv", self.blocks)?.unwrap_or_default();
        self.set(json!({
            "layer_types": Vec::from_iter(kv_heads.iter().map(|heads| if *heads == 0 { "conv" } else { FULL })),
            "conv_L_cache": self.size("shortconv.l_cache")?,
            "norm_eps": self.config["rms_norm_eps"],
            "block_auto_adjust_ff_dim": false,
        }));
        Ok(())
    }

    fn read_mistral3(&mut self) -> Result<()> {
        let beta: f32 = self.keys.optional("attention.temperature_scale")?.unwrap_or(0.0);
        let original = self.keys.optional("rope.scaling.original_context_length")?;
        let original = original.unwrap_or(self.size("context_length")?);
        self.config["rope_parameters"]["llama_4_scaling_beta"] = beta.into();
        self.config["rope_parameters"]["original_max_position_embeddings"] = original.into();
        Ok(())
    }

    fn read_delta_nets(&mut self) -> Result<()> {
        let value_heads = self.size("ssm.time_step_rank")?;
        let is_recurrent = |block: usize| self.keys.file.tensor(&format!("blk.{block}.ssm_a")).is_some();
        let types = (0..self.blocks).map(|block| if is_recurrent(block) { "linear_attention" } else { FULL });
        let share = self.config["rope_parameters"]["partial_rotary_factor"].as_f64().unwrap_or(1.0);
        self.set(json!({
            "layer_types": Vec::from_iter(types),
            "partial_rotary_factor": share,
            "linear_conv_kernel_dim": self.size("ssm.conv_kernel")?,
            "linear_key_head_dim": self.size("ssm.state_size")?,
            "linear_value_head_dim": self.size("ssm.inner_size")? / value_heads.max(1),
            "linear_num_key_heads": self.size("ssm.group_count")?,
            "linear_num_value_heads": value_heads,
        }));
        Ok(())
    }
}
