//! Reads `config.json`, in the spellings of transformers 4 and 5, with that library's defaults.

use std::path::Path;

use serde_json::{Value, json};

use super::names::{self, Names};
use crate::error::{Error, Result, quoted};
use crate::model::architecture::{Architecture, Biases, Dropouts};
use crate::model::layoutlmv2::PageShape;
use crate::model::rope::Rope;
use peft_kernels::{Activation, Norm};

type Reader = fn(&Config) -> Result<Architecture>;

const FAMILIES: &[(&str, Reader)] = &[
    ("llama", llama),
    ("mistral", mistral),
    ("phi3", phi3),
    ("qwen2", qwen2),
    ("qwen3", qwen3),
    ("gemma2", gemma2),
    ("gemma3_text", gemma3),
    ("gpt2", gpt2),
    ("bert", bert),
    ("roberta", roberta),
    ("xlm-roberta", roberta),
    ("distilbert", distilbert),
    ("layoutlmv2", layoutlmv2),
];

/// Far beyond any model, and low enough that a damaged file cannot make us allocate by it.
const MAX_BLOCKS: usize = 4096;
const MAX_HEAD_DIM: usize = 4096;

pub fn unsupported(key: &str, value: &Value) -> Error {
    Error::input(format!("`{key}` = {value} is not supported yet"), "use a model without that setting")
}

pub fn invalid(cause: impl std::fmt::Display) -> Error {
    Error::input(cause, "the file is damaged or incomplete; get it again")
}

/// A config whose absent keys have been given their defaults. Null is a value of its own.
struct Config(Value);

impl Config {
    fn with_defaults(&self, defaults: Value) -> Self {
        let given = self.0.as_object().into_iter().flatten();
        Self(
            defaults
                .as_object()
                .into_iter()
                .flatten()
                .chain(given)
                .map(|(key, value)| (key.clone(), value.clone()))
                .collect(),
        )
    }

    fn get<T>(&self, key: &str, what: &str, read: impl Fn(&Value) -> Option<T>) -> Result<Option<T>> {
        let value = Some(&self.0[key]).filter(|value| !value.is_null());
        value
            .map(|value| read(value).ok_or_else(|| invalid(format!("`{key}` is {value}, not {what}"))))
            .transpose()
    }

    fn count(&self, key: &str) -> Result<Option<usize>> {
        self.get(key, "a whole number", |value| Some(u32::try_from(value.as_u64()?).ok()? as usize))
    }

    fn optional_size(&self, key: &str) -> Result<Option<usize>> {
        self.count(key)?
            .map(|size| (size > 0).then_some(size).ok_or_else(|| invalid(format!("`{key}` is 0"))))
            .transpose()
    }

    fn size(&self, key: &str) -> Result<usize> {
        self.optional_size(key)?.ok_or_else(|| invalid(format!("`{key}` is missing")))
    }

    fn positive(&self, key: &str) -> Result<Option<f32>> {
        self.get(key, "a number above 0", |value| Some(value.as_f64()? as f32).filter(|value| *value > 0.0))
    }

    fn rate(&self, key: &str) -> Result<Option<f32>> {
        self.get(key, "a rate below 1", |value| {
            Some(value.as_f64()? as f32).filter(|rate| (0.0..1.0).contains(rate))
        })
    }

    fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.get(key, "true or false", Value::as_bool)?.unwrap_or(false))
    }

    /// Refuses any other value of a setting that would change the maths.
    fn only(&self, key: &str, built: impl Into<Value>) -> Result<()> {
        let value = &self.0[key];
        if value.is_null() || *value == built.into() { Ok(()) } else { Err(unsupported(key, value)) }
    }

    fn activation(&self, key: &str) -> Result<Activation> {
        match self.0[key].as_str() {
            Some("silu" | "swish") => Ok(Activation::Silu),
            Some("gelu" | "gelu_python") => Ok(Activation::Gelu),
            Some("gelu_new" | "gelu_pytorch_tanh" | "gelu_fast") => Ok(Activation::GeluTanh),
            _ => Err(unsupported(key, &self.0[key])),
        }
    }

    /// Each block's window, by `layer_types` or else by `slides`.
    fn windows(&self, window: Option<usize>, slides: impl Fn(usize) -> bool) -> Result<Vec<Option<usize>>> {
        let (types, blocks) = (&self.0["layer_types"], self.blocks("num_hidden_layers")?);
        let of_block = |block: usize| match types[block].as_str() {
            _ if types.is_null() => Ok(window.filter(|_| slides(block))),
            Some("full_attention") => Ok(None),
            Some("sliding_attention") if window.is_some() => Ok(window),
            _ => Err(unsupported("layer_types", &types[block])),
        };
        (0..blocks).map(of_block).collect()
    }

    fn blocks(&self, key: &str) -> Result<usize> {
        Some(self.size(key)?)
            .filter(|blocks| *blocks <= MAX_BLOCKS)
            .ok_or_else(|| invalid(format!("`{key}` is out of range")))
    }
}

impl Architecture {
    /// `path` names `config` in errors.
    pub fn parse(config: &Value, path: &Path) -> Result<Self> {
        Self::from_config(&Config(config.clone())).map_err(|error| error.at(path.display()))
    }

    fn from_config(config: &Config) -> Result<Self> {
        let named = &config.0["model_type"];
        let Some((family, read)) = FAMILIES.iter().find(|(family, _)| named == family) else {
            let hint = format!(
                "use a model whose `model_type` is one of {}",
                quoted(FAMILIES.iter().map(|(name, _)| name))
            );
            return Err(Error::input(format!("the model family {named} is not supported yet"), hint));
        };
        config.only("add_cross_attention", false)?;
        config.only("pruned_heads", json!({}))?;
        let architecture = Self { family: (*family).to_owned(), ..read(config)? };
        let Self { heads, kv_heads, head_dim, ref ropes, .. } = architecture;
        if heads % kv_heads != 0 || !(1..=MAX_HEAD_DIM).contains(&head_dim) {
            return Err(invalid(format!(
                "{heads} heads of {head_dim} channels cannot share {kv_heads} key heads"
            )));
        }
        if !ropes.iter().all(|rope| rope.fits(head_dim)) {
            return Err(invalid(format!("RoPE does not fit heads of {head_dim} channels")));
        }
        config.only("is_causal", architecture.causal).map(|()| architecture)
    }
}

/// What all families share, under the keys that Llama and BERT have.
fn common(
    config: &Config,
    names: &'static Names,
    norm: Norm,
    activation: Activation,
) -> Result<Architecture> {
    let (hidden, heads) = (config.size("hidden_size")?, config.size("num_attention_heads")?);
    let blocks = config.blocks("num_hidden_layers")?;
    Ok(Architecture {
        family: String::new(),
        names,
        vocabulary: config.size("vocab_size")?,
        hidden,
        intermediate: config.size("intermediate_size")?,
        blocks,
        heads,
        kv_heads: heads,
        head_dim: hidden / heads,
        causal: true,
        max_positions: config.optional_size("max_position_embeddings")?,
        first_position: 0,
        token_types: 0,
        norm,
        is_gemma: false,
        activation,
        ropes: Vec::new(),
        windows: vec![None; blocks],
        attention_scale: ((hidden / heads) as f32).sqrt().recip(),
        score_cap: None,
        logit_cap: None,
        biases: Biases { attention_in: true, attention_out: true, mlp: true },
        dropout: Dropouts::default(),
        tied: config.flag("tie_word_embeddings")?,
        labels: None,
        pages: None,
    })
}

/// Llama and its descendants, with no biases and no window.
fn rotary(config: &Config, names: &'static Names, activation_key: &str) -> Result<Architecture> {
    let config = &config.with_defaults(json!({ "hidden_act": "silu" }));
    let norm = Norm { centred: false, epsilon: config.positive("rms_norm_eps")?.unwrap_or(1e-6) };
    let base = common(config, names, norm, config.activation(activation_key)?)?;
    let head_dim = config.optional_size("head_dim")?.unwrap_or(base.head_dim);
    Ok(Architecture {
        kv_heads: config.optional_size("num_key_value_heads")?.unwrap_or(base.heads),
        head_dim,
        ropes: vec![Rope::parse(&config.0)?],
        attention_scale: (head_dim as f32).sqrt().recip(),
        biases: Biases { attention_in: false, attention_out: false, mlp: false },
        dropout: Dropouts { attention: config.rate("attention_dropout")?.or(Some(0.0)), ..base.dropout },
        ..base
    })
}

fn attention_biases(config: &Config) -> Result<Biases> {
    config.flag("attention_bias").map(|has| Biases { attention_in: has, attention_out: has, mlp: false })
}

fn llama(config: &Config) -> Result<Architecture> {
    config.only("layer_types", Value::Null)?;
    let biases = Biases { mlp: config.flag("mlp_bias")?, ..attention_biases(config)? };
    Ok(Architecture { biases, ..rotary(config, &names::LLAMA, "hidden_act")? })
}

fn mistral(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({ "num_key_value_heads": 8, "sliding_window": 4096 }));
    config.only("layer_types", Value::Null)?;
    let windows = config.windows(config.optional_size("sliding_window")?, |_| true)?;
    Ok(Architecture { windows, ..rotary(config, &names::LLAMA, "hidden_act")? })
}

fn phi3(config: &Config) -> Result<Architecture> {
    let mut config =
        config.with_defaults(json!({ "rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096 }));
    // The first releases had other names for LongRoPE.
    if let Some(kind) =
        config.0.pointer_mut("/rope_scaling/type").filter(|kind| *kind == "su" || *kind == "yarn")
    {
        *kind = "longrope".into();
    }
    let (mut base, rate) = (rotary(&config, &names::PHI3, "hidden_act")?, config.rate("resid_pdrop")?);
    base.dropout.outputs = [rate.or(Some(0.0)); 2];
    Ok(Architecture { windows: config.windows(config.optional_size("sliding_window")?, |_| true)?, ..base })
}

fn qwen(config: &Config, names: &'static Names, biases: Biases) -> Result<Architecture> {
    let config = &config.with_defaults(json!({ "num_key_value_heads": 32, "sliding_window": 4096 }));
    let window =
        if config.flag("use_sliding_window")? { config.optional_size("sliding_window")? } else { None };
    let first = config.count("max_window_layers")?.unwrap_or(28);
    Ok(Architecture {
        windows: config.windows(window, |block| block >= first)?,
        biases,
        ..rotary(config, names, "hidden_act")?
    })
}

fn qwen2(config: &Config) -> Result<Architecture> {
    config.only("use_mrope", false)?;
    qwen(config, &names::LLAMA, Biases { attention_in: true, attention_out: false, mlp: false })
}

fn qwen3(config: &Config) -> Result<Architecture> {
    qwen(&config.with_defaults(json!({ "head_dim": 128 })), &names::QWEN3, attention_biases(config)?)
}

/// Every `period`-th block sees everything.
fn gemma(config: &Config, names: &'static Names, period: usize) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "head_dim": 256,
        "num_key_value_heads": 4,
        "hidden_activation": "gelu_pytorch_tanh",
        "sliding_window": 4096,
        "tie_word_embeddings": true,
    }));
    config.only("use_bidirectional_attention", false)?;
    Ok(Architecture {
        is_gemma: true,
        windows: config
            .windows(config.optional_size("sliding_window")?, |block| (block + 1) % period != 0)?,
        attention_scale: config.positive("query_pre_attn_scalar")?.unwrap_or(256.0).sqrt().recip(),
        score_cap: config.positive("attn_logit_softcapping")?,
        logit_cap: config.positive("final_logit_softcapping")?,
        biases: attention_biases(config)?,
        ..rotary(config, names, "hidden_activation")?
    })
}

fn gemma2(config: &Config) -> Result<Architecture> {
    gemma(
        &config.with_defaults(json!({ "attn_logit_softcapping": 50, "final_logit_softcapping": 30 })),
        &names::GEMMA2,
        2,
    )
}

fn gemma3(config: &Config) -> Result<Architecture> {
    // transformers reads this setting, and then does not apply it.
    config.only("attn_logit_softcapping", Value::Null)?;
    let config = &config.with_defaults(json!({ "rope_theta": 1e6, "rope_local_base_freq": 1e4 }));
    let rope = |kind: &str, theta: &str, scaling: &Value| {
        let parameters = &config.0["rope_parameters"][kind];
        Rope::parse(
            &json!({ "rope_theta": config.0[theta], "rope_scaling": scaling, "rope_parameters": parameters }),
        )
    };
    let ropes = vec![
        rope("full_attention", "rope_theta", &config.0["rope_scaling"])?,
        rope("sliding_attention", "rope_local_base_freq", &Value::Null)?,
    ];
    Ok(Architecture {
        ropes,
        ..gemma(config, &names::GEMMA3, config.optional_size("sliding_window_pattern")?.unwrap_or(6))?
    })
}

/// Under the keys that Llama and BERT have; `keys` are the family's own for the first five of those.
fn renamed(config: &Config, keys: [&str; 5], inner: usize) -> Result<Config> {
    let usual =
        ["vocab_size", "hidden_size", "num_attention_heads", "num_hidden_layers", "max_position_embeddings"];
    let mut renamed = Config(config.0.clone());
    for (usual, own) in usual.into_iter().zip(keys) {
        renamed.0[usual] = config.size(own)?.into();
    }
    renamed.0["intermediate_size"] = inner.into();
    Ok(renamed)
}

/// A model with learned positions, whose heads divide its channels.
fn learned(
    config: &Config,
    names: &'static Names,
    epsilon: f32,
    activation: Activation,
) -> Result<Architecture> {
    let base = common(config, names, Norm { centred: true, epsilon }, activation)?;
    if base.hidden % base.heads != 0 {
        return Err(invalid(format!("{} channels do not divide into {} heads", base.hidden, base.heads)));
    }
    Ok(Architecture { max_positions: Some(config.size("max_position_embeddings")?), ..base })
}

fn gpt2(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "n_positions": 1024,
        "activation_function": "gelu_new",
        "embd_pdrop": 0.1,
        "attn_pdrop": 0.1,
        "resid_pdrop": 0.1,
        "tie_word_embeddings": true,
    }));
    config.only("scale_attn_weights", true)?;
    config.only("scale_attn_by_inverse_layer_idx", false)?;
    let inner = config.optional_size("n_inner")?.unwrap_or(4 * config.size("n_embd")?);
    let usual = renamed(config, ["vocab_size", "n_embd", "n_head", "n_layer", "n_positions"], inner)?;
    let (embedding, attention, outputs) =
        (config.rate("embd_pdrop")?, config.rate("attn_pdrop")?, [config.rate("resid_pdrop")?; 2]);
    let epsilon = config.positive("layer_norm_epsilon")?.unwrap_or(1e-5);
    let base = learned(&usual, &names::GPT2, epsilon, config.activation("activation_function")?)?;
    Ok(Architecture { dropout: Dropouts { embedding, attention, outputs, classifier: None }, ..base })
}

fn bert(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "hidden_act": "gelu",
        "hidden_dropout_prob": 0.1,
        "attention_probs_dropout_prob": 0.1,
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
    }));
    config.only("position_embedding_type", "absolute")?;
    config.only("is_decoder", false)?;
    let (rate, attention) =
        (config.rate("hidden_dropout_prob")?, config.rate("attention_probs_dropout_prob")?);
    let epsilon = config.positive("layer_norm_eps")?.unwrap_or(1e-12);
    Ok(Architecture {
        causal: false,
        token_types: config.size("type_vocab_size")?,
        dropout: Dropouts {
            embedding: rate,
            attention,
            outputs: [rate; 2],
            classifier: config.rate("classifier_dropout")?.or(rate),
        },
        ..learned(config, &names::BERT, epsilon, config.activation("hidden_act")?)?
    })
}

fn roberta(config: &Config) -> Result<Architecture> {
    let (base, first_position) = (bert(config)?, config.count("pad_token_id")?.unwrap_or(1) + 1);
    let usable = base.max_positions.filter(|rows| *rows > first_position).map(|rows| rows - first_position);
    let usable = usable.ok_or_else(|| invalid("`pad_token_id` leaves no positions"))?;
    Ok(Architecture { names: &names::ROBERTA, first_position, max_positions: Some(usable), ..base })
}

fn layoutlmv2(config: &Config) -> Result<Architecture> {
    let (mut base, is_fused) =
        (bert(config)?, config.with_defaults(json!({ "fast_qkv": true })).flag("fast_qkv")?);
    base.biases.attention_in = !is_fused;
    base.dropout.classifier = base.dropout.embedding;
    let names = if is_fused { &names::LAYOUTLMV2_FUSED } else { &names::LAYOUTLMV2 };
    Ok(Architecture { names, pages: Some(PageShape::parse(&config.0)?), ..base })
}

fn distilbert(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "activation": "gelu",
        "dropout": 0.1,
        "attention_dropout": 0.1,
        "seq_classif_dropout": 0.2,
        "max_position_embeddings": 512,
    }));
    let usual = renamed(
        config,
        ["vocab_size", "dim", "n_heads", "n_layers", "max_position_embeddings"],
        config.size("hidden_dim")?,
    )?;
    let (rate, attention, classifier) =
        (config.rate("dropout")?, config.rate("attention_dropout")?, config.rate("seq_classif_dropout")?);
    Ok(Architecture {
        causal: false,
        dropout: Dropouts { embedding: rate, attention, outputs: [None, rate], classifier },
        ..learned(&usual, &names::DISTILBERT, 1e-12, config.activation("activation")?)?
    })
}
