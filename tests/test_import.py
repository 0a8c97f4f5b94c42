"""`import attnproc` is quick because of what it leaves out."""

import subprocess
import sys
from pathlib import Path

SLOW_MODULES = {
    "torch._dynamo",
    "torch._inductor",
    "triton",
    "diffusers",
    "transformers",
    "torchao",
    "matplotlib",
    "sympy",
}


def test_importing_and_building_a_processor_load_nothing_slow():
    script = (
        "import sys, torch; before = set(sys.modules); import attnproc; attnproc.SparseClusterProcessor(); "
        "print(*set(sys.modules) - before)"
    )
    root = Path(__file__).parents[1]
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True, cwd=root)
    added = set(process.stdout.split())
    assert "attnproc.runtime" in added and not added & SLOW_MODULES
