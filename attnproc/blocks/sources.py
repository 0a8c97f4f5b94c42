"""Recognizes the functions of diffusers, peft and torch that fused blocks reimplement, by digests of their source."""

import functools
import hashlib
import inspect
import re
from types import FunctionType
from typing import Any

KNOWN_SOURCES = {
    "AdaLayerNormZero": "284cc8f433f9",
    "AdaLayerNormZeroSingle": "341a48aa6728",
    "Attention": "71d09f69a412",
    "FP32LayerNorm": "e14dacb29b9e",
    "FeedForward": "a6b5b1db8686",
    "Flux2Attention": "91cba38c1943 67bacd3b43b2",
    "Flux2AttnProcessor": "75ba13a8beba 41ac2dec3919 c5d2cdfe7735",
    "Flux2FeedForward": "e5b9c52ff9f0",
    "Flux2ParallelSelfAttention": "8cf69dd2b117",
    "Flux2ParallelSelfAttnProcessor": "396ee7f637ca bcb962ae149e",
    "Flux2SingleTransformerBlock": "b63bb679c818",
    "Flux2SwiGLU": "5fb099527726",
    "Flux2TransformerBlock": "9deead1d1cfd",
    "FluxAttention": "449b8ea06e19 bed45f6f4cec",
    "FluxAttnProcessor": "419011db8a42 23804ba18eba 8914084ce9ff",
    "FluxSingleTransformerBlock": "3a1d89c8e16a",
    "FluxTransformerBlock": "76968830afcf",
    "GELU": "818f286f74dc 347c207d9f0c a4e153ef1605",
    "HunyuanVideo15AttnProcessor2_0": "4b5022411bb8 1ce99d83c240",
    "HunyuanVideo15TransformerBlock": "be83beec4829",
    "LoraLinear": "f8302b781414 c3a61ece9806",
    "MiniMaxH3Attention": "67d2d192828b",
    "MiniMaxH3AttnProcessor": "beb4d6ab3820 9832760d290d",
    "MiniMaxH3TransformerBlock": "ca4077e71c6a",
    "QwenDoubleStreamAttnProcessor2_0": "ec04c5befa8c 0ac5b23a910c 4d629d452511 5e4bc600b7c3",
    "QwenImage21Attention": "0a9129376dd0",
    "QwenImage21AttnProcessor": "815d2a13e606 ddc37b53e33f",
    "QwenImage21SwiGLUFeedForward": "6eb95656b748",
    "QwenImage21TransformerBlock": "b829ecc99688",
    "QwenImageTransformerBlock": "2e634bfb15ad",
    "RMSNorm": "97c9a04cf408 4a60ce09dd3c",
    "SwiGLU": "9c06bb7518bc 1e4204d47ed4",
    "WanAttention": "f7adc893e1ea",
    "WanAttnProcessor": "dc33b81d60b8",
    "WanTransformerBlock": "6a2e1819dc7e",
    "WanVACETransformerBlock": "d1dddb3077a3 c6fafdaf8fa0",
    "ZImageFeedForward": "a44ecebc16e5 9a66411ef180",
    "ZImageTransformerBlock": "d367c1a0efc8 31bfb8644802",
    "ZSingleStreamAttnProcessor": "2e55973f909a 473f89f86685",
}
"""The digests of each known `forward`, or `__call__` of a processor: of diffusers 0.40 to 0.44 and peft 0.17 to 0.22.

A copy of a class in another module matches too. When a release changes one, compare the two versions, update the
fused forward if needed, and add the digest that tests/blocks/test_sources.py prints.
"""
_NAMES_BY_DIGEST = {digest: name for name, digests in KNOWN_SOURCES.items() for digest in digests.split()}
_UNRELATED_FUNCTIONS = {"deprecate", "dispatch_attention_fn", "get_parameter_dtype", "is_torch_npu_available"}
_DOCSTRINGS_AND_COMMENTS = re.compile(r'r?""".*?"""|#[^\n]*', re.DOTALL)


def identify_method(cls: type, method_name: str = "forward") -> str | None:
    """Return the name of a class's method in `KNOWN_SOURCES`, "torch.<class>" for one of torch.nn's, or None."""
    return _identify_function(getattr(cls, method_name, None), cls)


@functools.lru_cache(maxsize=1024)
def _identify_function(function: Any, cls: type) -> str | None:
    """Return the known name of `function`, a method of `cls`, or None if its source is unknown."""
    if not isinstance(function, FunctionType):
        return None
    # Unlike `__module__`, the globals tell a replacement made with functools.wraps from the original.
    if function.__globals__.get("__name__", "").startswith("torch.nn.modules."):
        return f"torch.{function.__qualname__.partition('.')[0]}"
    return _NAMES_BY_DIGEST.get(compute_digest(function, cls))


def compute_digest(function: FunctionType, cls: type) -> str:
    """Hash the source of a method of `cls`, with the global functions and helper methods that it calls.

    Comments, docstrings and blank lines do not count. The digest is empty if some source is unavailable.
    """
    functions, lines = [function], []
    for current in functions:
        try:
            lines += _DOCSTRINGS_AND_COMMENTS.sub("", inspect.getsource(current.__code__)).splitlines()
        except OSError:
            return ""
        for name in current.__code__.co_names:
            is_helper_method = name in ("gelu", "_modulate", "_forward_silu_gating")
            helper = getattr(cls, name, None) if is_helper_method else current.__globals__.get(name)
            if isinstance(helper, FunctionType) and helper not in functions and name not in _UNRELATED_FUNCTIONS:
                functions.append(helper)
    return hashlib.sha256("\n".join(line.rstrip() for line in lines if line.strip()).encode()).hexdigest()[:12]


def clear_cache() -> None:
    """Make the next calls read the sources again, so that they see helper functions that were replaced since."""
    _identify_function.cache_clear()
