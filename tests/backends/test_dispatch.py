"""Backend selection, backend names, and the dispatcher's entry point."""

import enum
import functools
import re
import subprocess
import sys
import warnings
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from diffusers.models.attention_dispatch import AttentionBackendName

import attnproc
from attnproc import AttentionBackend, Backend, BackendError
from attnproc.backends import check_backend, dispatch, get_registered_backends, ranking, registry
from attnproc.cli.main import main
from tests.backends import vendor_fakes
from tests.backends.cases import clear_selection_cache, install_fake_backend, patch_backend  # noqa: F401
from tests.backends.mock_gpu import select_on_gpu  # noqa: F401
from tests.kernels.cases import make_call, make_random_key_mask, make_random_plan
from tests.reference import assert_matches, make_qkv

# ruff: noqa: F811


def test_auto_selects_hopper_for_long_calls_on_sm90(select_on_gpu):
    assert (
        select_on_gpu(90, "dense")
        == select_on_gpu(90, "dense", "key_mask")
        == select_on_gpu(90, "sparse")
        == ("hopper", "full")
    )
    assert select_on_gpu(90, "dense", precision="auto") == ("hopper", "int8_qk")
    assert (
        select_on_gpu(90, "dense", precision="int8")
        == select_on_gpu(90, "sparse", precision="auto")
        == ("hopper", "int8")
    )
    assert select_on_gpu(90, "dense", seq_len=1024, precision="fp8") == ("hopper", "fp8")
    assert select_on_gpu(90, "sparse", head_dim=96) == ("triton", "full")


def test_calls_with_gradients_use_full_precision_unless_8_bits_are_explicit(select_on_gpu):
    assert (
        select_on_gpu(90, "sparse", "summary", "grad", precision="auto")
        == select_on_gpu(90, "dense", "lse", "grad")
        == ("hopper", "full")
    )
    assert (
        select_on_gpu(86, "sparse", "summary", "grad", precision="auto")
        == select_on_gpu(86, "dense", "lse", "grad")
        == ("triton", "full")
    )
    assert select_on_gpu(90, "sparse", "grad", precision="int8") == ("hopper", "int8")
    assert select_on_gpu(86, "sparse", "grad", backend="mma", precision="auto") == ("mma", "int8")


def test_failed_backward_probe_affects_only_calls_with_gradients(select_on_gpu, monkeypatch):
    def probe_backward(device, dtype, head_dim):
        raise RuntimeError("wrong result")

    for name in ("hopper", "mma", "triton"):
        patch_backend(monkeypatch, name, probe_backward=probe_backward)
    with pytest.warns(UserWarning, match="has no usable backward here.*wrong result"):
        assert select_on_gpu(90, "sparse", "grad") == ("flex", "full")
    assert select_on_gpu(90, "sparse", "summary", "grad") == ("torch", "full")
    assert select_on_gpu(90, "sparse") == ("hopper", "full")


@pytest.mark.parametrize(
    ("features", "shape"),
    [((), {"seq_len": 1024}), ((), {"key_len": 512}), (("grad",), {}), (("causal",), {}), (("mask",), {})],
)
def test_auto_selects_sdpa_for_short_masked_and_differentiable_dense_calls(select_on_gpu, features, shape):
    assert select_on_gpu(90, "dense", *features, precision="auto", **shape) == ("native", "full")


parametrize_slower_gpus = pytest.mark.parametrize("capability", [80, 86, 87, 89, 120, 121])


@parametrize_slower_gpus
@pytest.mark.parametrize("features", [("dense",), ("dense", "key_mask", "gqa", "lse"), ("sparse", "summary")], ids=str)
def test_auto_selects_mma_for_long_calls_on_slower_gpus(select_on_gpu, capability, features):
    assert select_on_gpu(capability, *features, precision="auto") == ("mma", "int8")
    assert select_on_gpu(capability, *features, precision="int8", seq_len=300) == ("mma", "int8")
    assert (
        select_on_gpu(capability, *features)[1] == select_on_gpu(capability, *features, precision="full")[1] == "full"
    )


@parametrize_slower_gpus
def test_mma_is_not_selected_for_short_calls_or_full_precision(select_on_gpu, capability):
    assert (
        select_on_gpu(capability, "dense")
        == select_on_gpu(capability, "dense", precision="auto", key_len=512)
        == ("native", "full")
    )
    assert (
        select_on_gpu(capability, "sparse")
        == select_on_gpu(capability, "sparse", precision="auto", seq_len=1024)
        == ("triton", "full")
    )
    assert select_on_gpu(capability, "dense", "grad", precision="auto") == ("native", "full")
    assert f"needs compute capability 90, not {capability}" in select_on_gpu(capability, "dense", backend="hopper")


@pytest.mark.parametrize("capability", [100, 103, 110])
def test_dense_calls_on_datacenter_blackwell_use_sdpa_or_flash_4(select_on_gpu, monkeypatch, capability):
    assert select_on_gpu(capability, "dense", precision="auto") == ("native", "full")
    assert select_on_gpu(capability, "sparse", precision="auto") == ("triton", "full")
    patch_backend(monkeypatch, "flash_4", probe=None, installed_limits=None)
    assert select_on_gpu(capability, "dense", precision="auto") == ("flash_4", "full")
    assert select_on_gpu(capability, "dense", precision="auto", seq_len=1024) == ("native", "full")


@pytest.mark.parametrize("capability", [None, 80, 89, 90, 100, 120])
@pytest.mark.parametrize("head_dim", [136, 256])
def test_large_head_dims_use_triton_when_sparse_and_sdpa_when_dense(select_on_gpu, capability, head_dim):
    assert select_on_gpu(capability, "sparse", "summary", precision="auto", head_dim=head_dim)[0] == "triton"
    assert select_on_gpu(capability, "sparse", "summary", "grad", precision="auto", head_dim=head_dim) == (
        "triton",
        "full",
    )
    assert select_on_gpu(capability, "dense", precision="auto", head_dim=head_dim) == ("native", "full")


def test_installed_backends_run_head_dims_that_cuda_kernels_do_not_support(select_on_gpu, monkeypatch):
    assert select_on_gpu(86, "dense", precision="auto", head_dim=96) == ("native", "full")
    assert select_on_gpu(86, "sparse", precision="auto", head_dim=96) == ("triton", "int8")
    assert (
        select_on_gpu(86, "dense", "lse", head_dim=100) == select_on_gpu(86, "sparse", head_dim=100) == ("flex", "full")
    )
    for name in ("sage", "_flash_3"):
        patch_backend(monkeypatch, name, probe=None, installed_limits=None)
    assert (
        select_on_gpu(86, "dense", precision="auto", head_dim=96)
        == select_on_gpu(90, "dense", precision="int8", head_dim=96)
        == ("sage", "int8")
    )
    assert select_on_gpu(86, "dense", precision="auto") == ("mma", "int8")
    assert select_on_gpu(86, "dense", head_dim=96) == ("native", "full")
    assert select_on_gpu(90, "dense", precision="auto", head_dim=96) == ("_flash_3", "full")


@pytest.mark.parametrize("capability", [86, 103])
@pytest.mark.parametrize("seq_len", [1024, 32768])
@pytest.mark.filterwarnings("ignore:attnproc. triton")
def test_without_a_c_compiler_sparse_calls_run_on_mma(select_on_gpu, monkeypatch, capability, seq_len):
    def probe(device):
        raise RuntimeError("Triton needs a C compiler")

    for name in ("triton", "flex"):
        patch_backend(monkeypatch, name, probe=probe)
    assert select_on_gpu(capability, "sparse", precision="auto", seq_len=seq_len) == ("mma", "int8")
    assert select_on_gpu(capability, "sparse", seq_len=seq_len) == ("torch", "full")


def test_named_backend_without_full_precision_uses_its_default(select_on_gpu):
    assert select_on_gpu(90, "dense", backend="mma") == select_on_gpu(
        86, "dense", backend="mma", precision="auto", seq_len=9
    )
    assert select_on_gpu(90, "dense", backend="mma") == ("mma", "int8")
    assert "mma has precision int8, not full" in select_on_gpu(86, "dense", backend="mma", precision="full")


@pytest.mark.parametrize("capability", [None, 75, 80, 90, 100, 120, 130])
@pytest.mark.parametrize("kind", ["dense", "sparse"])
def test_auto_always_selects_a_backend_and_reduces_precision_only_to_int8(select_on_gpu, capability, kind):
    for seq_len in (16, 100_000):
        assert select_on_gpu(capability, kind, seq_len=seq_len, precision="auto")[1] in ("full", "int8", "int8_qk")
        for precision in get_registered_backends()["torch"].precisions:
            assert select_on_gpu(capability, kind, seq_len=seq_len, precision=precision)[1] == precision


def test_failed_hopper_probe_warns_once_and_falls_back_to_triton(select_on_gpu, monkeypatch):
    def probe(device):
        raise OSError("no libnvrtc")

    patch_backend(monkeypatch, "hopper", probe=probe)
    with pytest.warns(UserWarning, match="hopper.*no libnvrtc") as caught:
        assert select_on_gpu(90, "sparse") == select_on_gpu(90, "sparse", seq_len=9000) == ("triton", "full")
    assert len(caught) == 1


def test_failed_self_test_disables_only_that_precision(select_on_gpu, monkeypatch):
    def probe_kernel(device, dtype, head_dim, precision):
        if precision == "int8":
            raise RuntimeError("wrong result")

    patch_backend(monkeypatch, "hopper", probe_kernel=probe_kernel)
    with pytest.warns(UserWarning, match="hopper.*wrong result"):
        assert select_on_gpu(90, "sparse", precision="auto") == ("hopper", "full")
    assert select_on_gpu(90, "sparse", precision="int8") == ("triton", "int8")
    assert "wrong result" in select_on_gpu(90, "sparse", backend="hopper", precision="int8")


def test_fp4_is_selected_only_on_explicit_request(select_on_gpu, monkeypatch):
    patch_backend(monkeypatch, "sage3", probe=None)
    assert "sage3 has precision fp4, not full" in select_on_gpu(120, "dense", backend="any_sage", precision="auto")
    assert select_on_gpu(120, "dense", backend="any_sage", precision="fp4") == ("sage3", "fp4")
    assert (
        select_on_gpu(120, "dense", backend="sage3") == select_on_gpu(120, "dense", precision="fp4") == ("sage3", "fp4")
    )


def test_auto_on_cpu_selects_sdpa_unless_lse_or_plan_is_needed():
    q, k, v = make_qkv(1, 200, 1, 16)
    assert dispatch.dispatch_attention(make_call(q, k, v, return_lse=False), precision="auto")[2:] == ("native", "full")
    assert dispatch.dispatch_attention(make_call(q, k, v), precision="auto")[2:] == ("torch", "full")
    assert dispatch.dispatch_attention(make_call(q, k, v, plan=make_random_plan(q, k)), precision="auto")[2:] == (
        "torch",
        "full",
    )


def test_ranked_aliased_and_enum_names_are_registered():
    entries = [entry for row in ranking.RANKINGS for entry in (*row.dense, *row.sparse)]
    ranked = [entry if isinstance(entry, str) else entry.backend for entry in entries]
    name_lists = (
        ranking.PACKED_BACKENDS,
        ranking.BUNDLED_BACKENDS,
        ranking.EMULATING_BACKENDS,
        registry.ALIASES.values(),
    )
    for names in (ranked, *name_lists, *registry.FAMILIES.values()):
        assert set(names) <= set(get_registered_backends())
    assert {member.value for member in AttentionBackend} == {"auto", *get_registered_backends(), *registry.FAMILIES}


def test_aliases_and_enum_members_resolve_to_backend_names():
    assert check_backend(AttentionBackend.FLASH_3) == check_backend(AttentionBackendName._FLASH_3) == "_flash_3"
    assert type(check_backend(AttentionBackend.SAGE)) is str
    assert [check_backend(name) for name in ("sage_attn2", "sage_attn3", "mlu_sage_attn")] == [
        "sage",
        "sage3",
        "mlu_sage",
    ]
    assert dispatch.dispatch_attention(make_call(*make_qkv(1, 4, 1, 8)), AttentionBackend.TORCH)[2] == "torch"


@pytest.mark.parametrize("member", AttentionBackendName, ids=lambda member: member.value)
def test_every_diffusers_backend_name_is_accepted_or_rejected_with_cause(member):
    for backend in (member, member.value):
        if member.value in get_registered_backends():
            assert attnproc.DenseProcessor(backend=backend).settings.backend == member.value
            continue
        cause = "Hugging Face Hub" if member.value.endswith("_hub") else "SageAttention kernel|no adapter"
        for function in (attnproc.DenseProcessor, functools.partial(attnproc.attention, *make_qkv(1, 4, 1, 8))):
            with pytest.raises(ValueError, match=f"backend '{member.value}' is not supported: .*({cause})") as caught:
                function(backend=backend)
            assert re.search("Use backend='(.+)'", str(caught.value))[1] in ("auto", *get_registered_backends())


def test_backend_name_from_newer_diffusers_is_rejected_with_cause(monkeypatch):
    newer_names = enum.Enum("AttentionBackendName", {"FLASH_9": "flash_9"}, type=str)
    monkeypatch.setitem(sys.modules, "diffusers", SimpleNamespace(AttentionBackendName=newer_names))
    for backend in (newer_names.FLASH_9, "flash_9"):
        with pytest.raises(ValueError, match="'flash_9' is not supported: attnproc has no adapter"):
            check_backend(backend)


def test_custom_backend_may_use_an_unsupported_diffusers_name(monkeypatch):
    monkeypatch.setattr(registry, "_backends", get_registered_backends())
    attnproc.register_backend(Backend(name="xformers", attend=lambda call: (call.v, None)))
    q, k, v = make_qkv(1, 4, 1, 8)
    assert attnproc.attention(q, k, v, backend=AttentionBackendName.XFORMERS) is v


def test_dispatcher_calls_backend_without_intermediate_frames(monkeypatch):
    patch_backend(monkeypatch, "torch", attend=lambda call: (sys._getframe(1).f_code.co_name, None))
    assert dispatch.dispatch_attention(make_call(*make_qkv(1, 4, 1, 8)), "torch")[0] == "dispatch_attention"


@pytest.mark.parametrize("name", ["flsh", "AttentionBackend.FLASH", None, 3, ["flash"]])
def test_unknown_backend_error_lists_valid_names(name):
    with pytest.raises(ValueError, match=r"unknown backend .* auto, .*native, .*flash_varlen"):
        attnproc.attention(*make_qkv(1, 4, 1, 8), backend=name)


def test_family_selects_first_installed_member_that_supports_the_call(monkeypatch):
    q, k, v = make_qkv(2, 20, 1, 64)
    for name in ("flash", "flash_varlen"):
        install_fake_backend(monkeypatch, name, vendor_fakes.make_flash_2())
    assert dispatch.dispatch_attention(make_call(q, k, v), "any_flash")[2] == "flash"
    assert (
        dispatch.dispatch_attention(make_call(q, k, v, key_mask=make_random_key_mask(k)), "any_flash")[2]
        == "flash_varlen"
    )
    install_fake_backend(monkeypatch, "_flash_3", vendor_fakes.make_flash_3())
    dispatch._select_backend_cached.cache_clear()
    assert dispatch.dispatch_attention(make_call(q, k, v), "any_flash")[2] == "_flash_3"
    assert dispatch.dispatch_attention(make_call(q, k, v, dropout_p=0.1, return_lse=False), "any_flash")[2] == "flash"


def test_environment_variable_sets_preferred_backend_with_fallback(monkeypatch):
    call = make_call(*make_qkv(1, 4, 1, 8), return_lse=False)
    monkeypatch.setenv("ATTNPROC_BACKEND", "_native_math")
    assert dispatch.dispatch_attention(call)[2] == "_native_math"
    assert dispatch.dispatch_attention(call, "native")[2] == "native"
    assert dispatch.dispatch_attention(replace(call, return_lse=True))[2] == "torch"
    monkeypatch.setenv("ATTNPROC_BACKEND", "sage")
    with pytest.warns(UserWarning, match="sage runs on cuda"):
        assert dispatch.dispatch_attention(call)[2] == "native"
    monkeypatch.setenv("ATTNPROC_BACKEND", "flsh")
    with pytest.raises(ValueError, match="ATTNPROC_BACKEND: unknown backend 'flsh'"):
        dispatch.dispatch_attention(call)


def test_custom_backend_receives_only_declared_calls(monkeypatch):
    monkeypatch.setattr(registry, "_backends", get_registered_backends())
    custom_backend = Backend(name="custom", attend=lambda call: (call.v * call.scale, None), head_dims=(8,))
    attnproc.register_backend(custom_backend)
    q, k, v = make_qkv(1, 4, 1, 8)
    assert torch.equal(attnproc.attention(q, k, v, scale=2, backend="custom"), 2 * v)
    with pytest.raises(BackendError, match="custom does not support a causal mask"):
        attnproc.attention(q, k, v, is_causal=True, backend="custom")
    with pytest.raises(BackendError, match="takes head dim 8, not 16"):
        attnproc.attention(*make_qkv(1, 4, 1, 16), backend="custom")
    for name in ("custom", "native", "auto", "sage_attn2"):
        with pytest.raises(ValueError, match="not already in use"):
            attnproc.register_backend(replace(custom_backend, name=name))
    with pytest.raises(ValueError, match="features must be among"):
        replace(custom_backend, features=("casual",))


def test_broken_optional_package_is_reported_as_unavailable(tmp_path):
    for module in ("flash_attn", "flash_attn_interface", "sageattention", "sageattn3", "mindiesd"):
        (tmp_path / f"{module}.py").write_text("raise OSError('undefined symbol')")
    script = f"""
import sys
sys.path.insert(0, {str(tmp_path)!r})
import torch, attnproc
assert not torch.cuda.is_initialized()
assert not {{"transformers", "matplotlib"}} & set(sys.modules)
for name in ("flash", "sage"):
    print(attnproc.backends.get_registered_backends()[name].get_unavailable_reason(torch.device("cpu")))
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    flash, sage = process.stdout.splitlines()
    assert "OSError: undefined symbol" in flash and "pip install flash-attn" in flash
    assert "OSError: undefined symbol" in sage and "pip install sageattention" in sage


def test_flash_4_package_is_not_detected_as_flash_2(monkeypatch):
    install_fake_backend(monkeypatch, "flash", vendor_fakes.make_flash_4())
    with pytest.raises(BackendError, match="pip install flash-attn"):
        attnproc.attention(*make_qkv(1, 4, 1, 8), backend="flash")


@pytest.mark.parametrize("always_returns_tuple", [False, True])
def test_older_flash_3_return_conventions_are_supported(monkeypatch, always_returns_tuple):
    def flash_attn_func(q, k, v, *, softmax_scale=None, causal=False):
        result = vendor_fakes.compute_flash_attention(q, k, v, softmax_scale, causal)
        return result if always_returns_tuple else result[0]

    old_module = SimpleNamespace(flash_attn_func=flash_attn_func, flash_attn_varlen_func=None)
    install_fake_backend(monkeypatch, "_flash_3", {**vendor_fakes.make_flash_3(), "flash_attn_interface": old_module})
    q, k, v = make_qkv(2, 20, 1, 64)
    assert_matches(make_call(q, k, v), attnproc.attention(q, k, v, backend="_flash_3"))
    with pytest.raises(BackendError, match="too old"):
        attnproc.attention(q, k, v, backend="_flash_3", return_lse=True)


def test_npu_operator_without_fp8_rejects_fp8_calls(monkeypatch):
    install_fake_backend(monkeypatch, "npu_block_sparse", vendor_fakes.make_npu_sparse(has_fp8=False))
    q, k, v = make_qkv(1, 300, 1, 128)
    with pytest.raises(BackendError, match="no FP8 in this version"):
        dispatch.dispatch_attention(
            make_call(q, k, v, plan=make_random_plan(q, k, (128, 256))), "npu_block_sparse", "fp8"
        )


def test_info_prints_unavailable_reasons_and_selections(capsys):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        main(["info", "--device", "cpu", "--tokens", "4608", "--dim", "64"])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "native yes full" in lines
    assert any(line.startswith("flash no full runs on cuda, not cpu; pip install flash-attn") for line in lines)
    assert "auto, for 4608 queries and 4608 keys of dim 64 in bf16:" in lines
    assert "sparse torch (full) torch (full)" in lines


@pytest.mark.parametrize("arguments", [["--device", "abacus"], ["--tokens", "0"]])
def test_info_rejects_invalid_arguments(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["info", *arguments])
    assert repr(arguments[1]) in capsys.readouterr().err
