"""The names and shapes of the tensors that transformers gives a decoder's config."""

from typing import Any

Json = dict[str, Any]
Shapes = dict[str, list[int]]


def gpt2_shapes(config: Json) -> Shapes:
    hidden, inner = config["n_embd"], config["n_inner"]
    block = {"ln_1": [hidden], "ln_2": [hidden], "attn.c_attn": [hidden, 3 * hidden]}
    block |= {"attn.c_proj": [hidden, hidden], "mlp.c_fc": [hidden, inner], "mlp.c_proj": [inner, hidden]}
    modules = {f"h.{at}.{name}": shape for at in range(config["n_layer"]) for name, shape in block.items()}
    modules["ln_f"] = [hidden]
    shapes = {"wte.weight": [config["vocab_size"], hidden], "wpe.weight": [config["n_positions"], hidden]}
    shapes |= {f"{name}.weight": shape for name, shape in modules.items()}
    return shapes | {f"{name}.bias": shape[-1:] for name, shape in modules.items()}


def attention(config: Json, block: int) -> Shapes:
    family, hidden = config["model_type"], config["hidden_size"]
    is_global = family == "gemma4_text" and config["layer_types"][block] == "full_attention"
    head_dim = config["global_head_dim" if is_global else "head_dim"]
    queries = config["num_attention_heads"] * head_dim
    keys = config["num_key_value_heads"] * head_dim
    inputs = {"q": queries * (2 if family.startswith("qwen3_5") else 1), "k": keys, "v": keys}
    if family == "phi3":
        inputs = {"qkv": queries + 2 * keys}
    if is_global and config.get("attention_k_eq_v"):
        del inputs["v"]
    shapes = {f"{name}_proj.weight": [rows, hidden] for name, rows in inputs.items()}
    shapes["out_proj.weight" if family == "lfm2" else "o_proj.weight"] = [hidden, queries]
    if config.get("attention_bias"):
        shapes |= {name.replace("weight", "bias"): shape[:1] for name, shape in shapes.items()}
    if family == "qwen2":
        shapes |= {f"{name}_proj.bias": [rows] for name, rows in inputs.items()}
    if family.startswith(("qwen3", "gemma3", "gemma4", "lfm2")):
        norm = "layernorm" if family == "lfm2" else "norm"
        shapes |= {f"{name}_{norm}.weight": [head_dim] for name in "qk"}
    if family == "gpt_oss":
        shapes["sinks"] = [config["num_attention_heads"]]
    return under("self_attn", shapes)


def delta_net(config: Json) -> Shapes:
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    convolved = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    inputs = {"qkv": convolved, "z": values, "b": heads, "a": heads}
    shapes = {f"in_proj_{name}.weight": [rows, hidden] for name, rows in inputs.items()}
    shapes |= {"out_proj.weight": [hidden, values], "conv1d.weight": [convolved, 1, 4]}
    shapes |= {"A_log": [heads], "dt_bias": [heads], "norm.weight": [config["linear_value_head_dim"]]}
    return under("linear_attn", shapes)


def mixer(config: Json, block: int) -> Shapes:
    hidden = config["hidden_size"]
    kind = config["layer_types"][block] if "layer_types" in config else "full_attention"
    if kind == "conv":
        shapes = {"in_proj.weight": [3 * hidden, hidden], "out_proj.weight": [hidden, hidden]}
        return under("conv", shapes | {"conv.weight": [hidden, 1, 3]})
    return delta_net(config) if kind == "linear_attention" else attention(config, block)


def under(path: str, shapes: Shapes) -> Shapes:
    return {f"{path}.{name}": shape for name, shape in shapes.items()}


def mlp(hidden: int, inner: int, names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")) -> Shapes:
    sizes = [[inner, hidden], [inner, hidden], [hidden, inner]]
    return {f"{name}.weight": shape for name, shape in zip(names, sizes, strict=True)}


def experts(config: Json) -> Shapes:
    family, hidden = config["model_type"], config["hidden_size"]
    count = config["num_experts"]
    inner: int = config.get("moe_intermediate_size") or config["intermediate_size"]
    stacks = {"gate_up_proj": [count, 2 * inner, hidden], "down_proj": [count, hidden, inner]}
    if family == "gemma4_text":
        router = {"proj.weight": [count, hidden], "scale": [hidden], "per_expert_scale": [count]}
        norms = [
            "pre_feedforward_layernorm_2",
            "post_feedforward_layernorm_1",
            "post_feedforward_layernorm_2",
        ]
        return under("experts", stacks) | under("router", router) | {f"{n}.weight": [hidden] for n in norms}
    if family == "gpt_oss":
        biases = {f"{name}_bias": shape[:2] for name, shape in stacks.items()}
        stacks = {name: [count, inputs, outputs] for name, (_, outputs, inputs) in stacks.items()}
        router = {"weight": [count, hidden], "bias": [count]}
        return under("mlp.experts", stacks | biases) | under("mlp.router", router)
    shapes = {"gate.weight": [count, hidden]}
    if family == "qwen3_5_moe_text":
        shapes |= under("experts", stacks) | {"shared_expert_gate.weight": [1, hidden]}
        return under(
            "mlp", shapes | under("shared_expert", mlp(hidden, config["shared_expert_intermediate_size"]))
        )
    for expert in range(count):
        own = mlp(hidden, inner, ("w1", "w3", "w2")) if family == "mixtral" else mlp(hidden, inner)
        shapes |= under(f"experts.{expert}", own)
    return under("block_sparse_moe" if family == "mixtral" else "mlp", shapes)


def feed_forward(config: Json, block: int) -> Shapes:
    family, hidden, inner = config["model_type"], config["hidden_size"], config["intermediate_size"]
    if family == "lfm2":
        return under("feed_forward", mlp(hidden, inner, ("w1", "w3", "w2")))
    if family == "phi3":
        return under("mlp", {"gate_up_proj.weight": [2 * inner, hidden], "down_proj.weight": [hidden, inner]})
    first_borrower = config["num_hidden_layers"] - config.get("num_kv_shared_layers", 0)
    is_wide = config.get("use_double_wide_mlp") and block >= first_borrower
    dense = under("mlp", mlp(hidden, 2 * inner if is_wide else inner))
    if config.get("mlp_bias"):
        dense |= {name.replace("weight", "bias"): shape[:1] for name, shape in dense.items()}
    if "num_experts" not in config:
        return dense
    return experts(config) | (dense if family == "gemma4_text" else {})


def shapes_of(config: Json) -> Shapes:
    family = config["model_type"]
    if family == "gpt2":
        return gpt2_shapes(config)
    hidden, blocks, vocabulary = config["hidden_size"], config["num_hidden_layers"], config["vocab_size"]
    norms = ["input", "post_attention"] + ["pre_feedforward", "post_feedforward"] * ("gemma" in family)
    norms = ["operator_norm", "ffn_norm"] if family == "lfm2" else [f"{name}_layernorm" for name in norms]
    in_every_block = {f"{name}.weight": [hidden] for name in norms}
    outer = {"embed_tokens": [vocabulary, hidden], "embedding_norm" if family == "lfm2" else "norm": [hidden]}
    if family == "gemma4_text":
        in_every_block["layer_scalar"] = [1]
    if width := config.get("hidden_size_per_layer_input"):
        in_every_block["per_layer_input_gate.weight"] = [width, hidden]
        in_every_block["per_layer_projection.weight"] = [hidden, width]
        in_every_block["post_per_layer_input_norm.weight"] = [hidden]
        outer["embed_tokens_per_layer"] = [vocabulary, blocks * width]
        outer["per_layer_model_projection"] = [blocks * width, hidden]
        outer["per_layer_projection_norm"] = [width]
    shapes: Shapes = {}
    for block in range(blocks):
        own = mixer(config, block) | feed_forward(config, block) | in_every_block
        shapes |= under(f"model.layers.{block}", own)
    shapes |= {f"model.{name}.weight": shape for name, shape in outer.items()}
    return shapes if config["tie_word_embeddings"] else shapes | {"lm_head.weight": [vocabulary, hidden]}
