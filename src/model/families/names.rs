//! What sets the families apart, as transformers names their modules.

/// Paths count from `root`, or for a block's parts from the block.
#[derive(Debug)]
pub struct Names {
    pub root: &'static str,
    pub tokens: &'static str,
    pub positions: Option<&'static str>,
    pub token_types: Option<&'static str>,
    pub embedding_norm: Option<&'static str>,
    pub blocks: &'static str,
    /// Queries, keys and values: three layers, or one for all.
    pub attention_in: &'static [&'static str],
    pub attention_out: &'static str,
    /// The gate and `up`: two layers, one for both, or one with no gate.
    pub mlp_in: &'static [&'static str],
    pub mlp_out: &'static str,
    pub is_gated: bool,
    /// Whether the blocks' matrices are stored as [inputs, outputs].
    pub is_transposed: bool,
    /// Each of these has the norm of the attention and that of the MLP: on their inputs,
    pub input_norms: Option<[&'static str; 2]>,
    /// on their outputs,
    pub output_norms: Option<[&'static str; 2]>,
    /// and on the sums of those with the residual.
    pub sum_norms: Option<[&'static str; 2]>,
    /// On each head of the queries, and of the keys.
    pub head_norms: Option<[&'static str; 2]>,
    pub final_norm: Option<&'static str>,
    /// These paths are whole.
    pub classifier: &'static [Step],
}

/// A part of a classifier's head. Its last layer has an output for each label.
#[derive(Debug, Clone, Copy)]
pub enum Step {
    Frozen(&'static str),
    Trained(&'static str),
    Tanh,
    Relu,
    Dropout,
}

pub const LLAMA: Names = Names {
    root: "model.",
    tokens: "embed_tokens",
    positions: None,
    token_types: None,
    embedding_norm: None,
    blocks: "layers.",
    attention_in: &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    attention_out: "self_attn.o_proj",
    mlp_in: &["mlp.gate_proj", "mlp.up_proj"],
    mlp_out: "mlp.down_proj",
    is_gated: true,
    is_transposed: false,
    input_norms: Some(["input_layernorm", "post_attention_layernorm"]),
    output_norms: None,
    sum_norms: None,
    head_norms: None,
    final_norm: Some("norm"),
    classifier: &[Step::Trained("score")],
};

pub const PHI3: Names =
    Names { attention_in: &["self_attn.qkv_proj"], mlp_in: &["mlp.gate_up_proj"], ..LLAMA };

pub const QWEN3: Names = Names { head_norms: Some(["self_attn.q_norm", "self_attn.k_norm"]), ..LLAMA };

pub const GEMMA2: Names = Names {
    input_norms: Some(["input_layernorm", "pre_feedforward_layernorm"]),
    output_norms: Some(["post_attention_layernorm", "post_feedforward_layernorm"]),
    ..LLAMA
};

pub const GEMMA3: Names = Names { head_norms: QWEN3.head_norms, ..GEMMA2 };

pub const GPT2: Names = Names {
    root: "transformer.",
    tokens: "wte",
    positions: Some("wpe"),
    blocks: "h.",
    attention_in: &["attn.c_attn"],
    attention_out: "attn.c_proj",
    mlp_in: &["mlp.c_fc"],
    mlp_out: "mlp.c_proj",
    is_gated: false,
    is_transposed: true,
    input_norms: Some(["ln_1", "ln_2"]),
    final_norm: Some("ln_f"),
    ..LLAMA
};

pub const BERT: Names = Names {
    root: "bert.",
    tokens: "embeddings.word_embeddings",
    positions: Some("embeddings.position_embeddings"),
    token_types: Some("embeddings.token_type_embeddings"),
    embedding_norm: Some("embeddings.LayerNorm"),
    blocks: "encoder.layer.",
    attention_in: &["attention.self.query", "attention.self.key", "attention.self.value"],
    attention_out: "attention.output.dense",
    mlp_in: &["intermediate.dense"],
    mlp_out: "output.dense",
    is_gated: false,
    is_transposed: false,
    input_norms: None,
    output_norms: None,
    sum_norms: Some(["attention.output.LayerNorm", "output.LayerNorm"]),
    head_norms: None,
    final_norm: None,
    classifier: &[Step::Frozen("bert.pooler.dense"), Step::Tanh, Step::Dropout, Step::Trained("classifier")],
};

pub const ROBERTA: Names = Names {
    root: "roberta.",
    classifier: &[
        Step::Dropout,
        Step::Trained("classifier.dense"),
        Step::Tanh,
        Step::Dropout,
        Step::Trained("classifier.out_proj"),
    ],
    ..BERT
};

pub const DISTILBERT: Names = Names {
    root: "distilbert.",
    token_types: None,
    blocks: "transformer.layer.",
    attention_in: &["attention.q_lin", "attention.k_lin", "attention.v_lin"],
    attention_out: "attention.out_lin",
    mlp_in: &["ffn.lin1"],
    mlp_out: "ffn.lin2",
    sum_norms: Some(["sa_layer_norm", "output_layer_norm"]),
    classifier: &[Step::Trained("pre_classifier"), Step::Relu, Step::Dropout, Step::Trained("classifier")],
    ..BERT
};

pub const LAYOUTLMV2: Names =
    Names { root: "layoutlmv2.", classifier: &[Step::Dropout, Step::Trained("classifier")], ..BERT };

/// With `fast_qkv`.
pub const LAYOUTLMV2_FUSED: Names = Names { attention_in: &["attention.self.qkv_linear"], ..LAYOUTLMV2 };

/// LayoutLMv2's fused layer has no bias of its own: those of its queries and its values lie beside it.
pub fn fused_biases(path: &str) -> Option<[String; 2]> {
    path.strip_suffix("qkv_linear").map(|parent| ["q_bias", "v_bias"].map(|name| format!("{parent}{name}")))
}

impl Names {
    /// The name that a stored tensor has today. Old files lack the root, or call a norm's parts `gamma` and `beta`.
    pub fn modernize(&self, stored: &str) -> String {
        let first = |path: &'static str| path.split('.').next().unwrap_or(path);
        let inner = [Some(self.tokens), self.positions, Some(self.blocks), self.final_norm, Some("pooler")];
        let lacks_root =
            inner.into_iter().flatten().any(|path| stored.split('.').next() == Some(first(path)));
        let root = if lacks_root || stored.starts_with("visual") { self.root } else { "" };
        let renamed = |(old, new)| stored.strip_suffix(old).map(|path| format!("{root}{path}{new}"));
        [(".gamma", ".weight"), (".beta", ".bias")]
            .into_iter()
            .find_map(renamed)
            .unwrap_or_else(|| format!("{root}{stored}"))
    }
}
