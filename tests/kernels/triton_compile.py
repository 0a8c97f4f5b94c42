"""Compiles the Triton kernels that a call would launch, for a given architecture and without a GPU.

Compilation needs TRITON_INTERPRET to be off, so tests run this module as a script through `run_without_interpreter`.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from attnproc.kernels.triton import pool, svg_profile
from attnproc.kernels.triton.attention import compute_attention
from attnproc.kernels.triton.backward import compute_gradients
from attnproc.kernels.triton.hardware import Hardware
from tests.kernels.cases import make_call, make_random_key_mask, make_random_plan
from tests.reference import make_qkv

SEQ_LENS = 512, 1, 77, 4097


def is_radeon(arch):
    return str(arch).startswith("gfx1")


def compile_launched_kernels(arch, launch):
    """Return the kernels that `launch()` launches, compiled but not run. `arch` is a capability or an AMD name."""
    target = (
        GPUTarget("cuda", arch, 32) if isinstance(arch, int) else GPUTarget("hip", arch, 32 if is_radeon(arch) else 64)
    )
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: arch, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )
    kernels, original_run = [], triton.JITFunction.run
    triton.JITFunction.run = lambda *args, **options: kernels.append(original_run(*args, **options | {"warmup": True}))
    try:
        launch()
    finally:
        triton.JITFunction.run = original_run
    return kernels


def make_example_call(precision, all_features, seq_len=512, head_dim=128):
    """Return a sparse call. With `all_features` it also has token orders, summaries and a key mask."""
    q, k, v = make_qkv(1, seq_len, 2, head_dim, dtype=torch.bfloat16)
    plan = make_random_plan(q, k, ordered=all_features, summary=32 if all_features else 0)
    key_mask = make_random_key_mask(k) if all_features else None
    return make_call(q, k, v, plan=plan, key_mask=key_mask, precision=precision)


def launch_kernels(kind, hardware, seq_len, head_dim):
    """Launch the kernels of one `kind`: a precision for the forward, "backward", or "masks" for SLA's and SVG's."""
    call = make_example_call("full" if kind in ("backward", "masks") else kind, True, seq_len, head_dim)
    if kind == "backward":
        lse = torch.zeros(1, 2, seq_len)
        compute_gradients(call, call.q, lse, call.q, lse, hardware)
    elif kind == "masks":
        query_indices, profile_blocks = torch.zeros(64, dtype=torch.int64), torch.zeros(2, 3, seq_len)
        pool.pool_blocks(call.k, 128, call.plan.key_order, call.key_mask)
        svg_profile.compute_candidate_errors(
            call.q, call.k, call.v, query_indices, profile_blocks, 1, call.key_mask, call.scale
        )
    else:
        compute_attention(call, hardware)


def describe_kernels(arch, kind, seq_len, head_dim):
    """Return the name, the hash and the bytes of shared memory of each kernel that `launch_kernels` launches."""
    hardware = Hardware(arch if isinstance(arch, int) else None, is_radeon(arch))
    kernels = compile_launched_kernels(arch, lambda: launch_kernels(kind, hardware, seq_len, head_dim))
    return [{"name": kernel.name, "hash": kernel.hash, "shared": kernel.metadata.shared} for kernel in kernels]


def run_without_interpreter(module, *arguments):
    """Run `module` as a script with Triton's interpreter off, and return the JSON value that it prints."""
    process = subprocess.run(
        [sys.executable, "-m", module, *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def assert_kernels_compile_once_and_fit(arch, kinds, head_dim, max_shared_kb):
    """Assert that each kind launches the same compiled kernels at all SEQ_LENS, within `max_shared_kb`."""
    results = run_without_interpreter("tests.kernels.triton_compile", json.dumps([arch, kinds, head_dim]))
    for first, *others in results:
        assert all(kernels == first for kernels in others)
        assert 0 < max(kernel["shared"] for kernel in first) <= max_shared_kb * 1024


if __name__ == "__main__":
    arch, kinds, head_dim = json.loads(sys.argv[1])
    print(json.dumps([[describe_kernels(arch, kind, n, head_dim) for n in SEQ_LENS] for kind in kinds]))
