"""The `training` suite: attention's forward and backward passes, and a whole LoRA training step of Wan."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import attnproc
from attnproc import masks
from attnproc.call import Call
from attnproc.cli.bench import candidates, cudnn_frontend, models
from attnproc.cli.bench.kernels import add_random_block_mask
from attnproc.cli.bench.shapes import BenchmarkShape, make_random_qkv, make_random_tensor
from attnproc.cli.bench.timing import (
    BenchmarkCandidate,
    ResultRow,
    ResultTable,
    TimedCall,
    TimingConfig,
    benchmark_candidates,
)

MASK_GENERATORS: dict[str, Any] = {"sla 0.9": masks.SLA(0.9), "cluster 0.9": masks.Cluster(0.9), "svg": masks.SVG()}
# The processor factory for each row of the LoRA table. None means stock attention.
LORA_STEP_PROCESSORS: dict[str, Callable[..., Any] | None] = {
    "step stock": None,
    "step cluster": attnproc.SparseClusterProcessor,
    "step sla 0.9": functools.partial(attnproc.SparseSLAProcessor, sparsity=0.9),
}
LORA_RANK = 32


def run_suite(shape: BenchmarkShape, config: TimingConfig) -> Iterator[ResultTable]:
    """Yield a table of attention forward and backward passes, and a table of LoRA training steps."""
    with torch.enable_grad():
        results = [_benchmark_attention(shape, config), _benchmark_lora_step(shape, config)]
    yield from results


def _benchmark_attention(shape: BenchmarkShape, config: TimingConfig) -> ResultTable:
    """Time a forward and a backward pass of each method, and of each kernel on random masks."""
    q, k, v = (x.requires_grad_() for x in make_random_qkv(shape, config.device))
    call, grad_out = Call(q=q, k=k, v=v, scale=shape.head_dim**-0.5), torch.randn_like(q)
    dense = candidates.make_dense_baseline(call)

    def make_method_candidate(name: str, generator: Any) -> BenchmarkCandidate:
        """Return a candidate that times planning with `generator`, the sparse forward and its backward."""

        def forward() -> Any:
            """Compute a plan, and return the output of sparse attention with it."""
            return attnproc.sparse_attention(q, k, v, generator.plan(q, k, v, shape.layout), precision="auto")

        def check_gradients(row: ResultRow, grads: tuple[Tensor, ...]) -> None:
            """Store the error of `grads`, the plan's density and the selected backend in `row`."""
            sparse_call = replace(call, plan=(plan := generator.plan(q, k, v, shape.layout)))
            row.density, row.note = (
                plan.density,
                candidates.describe_selected_backend(sparse_call, "auto", "auto") or "",
            )
            row.error = _compute_gradient_error(sparse_call, grads, grad_out)

        return BenchmarkCandidate(name, lambda: _add_backward(forward, call, grad_out), check_gradients)

    entries = [BenchmarkCandidate(dense.name, lambda: _add_backward(dense.build(), call, grad_out))]
    entries += [make_method_candidate(*item) for item in MASK_GENERATORS.items()]
    for density in config.densities:
        if density < 1:
            entries += _list_kernel_candidates(f"{100 * density:g}%", add_random_block_mask(call, density), grad_out)
    caption = (
        "Gaussian inputs. A method generates a new mask in every call, and rows with the same percentage share a "
        "random mask; error: the largest relative L2 of the last head's q, k and v gradients, against the PyTorch "
        "reference in fp32 under the same mask."
    )
    rows = benchmark_candidates(entries, config, candidates.count_input_bytes(call))
    return ResultTable(f"Forward and backward, {shape}", caption, rows)


def _list_kernel_candidates(label: str, call: Call, grad_out: Tensor) -> Iterator[BenchmarkCandidate]:
    """Yield forward-and-backward candidates on the mask of `call`: cuDNN Frontend if available, then attnproc."""
    assert call.plan is not None
    density = call.plan.density

    def check_gradients(row: ResultRow, grads: tuple[Tensor, ...], note: str = "") -> None:
        """Store the error of `grads`, the density and `note` in `row`."""
        row.error, row.density, row.note = _compute_gradient_error(call, grads, grad_out), density, note

    def make_attnproc_candidate(precision: str) -> BenchmarkCandidate:
        """Return a candidate for attnproc's forward and backward at `precision`, compared with cuDNN Frontend."""
        forward = candidates.make_attnproc_candidate(f"{label} attnproc {precision}", call, "auto", precision)
        note = candidates.describe_selected_backend(call, "auto", precision) or ""
        return BenchmarkCandidate(
            forward.name,
            lambda: _add_backward(forward.build(), call, grad_out),
            functools.partial(check_gradients, note=note),
            compare_with=f"{label} cudnn-fe",
        )

    if cudnn_frontend.is_available(call.q.device) and call.q.shape[3] == cudnn_frontend.HEAD_DIM:
        for name, block_size in cudnn_frontend.BLOCK_SIZES.items():
            build = functools.partial(cudnn_frontend.build_forward_backward, call, block_size, grad_out)
            yield BenchmarkCandidate(f"{label} {name}", build, check_gradients)
    yield from map(make_attnproc_candidate, ("full", "auto"))


def _add_backward(forward: TimedCall, call: Call, grad_out: Tensor) -> TimedCall:
    """Return a call that runs `forward` and returns the gradients of the q, k and v in `call`."""
    return lambda: torch.autograd.grad(forward(), (call.q, call.k, call.v), grad_out)


def _compute_gradient_error(call: Call, grads: tuple[Tensor, ...], grad_out: Tensor) -> float:
    """Return the largest relative L2 error of the q, k and v `grads` in the last head, against PyTorch in fp32."""
    assert call.plan is not None
    last_head: dict[str, Any] = {name: x[:, -1:] for name, x in vars(call.plan).items() if isinstance(x, Tensor)}
    q, k, v = (x.detach()[:, :, -1:].float().requires_grad_() for x in (call.q, call.k, call.v))
    out: Any = attnproc.sparse_attention(q, k, v, replace(call.plan, **last_head, trusted=True), backend="torch")
    expected = torch.autograd.grad(out, (q, k, v), grad_out[:, :, -1:].float())
    errors = [(x[:, :, -1:] - y).norm() / y.norm() for x, y in zip(grads, expected, strict=True)]
    return torch.stack(errors).max().item()


def _benchmark_lora_step(shape: BenchmarkShape, config: TimingConfig) -> ResultTable:
    """Time one LoRA training step of Wan under each of `LORA_STEP_PROCESSORS`. Without peft the table is empty."""
    title = f"LoRA step of Wan, {shape.num_layers} layers, {shape}"
    caption = (
        f"Random weights; rank {LORA_RANK} on every attention projection; compiled blocks, gradient checkpointing, "
        "autocast and AdamW. The first layer stays dense. It requires peft."
    )
    if not any(map(config.is_selected, LORA_STEP_PROCESSORS)) or importlib.util.find_spec("peft") is None:
        return ResultTable(title, caption, [])
    from peft import LoraConfig

    torch.compiler.reset()  # Earlier shapes must not count towards Dynamo's recompile limit.
    device, (num_frames, num_rows, num_columns) = config.device, shape.grid
    base_model = models.build_wan_transformer(shape, device, shape.num_layers).requires_grad_(False).train()
    latents, target = make_random_tensor(device, 2, shape.batch_size, 16, num_frames, 2 * num_rows, 2 * num_columns)
    prompt_embeds = make_random_tensor(device, shape.batch_size, models.TEXT_SEQ_LEN, 4096)

    def make_candidate(name: str, make_processor: Callable[..., Any] | None) -> BenchmarkCandidate:
        """Return a candidate for one training step under `make_processor`, or with stock attention if it is None."""
        model = models.copy_with_shared_weights(base_model)

        def build() -> TimedCall:
            """Add the LoRA, processor, checkpointing and compilation to the model, and return the step to time."""
            model.add_adapter(LoraConfig(r=LORA_RANK, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
            trainable_weights = [x for x in model.parameters() if x.requires_grad]
            for weight in trainable_weights:
                weight.data = weight.data.float()
            if make_processor is not None:
                attnproc.apply(model, make_processor(min_tokens=0))
            model.enable_gradient_checkpointing()
            model.compile_repeated_blocks(fullgraph=True, dynamic=False)
            optimizer = torch.optim.AdamW(trainable_weights, lr=1e-4)

            def train_step() -> Tensor:
                """Run one forward, backward and optimizer step, and return the loss."""
                with torch.autocast(device.type, torch.bfloat16, enabled=device.type != "cpu"):
                    out = model(latents, 1000 * torch.rand(shape.batch_size, device=device), prompt_embeds).sample
                (loss := F.mse_loss(out.float(), target.float())).backward()
                optimizer.step()
                optimizer.zero_grad()
                return loss.detach()

            return train_step

        def check_loss_and_weights(row: ResultRow, loss: Tensor) -> None:
            """Raise unless `loss` and the weights are finite. Store the last block's density and backend in `row`."""
            if not all(x.isfinite().all() for x in (loss, *model.parameters())):
                raise FloatingPointError("the loss or the weights are not finite")
            if make_processor is not None:
                layer = attnproc.report(model)[f"blocks.{shape.num_layers - 1}.attn1"]
                row.density, row.note = layer.density or 1.0, f"{layer.backend} {layer.precision}"

        return BenchmarkCandidate(name, build, check_loss_and_weights)

    entries = [make_candidate(*item) for item in LORA_STEP_PROCESSORS.items()]
    return ResultTable(title, caption, benchmark_candidates(entries, replace(config, warmup_seconds=0)))
