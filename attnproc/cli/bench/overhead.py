"""The `overhead` suite: short calls with little to gain, on which "auto" must not be slower than stock attention."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

import attnproc
from attnproc.call import Call
from attnproc.cli.bench import accuracy, candidates, models
from attnproc.cli.bench.shapes import BenchmarkShape, make_random_qkv
from attnproc.cli.bench.timing import ResultTable, TimingConfig, benchmark_candidates
from attnproc.runtime import dense_warnings


def run_suite(shape: BenchmarkShape, config: TimingConfig) -> Iterator[ResultTable]:
    """Yield tables for an unmasked call, a call with padded keys, and a module under each processor.

    An image shape times self-attention and a Flux block. A video shape times Wan's cross-attention.
    """
    is_image, device = shape.grid[0] == 1, config.device
    config = replace(
        config,
        num_rounds=3 * config.num_rounds,
        min_round_seconds=config.min_round_seconds / 6,
        warmup_seconds=config.warmup_seconds / 6,
    )
    q, k, v = make_random_qkv(shape, device, None if is_image else models.TEXT_SEQ_LEN)
    unmasked = Call(q=q, k=k, v=v, scale=shape.head_dim**-0.5)
    key_index = torch.arange(k.shape[1], device=device).expand(shape.batch_size, -1)
    padded = replace(unmasked, key_mask=(key_index < 77) | (key_index >= models.TEXT_SEQ_LEN))
    kind = "Self-attention" if is_image else f"Cross-attention to {models.TEXT_SEQ_LEN} keys"
    for title, call in ((kind, unmasked), (f"{kind} with a padded prompt", padded)):
        entries = [
            candidates.make_sdpa_candidate("stock", call),
            candidates.make_sdpa_candidate("ours sdpa", call, function=attnproc.sdpa),
            *(candidates.make_attnproc_candidate(f"ours {x}", call, "auto", x) for x in ("full", "auto")),
        ]
        yield ResultTable(f"{title}, {shape}", accuracy.CAPTION, benchmark_candidates(entries, config))

    if is_image:
        title, fixture = "Flux block", models.build_flux_fixture(shape, device)
    else:
        title, fixture = "Wan cross-attention layer", models.build_wan_fixture(shape, device, "blocks.0.attn2")
    processors: dict[str, Any] = {
        "stock": None,
        "dense full": attnproc.DenseProcessor(),
        "dense auto": attnproc.DenseProcessor(precision="auto"),
    }
    for name, processor_class in candidates.SPARSE_PROCESSORS.items():
        processors[f"{name} auto"] = processor_class(dense_steps=0, dense_layers=0)
    with dense_warnings.suppress_warnings():  # Each row's note says why the call stayed dense.
        rows = benchmark_candidates([fixture.make_candidate(*item) for item in processors.items()], config)
    yield ResultTable(f"{title}, {shape}", models.CAPTION, rows)
