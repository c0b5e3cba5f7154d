"""The models and the settings that `check_gguf.py` tries."""

from dataclasses import dataclass, field

from ci import served_chats
from ci.gguf_shapes import Json
from ci.served_chats import ODD_SYSTEM


@dataclass
class Case:
    """A tiny model, unless `family` is a Hub id."""

    family: str
    tokenizer: str = ""
    template: str | None = None
    config: Json = field(default_factory=dict)
    settings: list[str] = field(default_factory=list)
    is_chat: bool = True
    exports: bool = True
    in_ollama: bool = True
    system: str | None = None
    has_tools: bool = False
    dtypes: tuple[str, ...] = ("f32",)

    @property
    def name(self) -> str:
        return "-".join(filter(None, [self.family.split("/")[-1], self.tokenizer, "tools" * self.has_tools]))


TABLES = 'lora.target_modules=["embed_tokens","lm_head","q_proj","k_proj","down_proj"]'
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
LLAMA3_ROPE["original_max_position_embeddings"] = 32
LONG_ROPE = {"type": "longrope", "short_factor": [1, 1.2, 1.5, 2, 2, 3, 3, 4], "long_factor": [9] * 8}
LINEAR_ROPE = {"rope_type": "linear", "factor": 4}
GEMMA = {"tie_word_embeddings": True, "sliding_window": 8, "head_dim": 32, "query_pre_attn_scalar": 12}
GEMMA3 = GEMMA | {"num_hidden_layers": 6, "rope_scaling": LINEAR_ROPE, "rope_local_base_freq": 50}
BIASES = {"attention_bias": True, "mlp_bias": True}
CAPS = {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 4}
YARN = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 8, "original_max_position_embeddings": 16}
MINISTRAL = YARN | {"llama_4_scaling_beta": 0.3, "mscale": 1, "mscale_all_dim": 0.5}
LFM2 = {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = EXPERTS | {"moe_intermediate_size": 32, "norm_topk_prob": True}
STACKS = 'lora.target_parameters=["gate_up_proj","down_proj"]'
QWEN3_5: Json = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
QWEN3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "partial_rotary_factor": 0.5}
QWEN3_5 |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
GPT_OSS = EXPERTS | {"attention_bias": True, "sliding_window": 8, "rope_parameters": YARN}
GEMMA4: Json = {
    "tie_word_embeddings": True,
    "sliding_window": 8,
    "global_head_dim": 32,
    "num_hidden_layers": 4,
}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "hidden_size_per_layer_input": 0}
GEMMA4_SMALL = {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
IN_BLOCKS = 'lora.target_modules=["q_proj","v_proj","up_proj","per_layer_input_gate","per_layer_projection"]'
TINY = [
    Case("llama", "llama3", "trimming", {"rope_scaling": LLAMA3_ROPE} | BIASES,
         ["lora.use_rslora=true", "lora.rank_pattern={q_proj=2}", "lora.alpha_pattern={v_proj=5}"]),
    Case("llama", "metaspace", "plain", {"rope_scaling": LINEAR_ROPE}, [TABLES]),
    Case("llama", "smollm", "default-system", {"tie_word_embeddings": True, "rope_theta": 500.0},
         [TABLES, 'model.additional_tokens=["Hello,"]', "model.quant=nf4"], exports=False, system=ODD_SYSTEM),
    Case("llama", "llama3-early", None, {"head_dim": 32}, ["lora.use_dora=true"], exports=False),
    Case("mistral", "legacy", "trimming", {"sliding_window": None}, ["lora.init_lora_weights=pissa"]),
    Case("mistral", "tekken", None, {"head_dim": 32}, is_chat=False),
    Case("qwen2", "qwen", "default-system", system='Be "brief".\n\tIn a café. '),
    Case("llama", "smollm", settings=served_chats.SETTINGS, exports=False, system=ODD_SYSTEM, has_tools=True),
    Case("qwen3", "qwen", "default-system", {"head_dim": 32, "tie_word_embeddings": True}),
    Case("phi3", "phi3", "default-system",
         {"rope_scaling": LONG_ROPE, "original_max_position_embeddings": 1024,
          "max_position_embeddings": 65536}),
    Case("gemma2", "gemma", "trimming", GEMMA | CAPS),
    Case("gemma2", "legacy", "plain", GEMMA | dict.fromkeys(CAPS)),
    # Ollama's window for Gemma 3 is one token too wide, so there it must not be reached.
    Case("gemma3_text", "legacy", "trimming", GEMMA3, in_ollama=False),
    Case("gemma3_text", "gemma", "trimming", GEMMA3 | {"sliding_window": 1024}),
    Case("gpt2", "gpt2", is_chat=False),
    # Ollama runs the families from here on in an engine of its own, or not at all.
    Case("phi3", "gpt4o", "plain", {"partial_rotary_factor": 0.5}, in_ollama=False),
    Case("qwen3", "llama3", "plain", {"rope_parameters": YARN}, in_ollama=False),
    Case("smollm3", "llama3", "trimming", {"num_hidden_layers": 4}, in_ollama=False),
    Case("ministral3", "tekken", "trimming", {"rope_parameters": MINISTRAL}, in_ollama=False),
    Case("lfm2", "llama3-early", "trimming", LFM2, in_ollama=False),
    Case("mixtral", "legacy", "trimming", EXPERTS, in_ollama=False),
    Case("qwen3_moe", "qwen", "default-system", QWEN_EXPERTS, in_ollama=False),
    Case("qwen3_5_text", "qwen35", "default-system", QWEN3_5, in_ollama=False),
    Case("qwen3_5_moe_text", "qwen35", "default-system",
         QWEN3_5 | QWEN_EXPERTS | {"shared_expert_intermediate_size": 64}, [STACKS], in_ollama=False),
    Case("gpt_oss", "gpt4o", "plain", GPT_OSS, [STACKS], in_ollama=False),
    Case("gemma4_text", "gemma", "trimming", GEMMA4 | GEMMA4_SMALL, [IN_BLOCKS], in_ollama=False),
    Case("gemma4_text", "legacy", "trimming",
         GEMMA4 | GEMMA4_EXPERTS | {"attention_k_eq_v": True, "final_logit_softcapping": 4}, [STACKS],
         in_ollama=False),
]  # fmt: skip
REAL = [
    Case("HuggingFaceTB/SmolLM2-135M-Instruct", dtypes=("f16", "f32", "bf16", "q8_0", "q4_0", "q4_k_m")),
    Case("openai-community/gpt2", is_chat=False, dtypes=("f16", "q4_k_m")),
]
