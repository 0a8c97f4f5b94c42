"""A mock of the parts of ComfyUI that the node uses: the model patcher, a sampler and the attention override."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

from attnproc.integrations import comfyui
from tests.reference import randn

NUM_HEADS, INNER_DIM, TEXT_LENGTH, GRID = 2, 32, 9, (4, 8, 8)
LATENT_SHAPE = (1, INNER_DIM // 4, 4, 16, 16)
OVERRIDE = "optimized_attention_override"
WORKFLOWS = sorted(Path(comfyui.__file__).with_name("example_workflows").glob("*.json"))
# The start of a script that hides the installed packages, so that attnproc can be found only in a bundle.
WITHOUT_PACKAGES = """
import sys

class HidingFinder:
    def __init__(self, finder):
        self.finder = finder

    def __getattr__(self, name):
        return getattr(self.finder, name)

    def find_spec(self, name, *args):
        return None if name in ("attnproc", "diffusers", "accelerate") else self.finder.find_spec(name, *args)

sys.meta_path[:] = map(HidingFinder, sys.meta_path)
"""


def stock_attention(
    q, k, v, heads, mask=None, attn_precision=None, skip_reshape=False, skip_output_reshape=False, **kwargs
):
    if not skip_reshape:
        q, k, v = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, None if mask is None else mask[:, None])
    return out if skip_output_reshape else out.transpose(1, 2).flatten(2)


class Container:
    def __init__(self, tensor):
        self.tensors = [tensor]

    def peek(self):
        return self.tensors[0]

    def take(self):
        return self.tensors.pop()


def wrap_attention(kernel):
    """Mimic `wrap_attn`: an override wins and is not given `preferred_attention`. The node reads these local names."""

    def wrapper(*args, preferred_attention=None, **kwargs):
        has_containers, is_outermost = isinstance(args[0], Container), "_inside_attn_wrapper" not in kwargs
        override = kwargs["transformer_options"].get(OVERRIDE) if is_outermost else None
        kwargs["_inside_attn_wrapper"] = True
        if override is None and preferred_attention is not None:
            return preferred_attention.function(*args, **kwargs)
        if has_containers and hasattr(override or wrapper, "container_function"):
            return (override or wrapper).container_function(*args, **kwargs)
        args = (*(x.take() if has_containers else x for x in args[:3]), *args[3:])
        return kernel(*args, **kwargs) if override is None else override(kernel, *args, **kwargs)

    return wrapper


attention = wrap_attention(stock_attention)


class WanModel(nn.Module):
    """Text enters by cross-attention. `extra` holds further keyword arguments for each self-attention call."""

    patch_size, dim, blocks = (1, 2, 2), INNER_DIM, range(3)

    def __init__(self, pack=lambda x: x, **extra):
        super().__init__()
        self.pack, self.extra = pack, extra

    def forward(self, x, text, options, **inputs):
        tokens = F.pixel_unshuffle(x.transpose(1, 2), 2).movedim(2, 4)
        out = self.forward_orig(tokens.flatten(1, 3), text, options, **inputs).view(tokens.shape)
        return F.pixel_shuffle(out.movedim(4, 2), 2).transpose(1, 2)

    def forward_orig(self, x, text, options):
        for index in range(3):
            options.update(grid_sizes=GRID, total_blocks=3, block_type="double", block_index=index)
            x = x + attention(
                *map(self.pack, (x, x.flip(2), x)), heads=NUM_HEADS, transformer_options=options, **self.extra
            )
            x = x + attention(x, text, text, heads=NUM_HEADS, transformer_options=options)
        return x


class HunyuanVideo(WanModel):
    """Text first attends to itself, and then precedes the target tokens with its padding masked."""

    blocks, double_blocks, single_blocks = None, range(2), range(1)

    def forward_orig(self, x, text, options):
        text = attention(text, text, text, NUM_HEADS, transformer_options=options)
        x = torch.cat([text, x], 1).unflatten(2, (NUM_HEADS, -1)).transpose(1, 2)
        mask = torch.zeros(1, 1, x.shape[2]).index_fill(2, torch.tensor([TEXT_LENGTH - 1]), torch.finfo().min)
        for kind, index in (("double", 0), ("double", 1), ("single", 0)):
            options.update(total_blocks=2 if kind == "double" else 1, block_type=kind, block_index=index)
            shapes = {"skip_reshape": True, "skip_output_reshape": True}
            x = x + attention(x, x.flip(3), x, NUM_HEADS, mask=mask, transformer_options=options, **shapes)
        return x.transpose(1, 2).flatten(2)[:, TEXT_LENGTH:]


class QwenImage21Transformer2DModel(WanModel):
    """Text, references and target attend in separate calls, each to itself and to all preceding tokens."""

    blocks, transformer_blocks = None, range(3)

    def forward_orig(self, x, text, options, ref_latents):
        references = [F.pixel_unshuffle(r.transpose(1, 2), 2).movedim(2, 4).flatten(1, 3) for r in ref_latents]
        parts = [text, *references, x]
        for index in range(3):
            options.update(block_type="single", block_index=index)
            keys = (torch.cat(parts[: n + 1], 1) for n in range(len(parts)))
            parts = [
                q + attention(q, k.flip(2), k, NUM_HEADS, transformer_options=options)
                for q, k in zip(parts, keys, strict=True)
            ]
        self.non_target_outputs = parts[:-1]
        return parts[-1]


class Patcher:
    def __init__(self, network):
        self.network, self.model_options, self.wrappers = network, {"transformer_options": {}}, {}

    def clone(self):
        clone = Patcher(self.network)
        clone.model_options["transformer_options"] |= self.model_options["transformer_options"]
        clone.wrappers = copy.copy(self.wrappers)
        return clone

    def get_model_object(self, name):
        return {"diffusion_model": self.network, "model_sampling": SimpleNamespace(percent_to_sigma=percent_to_sigma)}[
            name
        ]

    def add_wrapper_with_key(self, kind, key, wrapper):
        self.wrappers[kind, key] = (*self.wrappers.get((kind, key), ()), wrapper)

    def remove_wrappers_with_key(self, kind, key):
        self.wrappers.pop((kind, key), None)

    def apply_wrappers(self, kind, function):
        wrappers = [x for (wrapper_kind, _), group in self.wrappers.items() if wrapper_kind == kind for x in group]
        return functools.reduce(lambda inner, wrapper: functools.partial(wrapper, inner), reversed(wrappers), function)


def percent_to_sigma(fraction, shift=3.0):
    return shift * (1 - fraction) / (1 + (shift - 1) * (1 - fraction))


def run_sampler(patcher, steps=5, text=TEXT_LENGTH, part=slice(None), threads=False, **inputs):
    """Return the latent after each step. `text` is one text length or one per guidance branch. `part` slices sigmas."""
    lengths = [text] if isinstance(text, int) else text
    texts = [randn(1, length, INNER_DIM, dtype=torch.float32, seed=1) for length in lengths]

    def apply_model(x, sigma, concat, text, control, options, **inputs):
        return x - sigma * patcher.network(x, text, options, **inputs) / 4

    forward = torch.no_grad()(patcher.apply_wrappers("apply_model", apply_model))

    def sample_euler(guider, sigmas, extra):
        latents = [randn(*LATENT_SHAPE, dtype=torch.float32)]
        with ThreadPoolExecutor(len(texts)) as pool:
            for sigma, next_sigma in zip(sigmas[:-1, None], sigmas[1:], strict=True):

                def run_branch(text, x=latents[-1], sigma=sigma):
                    options = {**extra["model_options"]["transformer_options"], "sigmas": sigma}
                    return forward(x, sigma, None, text, None, options, **inputs)

                denoised = sum((pool.map if threads else map)(run_branch, texts)) / len(texts)
                latents.append(denoised + (latents[-1] - denoised) * next_sigma / sigma)
        return latents[1:]

    extra, sigmas = (
        {"model_options": patcher.clone().model_options},
        percent_to_sigma(torch.linspace(0, 1, steps + 1))[part],
    )
    with torch.inference_mode():
        return patcher.apply_wrappers("sampler_sample", sample_euler)(
            SimpleNamespace(model_patcher=patcher), sigmas, extra
        )
