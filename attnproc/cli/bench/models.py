"""Builds diffusers transformers with random weights, and benchmark candidates that time one of their blocks."""

import copy
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import attnproc
from attnproc.cli.bench.accuracy import compute_relative_error
from attnproc.cli.bench.shapes import BenchmarkShape, get_compute_dtype, make_random_tensor
from attnproc.cli.bench.timing import BenchmarkCandidate, ResultRow, TimedCall
from attnproc.internals.diffusers import get_fp32_module_names
from attnproc.processors.tracker import Tracker

TEXT_SEQ_LEN = 512
CAPTION = "Random weights; error: relative L2 against the stock output, which a sparse row is not expected to match."


@dataclass(frozen=True)
class BlockFixture:
    """A transformer with one block, the keyword arguments of its forward, and the name of the submodule to time."""

    family: str
    model: nn.Module
    inputs: dict[str, Any]
    module_name: str

    @functools.cached_property
    def stock_call(self) -> tuple[tuple, dict[str, Any], Tensor]:
        """The args, kwargs and subsampled output of the timed submodule in a forward of the unmodified model."""
        calls = []

        def record_call(_: nn.Module, args: tuple, kwargs: dict[str, Any], out: Any) -> None:
            """Forward hook: store the submodule's arguments and its subsampled output."""
            calls.append((args, kwargs, _subsample_output(out)))

        with self.model.get_submodule(self.module_name).register_forward_hook(record_call, with_kwargs=True):
            self.model(**self.inputs)
        return calls[0]

    def make_candidate(
        self, name: str, processor: Any = None, is_compiled: bool = False, compare_with: str | None = None
    ) -> BenchmarkCandidate:
        """Return a candidate that calls the timed submodule in a copy of the model that shares its weights.

        Args:
            name: The row name.
            processor: The attention processor to apply, or None for stock attention.
            is_compiled: Whether to compile the block with `compile_repeated_blocks`.
            compare_with: The name of a row to compute a speed-up against, besides the baseline.
        """
        model = copy_with_shared_weights(self.model)
        retained_bytes = 0

        def build() -> TimedCall:
            """Apply `processor` and compilation to the copy of the model, and return the submodule call to time."""
            nonlocal retained_bytes
            args, kwargs, _ = self.stock_call
            if processor is not None:
                attnproc.apply(model, processor)
            if is_compiled:
                model.compile_repeated_blocks(fullgraph=True, dynamic=False)
            call_module = functools.partial(model.get_submodule(self.module_name), *args, **kwargs)
            if (tracker := Tracker.find_existing(model)) is None:
                return call_module
            bytes_before = _get_allocated_bytes(model.device)
            model(**self.inputs)
            retained_bytes = _get_allocated_bytes(model.device) - bytes_before

            def call_in_forward_context() -> Any:
                """Call the submodule with the layout and step that the model's last forward recorded."""
                with tracker.use_forward(tracker.latest_forward):
                    return call_module()

            return call_in_forward_context

        def check_output(row: ResultRow, out: Any) -> None:
            """Store in `row` the error against the stock output, and the density and backend of the layer."""
            row.error = compute_relative_error(_subsample_output(out), self.stock_call[2])
            if processor is not None:
                layer = next(x for name, x in attnproc.report(model).items() if name.startswith(self.module_name))
                row.density, row.note = layer.density or 1.0, f"{layer.backend} {layer.precision}"
                if isinstance(processor, attnproc.SparseProcessor) and layer.reason:
                    row.note += f", {layer.reason}"
                if layer.sparse_calls and retained_bytes > 0 and not is_compiled:
                    row.note += f", retains {retained_bytes / 1e6:.1f} MB between calls"

        return BenchmarkCandidate(name, build, check_output, compare_with)


def copy_with_shared_weights(model: nn.Module) -> Any:
    """Return a deep copy of `model` that shares its parameters and buffers."""
    return copy.deepcopy(model, {id(x): x for x in (*model.parameters(), *model.buffers())})


def build_wan_transformer(
    shape: BenchmarkShape, device: torch.device, num_layers: int, num_channels: int = 16
) -> nn.Module:
    """Build Wan's transformer with random weights, for latents of `num_channels`."""
    from diffusers import WanTransformer3DModel

    with device:
        model = WanTransformer3DModel(
            num_layers=num_layers,
            in_channels=num_channels,
            out_channels=num_channels,
            num_attention_heads=shape.num_heads,
            attention_head_dim=shape.head_dim,
            ffn_dim=shape.ffn_dim or 4 * shape.num_heads * shape.head_dim,
        )
    return _cast_like_from_pretrained(model, device)


def build_wan_fixture(shape: BenchmarkShape, device: torch.device, module_name: str = "blocks.0") -> BlockFixture:
    """Build a one-block Wan transformer with random weights and inputs, in which `module_name` is timed."""
    model, (num_frames, num_rows, num_columns) = build_wan_transformer(shape, device, 1), shape.grid
    inputs = {
        "hidden_states": make_random_tensor(device, shape.batch_size, 16, num_frames, 2 * num_rows, 2 * num_columns),
        "encoder_hidden_states": make_random_tensor(device, shape.batch_size, TEXT_SEQ_LEN, 4096),
        "timestep": torch.full((shape.batch_size,), 500.0, device=device),
    }
    return BlockFixture("Wan", model, inputs, module_name)


def build_flux_transformer(shape: BenchmarkShape, device: torch.device, num_layers: int, num_single_layers: int) -> Any:
    """Build Flux's transformer with random weights, with `num_layers` dual-stream blocks before the single-stream."""
    from diffusers import FluxTransformer2DModel

    with _use_device_and_compute_dtype(device):
        return FluxTransformer2DModel(
            num_layers=num_layers,
            num_single_layers=num_single_layers,
            num_attention_heads=shape.num_heads,
            attention_head_dim=shape.head_dim,
            axes_dims_rope=_split_rope_dims(shape.head_dim, 56),
        ).eval()


def build_flux_fixture(shape: BenchmarkShape, device: torch.device) -> BlockFixture:
    """Build a Flux transformer with one dual-stream block, with random weights and inputs."""
    model, text_seq_len = build_flux_transformer(shape, device, 1, 0), shape.text_seq_len or TEXT_SEQ_LEN
    positions = torch.cartesian_prod(*(torch.arange(n, device=device) for n in shape.grid)).float()
    inputs = {
        "hidden_states": make_random_tensor(device, shape.batch_size, len(positions), 64),
        "encoder_hidden_states": make_random_tensor(device, shape.batch_size, text_seq_len, 4096),
        "pooled_projections": make_random_tensor(device, shape.batch_size, 768),
        "timestep": torch.full((shape.batch_size,), 0.5, device=device),
        "img_ids": positions,
        "txt_ids": positions.new_zeros(text_seq_len, 3),
    }
    return BlockFixture("Flux", model, inputs, "transformer_blocks.0")


def build_qwen_transformer(shape: BenchmarkShape, device: torch.device, num_layers: int) -> Any:
    """Build the transformer of Qwen-Image-Edit-2511 with random weights."""
    from diffusers import QwenImageTransformer2DModel

    with _use_device_and_compute_dtype(device):
        return QwenImageTransformer2DModel(
            num_layers=num_layers,
            num_attention_heads=shape.num_heads,
            attention_head_dim=shape.head_dim,
            axes_dims_rope=_split_rope_dims(shape.head_dim, 56),
            zero_cond_t=True,
        ).eval()


def build_qwen_edit_fixture(shape: BenchmarkShape, device: torch.device) -> BlockFixture:
    """Build a one-block Qwen-Image-Edit transformer with random weights and inputs, references included."""
    inputs = {
        "hidden_states": make_random_tensor(device, shape.batch_size, shape.seq_len - shape.text_seq_len, 64),
        "encoder_hidden_states": make_random_tensor(device, shape.batch_size, shape.text_seq_len or TEXT_SEQ_LEN, 3584),
        "timestep": torch.full((shape.batch_size,), 0.5, device=device),
        "img_shapes": [[shape.grid] * (1 + shape.num_references)] * shape.batch_size,
    }
    return BlockFixture("Qwen-Image-Edit", build_qwen_transformer(shape, device, 1), inputs, "transformer_blocks.0")


def build_z_image_transformer(shape: BenchmarkShape, device: torch.device, num_layers: int) -> Any:
    """Build Z-Image's transformer with random weights. `num_layers` excludes its four refiner blocks."""
    from diffusers import ZImageTransformer2DModel

    with _use_device_and_compute_dtype(device):
        return ZImageTransformer2DModel(
            n_layers=num_layers,
            dim=shape.num_heads * shape.head_dim,
            n_heads=shape.num_heads,
            n_kv_heads=shape.num_heads,
            axes_dims=_split_rope_dims(shape.head_dim, 48),
            axes_lens=(1536, 512, 512),
        ).eval()


def build_block_fixture(shape: BenchmarkShape, device: torch.device) -> BlockFixture:
    """Build a block of Qwen-Image-Edit if `shape` has references, of Flux for other images, and of Wan for a video."""
    if shape.num_references:
        return build_qwen_edit_fixture(shape, device)
    return build_flux_fixture(shape, device) if shape.grid[0] == 1 else build_wan_fixture(shape, device)


def _split_rope_dims(head_dim: int, released_spatial_dim: int) -> tuple[int, int, int]:
    """Split `head_dim` into RoPE channels for frames, rows and columns, in the released model's proportions.

    `released_spatial_dim` is the number of channels for one spatial axis in the released model, whose head dim is 128.
    """
    spatial_dim = head_dim * released_spatial_dim // 256 * 2
    return head_dim - 2 * spatial_dim, spatial_dim, spatial_dim


@contextmanager
def _use_device_and_compute_dtype(device: torch.device) -> Iterator[None]:
    """Create tensors on `device` in its compute dtype, because Qwen-Image's weights would fill an 80 GB GPU in fp32."""
    original_dtype = torch.get_default_dtype()
    torch.set_default_dtype(get_compute_dtype(device))
    try:
        with device:
            yield
    finally:
        torch.set_default_dtype(original_dtype)


def _cast_like_from_pretrained(model: Any, device: torch.device) -> nn.Module:
    """Cast the weights to the compute dtype, except those in `_keep_in_fp32_modules`, and set eval mode."""
    for name, weight in model.named_parameters():
        if not set(name.split(".")) & set(get_fp32_module_names(model)):
            weight.data = weight.data.to(get_compute_dtype(device))
    return model.eval()


def _get_allocated_bytes(device: torch.device) -> int:
    """Return the bytes that PyTorch has allocated on a CUDA `device`, or 0 on any other device."""
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0


def _subsample_output(out: Any) -> Tensor:
    """Return a float32 copy of about 256 evenly spaced tokens of a block's output (of a tuple, its last element)."""
    hidden_states = out[-1] if isinstance(out, tuple) else out
    return hidden_states[:, :: max(hidden_states.shape[1] // 256, 1)].to(torch.float32, copy=True)
