"""Properties of the compiled CUDA kernels that can be checked without a GPU."""

import ctypes
import itertools
import re
import subprocess
import sys
from collections import Counter

import pytest
import torch

from attnproc.backends import get_registered_backends
from attnproc.kernels.cuda import nvrtc
from attnproc.kernels.cuda.build import KernelVariant, compile_variant, list_variants, select_architecture
from attnproc.kernels.cuda.params import AttentionParams
from attnproc.kernels.cuda.prepare import PackParams, StatisticsParams
from attnproc.kernels.cuda.sm90 import attention as sm90
from attnproc.kernels.cuda.structures import TensorView
from tests.matrix import mark_matrix_values

requires_nvrtc = pytest.mark.skipif(sys.platform == "darwin", reason="macOS has no NVRTC")
mma_capabilities = pytest.mark.parametrize("capability", (89, *mark_matrix_values(80, 86, 90, 120)))


def parametrize_variants(backend_name, family, source=None):
    """Parametrize `variant` over the backend's kernels, or those of one `source`. Uncommon ones get the matrix mark."""
    precisions, params = get_registered_backends()[backend_name].precisions, []
    for head_dim, dtype, precision in itertools.product((64, 128), (torch.bfloat16, torch.float16), precisions):
        variants = [x for x in list_variants(family, head_dim, dtype, precision) if source in (None, x.source)]
        is_common = (head_dim, dtype) == (128, torch.bfloat16) and precision in ("full", "int8")
        params += variants if is_common else mark_matrix_values(*variants)
    return pytest.mark.parametrize("variant", params, ids=lambda variant: "-".join(map(str, variant)))


def parse_max_quantity(log, unit):
    """Return the largest number that precedes `unit` in ptxas's log, or None if `unit` does not occur."""
    return max(map(int, re.findall(rf"(\d+) {unit}", log)), default=None)


def count_mainloop_opcodes(cubin, directory):
    """Disassemble `cubin`, and count the SASS opcodes in its innermost loop that has a wgmma or an INT8 MMA."""
    disassembler = pytest.importorskip("triton").knobs.nvidia.nvdisasm.path
    (path := directory / "kernel.cubin").write_bytes(cubin)
    sass = subprocess.run([disassembler, "--print-code", path], capture_output=True, text=True, check=True).stdout
    opcodes, label_indices, loops = [], {}, []
    for line in sass.splitlines():
        if label := re.fullmatch(r"(\.L_\w+):", line.strip()):
            label_indices[label[1]] = len(opcodes)
        elif instruction := re.search(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?(\w+)", line):
            opcodes.append(instruction[1])
            if instruction[1] == "BRA" and (target := re.search(r"\.L_\w+", line)) and target[0] in label_indices:
                loops.append(opcodes[label_indices[target[0]] :])
    return Counter(min((loop for loop in loops if {"HGMMA", "IGMMA", "QGMMA", "IMMA"} & set(loop)), key=len))


@requires_nvrtc
@parametrize_variants("hopper", 90)
def test_hopper_variant_compiles_with_few_spills_and_no_performance_warning(variant):
    cubin, log = compile_variant(variant, 90)
    assert cubin.startswith(b"\x7fELF")
    assert "Performance Loss" not in log  # ptxas's warning of serialized wgmma or an ignored setmaxnreg
    assert parse_max_quantity(log, "bytes spill stores") <= 128


@requires_nvrtc
@parametrize_variants("hopper", 90, "attention")
def test_hopper_mainloop_overlaps_its_matmuls_and_accesses_no_local_or_global_memory(variant, tmp_path):
    cubin, log = compile_variant(variant, 90)
    # setmaxnreg redistributes the block's registers: 40 to each producer thread and 232 to each consumer thread.
    assert parse_max_quantity(log, "registers") * sm90.NUM_THREADS == 128 * 40 + 256 * 232
    opcodes = count_mainloop_opcodes(cubin, tmp_path)
    assert opcodes["WARPGROUP"] == 3  # One fence for both matmuls, and one wait for each.
    assert not {"LDL", "STL", "LDG", "STG"} & set(opcodes)


@requires_nvrtc
@parametrize_variants("mma", 80)
@mma_capabilities
def test_mma_variant_compiles_without_spills_within_the_shared_memory_limit(variant, capability):
    cubin, log = compile_variant(variant, capability)
    assert cubin.startswith(b"\x7fELF") and f"'sm_{capability}'" in log
    assert parse_max_quantity(log, "bytes spill stores") == parse_max_quantity(log, "bytes stack frame") == 0
    shared_bytes = variant.shared_bytes + (parse_max_quantity(log, "bytes smem") or 0)
    # A GeForce SM has 100 KB and reserves 1 KB for each block. The attention kernel needs two blocks on each SM.
    assert shared_bytes <= (49 if variant.source == "attention" else 99) * 1024


@requires_nvrtc
@parametrize_variants("mma", 80, "attention")
@mma_capabilities
def test_mma_mainloop_prefetches_and_has_no_redundant_matmul_or_integer_conversion(variant, capability, tmp_path):
    opcodes = count_mainloop_opcodes(compile_variant(variant, capability).cubin, tmp_path)
    # Each step has two matmuls of 32 queries, 64 keys and head_dim channels. One instruction covers 16 x 8 x 32.
    assert opcodes["IMMA"] == 2 * 32 * 64 * variant.head_dim // (16 * 8 * 32)
    assert opcodes["LDGSTS"] > 0  # cp.async
    assert not {"I2F", "I2FP"} & set(opcodes)


@requires_nvrtc
@pytest.mark.parametrize(
    ("family", "source", "structure"),
    [
        (80, "statistics", StatisticsParams),
        (80, "statistics", TensorView),
        (80, "pack", PackParams),
        (80, "attention", AttentionParams),
        (90, "attention", sm90.HopperParams),
    ],
)
def test_ctypes_structure_has_the_size_and_field_offsets_of_the_cuda_struct(family, source, structure):
    struct_name = "TensorView<u16>" if structure is TensorView else structure.__name__
    assertions = [f"static_assert(sizeof({struct_name}) == {ctypes.sizeof(structure)});"]
    assertions += [
        f"static_assert(__INTADDR__(&(({struct_name}*)0)->{name}) == {getattr(structure, name).offset});"
        for name, _ in structure._fields_
        if name != "padding"
    ]
    variant = KernelVariant(family, source, 64, torch.bfloat16, "int8")
    assert compile_variant(variant, 90, "\n".join(assertions)).cubin
    with pytest.raises(RuntimeError, match="static assertion failed"):
        compile_variant(variant, 90, f"static_assert(sizeof({struct_name}) == 1);")
    with pytest.raises(AttributeError):
        structure(misspelled_field=1)


def test_gpu_newer_than_the_compiler_gets_the_latest_architecture_of_its_major_version():
    supported = (75, 80, 86, 89, 90, 100, 120)
    assert [select_architecture(capability, supported) for capability in (86, 87, 103, 121)] == [86, 86, 100, 120]
    with pytest.raises(RuntimeError, match="cannot compile for sm_110"):
        select_architecture(110, supported)


def test_nvrtc_is_found_among_torchs_libraries_on_windows(tmp_path):
    (tmp_path / "lib").mkdir()
    for name in ("nvrtc-builtins64_128.dll", "nvrtc64_120_0.alt.dll", "caffe2_nvrtc.dll", "nvrtc64_120_0.dll"):
        (tmp_path / "lib" / name).touch()
    assert nvrtc.find_library_path(tmp_path) == str(tmp_path / "lib" / "nvrtc64_120_0.dll")
