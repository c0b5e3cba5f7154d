"""Base models as transformers and bitsandbytes load them, without their avoidable rounding."""

import copy
from typing import Any

import bitsandbytes as bnb
import torch
import transformers as hf

# `peft` quantizes only the blocks.
CLASSIFIER_MODULES = ["pooler", "pre_classifier", "classifier", "score"]


def use_nearest_codes() -> None:
    """Make double quantization exact: bitsandbytes' coder misses the nearest code once in a thousand."""
    approximate = bnb.functional.quantize_blockwise

    def exact(values: torch.Tensor, *args: Any, **options: Any) -> tuple[torch.Tensor, Any]:
        codes, state = approximate(values, *args, **options)
        scaled = values.flatten().float() / state.absmax.repeat_interleave(state.blocksize)[: values.numel()]
        nearest = torch.bucketize(scaled, (state.code[1:] + state.code[:-1]) / 2)
        return nearest.to(torch.uint8).reshape(codes.shape), state

    bnb.functional.quantize_blockwise = exact


def through_nf4(weight: torch.Tensor) -> torch.Tensor:
    """Flat: on some CPUs, bitsandbytes expands a matrix wrongly if its blocks cross its rows."""
    packed = bnb.functional.quantize_4bit(weight.flatten(), quant_type="nf4", compress_statistics=True)
    return bnb.functional.dequantize_4bit(*packed).reshape(weight.shape)


def load_base(
    name: str,
    quant: str = "none",
    *,
    double_quant: bool = True,
    dtype: torch.dtype = torch.float32,
    device: str = "cpu",
    classifies: bool = False,
    **options: Any,
) -> Any:
    if quant not in ("none", "nf4", "fp4", "int8"):
        raise ValueError(f"model.quant is {quant!r}; use nf4, fp4, int8 or none")
    if quant != "none":
        options["quantization_config"] = hf.BitsAndBytesConfig(
            load_in_8bit=quant == "int8",
            load_in_4bit=quant != "int8",
            bnb_4bit_quant_type="fp4" if quant == "fp4" else "nf4",
            bnb_4bit_use_double_quant=double_quant,
            bnb_4bit_compute_dtype=dtype,
            llm_int8_skip_modules=CLASSIFIER_MODULES if classifies else None,
        )
    kind = hf.AutoModelForSequenceClassification if classifies else hf.AutoModelForCausalLM
    model = kind.from_pretrained(name, dtype=dtype, device_map=device, **options)
    for module in model.modules():
        if isinstance(module, bnb.nn.Linear4bit) and dtype == torch.float32:
            # In eval mode, CPUs with AVX-512 BF16 would otherwise compute in bf16.
            module.support_avx512bf16_for_cpu = False
    return model


def expanded(model: Any) -> dict[str, torch.Tensor]:
    """Each quantized layer's weight as [outputs, inputs] in f32, from its codes and scales."""
    weights = {}
    for name, module in model.named_modules():
        if isinstance(module, bnb.nn.Linear4bit):
            state = copy.copy(module.weight.quant_state)
            shape, state.shape, state.dtype = state.shape, torch.Size([state.shape.numel()]), torch.float32
            codes = module.weight.data.view(torch.uint8)
            weights[name] = bnb.functional.dequantize_4bit(codes, state).reshape(shape)
        elif isinstance(module, bnb.nn.Linear8bitLt):
            weights[name] = bnb.functional.int8_vectorwise_dequant(module.weight.data, module.weight.SCB)
    return weights
