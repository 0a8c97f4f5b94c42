"""The `target` fixture: every registered backend at every precision, on real hardware or on a fake vendor module."""

from dataclasses import dataclass, replace

import pytest
import torch

from attnproc import warn
from attnproc.backends import CallRequirements, dispatch, flex, get_registered_backends, registry
from attnproc.errors import BackendError
from tests.backends import vendor_fakes
from tests.kernels.cases import make_call, make_random_plan
from tests.reference import assert_matches, make_qkv

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def clear_selection_cache():
    """Clear the cached selections and warnings, because these tests change the backends' declarations."""
    dispatch._select_backend_cached.cache_clear()
    warn._warned_topics.clear()
    yield
    dispatch._select_backend_cached.cache_clear()


def patch_backend(monkeypatch, name, **changes):
    """Replace fields of the registered backend `name` for the duration of a test."""
    monkeypatch.setitem(registry._backends, name, replace(get_registered_backends()[name], **changes))


def install_fake_backend(monkeypatch, name, modules):
    """Make the backend `name` run on a CPU, with `modules` in place of its vendor's packages."""
    vendor_fakes.install_modules(monkeypatch, modules)
    patch_backend(monkeypatch, name, devices=None)


@dataclass(frozen=True)
class BackendTarget:
    """A backend, a precision, a kind of call ("dense" or "sparse"), a device, and optionally a fake vendor factory."""

    name: str
    precision: str
    kind: str
    device: str
    fake: object = None

    def __str__(self):
        return "-".join(
            [
                self.fake.__name__.replace("make_", "fake_") if self.fake else self.device,
                self.name,
                self.precision,
                self.kind,
            ]
        )

    def make_qkv(self, batch=2, seq_len=300, num_heads=2, head_dim=128, **options):
        return make_qkv(batch, seq_len, num_heads, head_dim, device=self.device, **options)

    def make_call(self, q, k, v, **options):
        """Build a call that requests the LSE if the backend supports it. A sparse target defaults to a random plan."""
        if self.kind == "sparse" and "plan" not in options:
            options["plan"] = self.make_plan(q, k)
        call = make_call(q, k, v, precision=self.precision, **options)
        return call if "return_lse" in options or self.supports(call) else replace(call, return_lse=False)

    def make_plan(self, q, k, **options):
        """Build a random plan without empty rows, at a block size that the backend supports."""
        block_size = (128, 256) if (self.name, self.precision) == ("npu_block_sparse", "fp8") else (128, 128)
        plan = make_random_plan(q, k, **{"block_size": block_size, **options})
        plan.block_mask[..., 0] = 1
        return plan

    def supports(self, call):
        """Return whether the backend's declaration and probes accept `call`."""
        return dispatch.select_backend(CallRequirements.from_call(call), self.name, self.precision).backend is not None

    def run_call(self, call):
        """Return (output, LSE) and assert that no input changed. Skip the test if the backend rejects the call."""
        tensors = [x for x in (call.q, call.k, call.v, call.key_mask, call.mask) if x is not None]
        if call.plan is not None:
            tensors.append(call.plan.block_mask)
        copies = [x.detach().clone() for x in tensors]
        try:
            out, lse, name, precision = dispatch.dispatch_attention(call, self.name, self.precision)
        except BackendError as error:
            # SDPA's individual kernels have restrictions that show only when they are called.
            assert not self.supports(call) or self.name in ("_native_flash", "_native_efficient", "_native_cudnn")
            pytest.skip(f"rejected: {error}")
        assert (name, precision) == (self.name, self.precision)
        assert out.dtype == call.v.dtype and (lse is not None) == call.return_lse
        assert all(map(torch.equal, tensors, copies)), "an input was overwritten"
        return out, lse

    def run_and_check(self, call, expected=None):
        """Run `call`, and compare the result with the float64 reference for `expected`, which defaults to `call`."""
        out, lse = self.run_call(call)
        self.assert_matches(expected or call, out, lse)
        return out, lse

    def assert_matches(self, call, out, lse=None):
        """Compare a result with the float64 reference. FP4 gets FP8's tolerance, because its fake does not quantize."""
        assert_matches(replace(call, precision="fp8") if call.precision == "fp4" else call, out, lse)


def _iterate_targets():
    for name, backend in get_registered_backends().items():
        variants = [("cpu", make_fake) for make_fake in vendor_fakes.FAKES.get(name, ())]
        variants += [(device, None) for device in ("cpu", "cuda") if device in (backend.devices or (device,))]
        for device, make_fake in variants:
            for precision in backend.precisions:
                for kind in ("dense", "sparse"):
                    if kind in backend.features:
                        yield BackendTarget(name, precision, kind, device, make_fake)


TARGETS = list(_iterate_targets())
# The CPU targets that run every test by default: SDPA, the reference kernel, a packing adapter and a quantizing one.
DEFAULT_TARGET_IDS = {
    "cpu-native-full-dense",
    "cpu-torch-full-sparse",
    "cpu-torch-int8-dense",
    "cpu-torch-fp8-sparse",
    "fake_flash_2-flash_varlen-full-dense",
    "fake_sage_2-sage-int8-dense",
}
assert DEFAULT_TARGET_IDS.issubset(map(str, TARGETS))


def _get_marks(target, always):
    """Return a target's pytest marks. With `--dist loadgroup`, one worker compiles each kernel family."""
    if target.device == "cpu":
        return () if always or str(target) in DEFAULT_TARGET_IDS else pytest.mark.matrix
    group = str(target) if target.name == "triton" else f"{target.name}-{target.precision}"
    return pytest.mark.gpu, pytest.mark.xdist_group(group)


def parametrize_targets(predicate=lambda target: True, always=False):
    """Parametrize the `target` fixture with the targets that satisfy `predicate`.

    With `always`, no target gets the `matrix` mark.
    """
    params = [
        pytest.param(target, id=str(target), marks=_get_marks(target, always))
        for target in TARGETS
        if predicate(target)
    ]
    return pytest.mark.parametrize("target", params, indirect=True)


@pytest.fixture
def target(request, monkeypatch):
    """Install the target's fakes and return it. Skip the test if a real backend cannot run on this machine."""
    target = request.param
    if target.fake:
        install_fake_backend(monkeypatch, target.name, target.fake())
    if (target.name, target.device) == ("flex", "cpu"):
        monkeypatch.setattr(flex, "_compile_flex_attention", lambda dynamic: vendor_fakes.emulate_flex_attention)
        patch_backend(monkeypatch, "flex", probe=None)
    backend, device = get_registered_backends()[target.name], torch.empty(0, device=target.device).device
    if reason := backend.get_unsupported_device_reason(device) or backend.get_unavailable_reason(device):
        assert not target.fake, reason
        pytest.skip(f"{target.name} {reason}")
    return target
