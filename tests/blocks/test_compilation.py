"""The fused kernels compile for each GPU within its shared memory, and not again for another size. No GPU is needed."""

import json
import os
import subprocess
import sys

import pytest
import torch

from attnproc.kernels.fused import Modulation, Norm, OutputFormat, QuantizedRows, Rotary
from tests.matrix import mark_matrix_values

SHARED_MEMORY_BYTES = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024, 120: 99 * 1024}
SIZES = [(2, 32), (1, 1), (3, 77)]


def launch_kernels(capability, batch_size, seq_len):
    """Launch each kernel with all its options, at the largest width of any fused family."""
    from attnproc.kernels.triton import fused
    from attnproc.kernels.triton.fused.gemm import choose_config

    x, wide = (torch.empty(batch_size, seq_len, width, dtype=torch.bfloat16) for width in (6144, 18432))
    vector, table = torch.empty(6144, dtype=torch.bfloat16), torch.empty(batch_size, seq_len, 128)
    modulation, norm = Modulation(x.new_empty(batch_size, 2, 6144), vector), Norm(True, 1e-6, vector, vector)
    fused.add_and_normalize(
        x, branch=x, branch_norm=norm, gate=modulation, norm=norm, scale=modulation, shift=modulation,
        row_index=torch.zeros(batch_size, seq_len, dtype=torch.bool), output_format=OutputFormat(True, 64),
    )  # fmt: skip
    fused.activate(wide, "swiglu", multiplier=wide, prefix=x, output_format=OutputFormat(False, 256))
    head_norm, heads = Norm(False, 1e-6, vector[:128]), x.view(batch_size, seq_len, 48, 128)
    fused.normalize_heads((x, x), (head_norm,) * 2, Rotary(table, table, "complex"), (heads, heads))
    rows, weight = (
        QuantizedRows(torch.empty(count, 256, dtype=torch.int8), torch.empty(count))
        for count in (batch_size * seq_len, 6144)
    )
    fused.multiply_int8(rows, weight, vector, torch.bfloat16, choose_config(capability, 132))
    fused.check_and_repair(x, x, x.new_empty(6144, 6144), vector, 0.04)


def describe_kernels(capability):
    """Return each size's kernels as (hash, shared memory in bytes). It must run without TRITON_INTERPRET."""
    from tests.kernels.triton_compile import compile_launched_kernels

    compiled = [compile_launched_kernels(capability, lambda x=size: launch_kernels(capability, *x)) for size in SIZES]
    return [[(kernel.hash, kernel.metadata.shared) for kernel in kernels] for kernels in compiled]


@pytest.mark.parametrize("capability", [86, *mark_matrix_values(80, 89, 90, 120)])
def test_kernels_fit_shared_memory_and_are_not_specialized_on_sizes(capability):
    pytest.importorskip("triton")
    script = (
        f"import json; from tests.blocks.test_compilation import *; print(json.dumps(describe_kernels({capability})))"
    )
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    child = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    first, *others = json.loads(child.stdout.splitlines()[-1])
    assert len(first) == 6 and others == [first] * 2
    assert max(shared for _, shared in first) <= SHARED_MEMORY_BYTES[capability]
