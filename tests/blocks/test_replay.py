"""A replayed fused op makes the same launches, and gives the same bits, as one that Triton launches."""

import json
import sys
import tempfile

import pytest
import torch

import attnproc
from attnproc import Recipe
from attnproc.kernels import replay
from attnproc.kernels.fused import Modulation, Norm, OutputFormat, Rotary
from tests.blocks.cases import FAMILY_BUILDERS, prepare_case
from tests.blocks.test_int8 import run_steps

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("error:attnproc")
VARIANTS = [
    {}, {"seq_len": 40}, {"batch_size": 1}, {"eps": 0.5}, {"token_stride": 256}, {"is_branch_input": True},
    {"rotary_start": 3}, {"needs_tensor": False}, {"max_error": 0.0},
]  # fmt: skip
"""Each differs from the first in something that a launch list must not ignore. All run the same compiled kernels."""


def run_ops(
    device, batch_size=2, seq_len=33, eps=1e-6, token_stride=128, is_branch_input=False, rotary_start=0,
    needs_tensor=True, max_error=0.04,
):  # fmt: skip
    """Run every op once on new random tensors, and return all inputs and results."""
    from attnproc.kernels.triton import fused

    def randn(*shape):
        return torch.randn(shape).to(device, torch.bfloat16)

    x, branch = randn(2, batch_size, seq_len, token_stride)[..., :128]
    branch = x if is_branch_input else branch
    norm, head_norm, weight = Norm(True, eps, randn(128)), Norm(False, eps, randn(64)), randn(1, 128, 128)
    gate, scale = map(Modulation, randn(batch_size, 1, 256).chunk(2, 2))
    residual, (tensor, rows, _) = fused.add_and_normalize(
        x, branch=branch, gate=gate, norm=norm, scale=scale, output_format=OutputFormat(needs_tensor, 64)
    )
    quantized_weight = fused.activate(weight, "identity", output_format=OutputFormat(False, 64)).quantized
    product = fused.multiply_int8(rows, quantized_weight, None, torch.bfloat16)
    error = fused.check_and_repair(product, residual if tensor is None else tensor, weight[0], None, max_error)
    heads, rotary = randn(2, batch_size, seq_len, 2, 64), Rotary(*randn(2, 48, 64), "complex", rotary_start)
    fused.normalize_heads((product, branch), (head_norm, head_norm), rotary, heads.unbind())
    return x, residual, *rows, *quantized_weight, product, error, heads


def compare_with_triton_launches(run):
    """Call `run` twice on the mock driver, with each op launched by Triton and then through `run_with_replay`.

    Returns:
        For both runs and each op call in them: whether it was replayed, and both descriptions of its launches.
    """
    from attnproc.kernels.triton.fused import rows
    from tests.kernels.mock_driver import capture_launches

    def describe_call(function):
        with capture_launches() as launches:
            outputs = function() or ()
        names = {str(x.data_ptr()): f"output {index}" for index, x in enumerate(outputs) if x.numel()}
        specs = [str((x.shape, x.stride(), x.dtype)) for x in outputs]
        return outputs, [specs, *([names.get(word, word) for word in launch] for launch in launches)]

    def run_both(function, inputs, *settings):
        calls, expected = [], describe_call(function)
        outputs, actual = describe_call(
            lambda: replay.run_with_replay(lambda: calls.append(None) or function(), inputs, *settings)
        )
        comparisons.append((not calls, actual, expected[1]))
        return outputs

    comparisons = []
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(rows, "run_with_replay", run_both)
        _first_results, num_calls = run(), len(comparisons)  # They stay alive, so that the addresses change.
        run()
    return comparisons[:num_calls], comparisons[num_calls:]


def run_unusual_ops():
    """Run an op on an empty input, on an input that must be copied, and on a tensor subclass."""
    from attnproc.kernels.triton import fused

    class Subclass(torch.Tensor):
        pass

    x = torch.zeros(1, 128, 128, dtype=torch.bfloat16)
    inputs = x[:, :0], x.transpose(1, 2), x.as_subclass(Subclass)
    return [fused.activate(rows, "identity", output_format=OutputFormat(False, 64)) for rows in inputs]


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="the mock replaces libcuda.so.1")
def test_replays_equal_the_launches_of_triton_on_a_mock_driver():
    from tests.kernels.triton_compile import run_without_interpreter

    (first, second), (_, unusual) = run_without_interpreter(__name__)
    assert len(second) == 5 * len(VARIANTS) and not any(is_replayed for is_replayed, _, _ in first[:5])
    assert all(is_replayed for is_replayed, _, _ in second)
    for _, actual, expected in first + second:
        assert actual == expected and len(actual) > 1
    assert [(is_replayed, len(actual) - 1) for is_replayed, actual, _ in unusual] == [
        (False, 0),
        (False, 1),
        (False, 1),
    ]


@pytest.fixture
def replays(monkeypatch):
    """A list that receives each launch list when it is replayed."""
    replayed, original = [], replay.LaunchList.replay
    replay.clear_launch_lists()
    monkeypatch.setattr(replay.LaunchList, "replay", lambda self, *x: replayed.append(self) or original(self, *x))
    return replayed


def run_without_replay(function, *args, **kwargs):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(replay, "is_nvidia_gpu", lambda device: False)
        return function(*args, **kwargs)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_replayed_ops_give_the_same_bits_on_another_stream(replays, mode):
    with mode():
        for seed, variant in enumerate(VARIANTS, 1000):
            recorded = run_ops("cuda", **variant)
            torch.manual_seed(seed)
            expected = run_without_replay(run_ops, "cuda", **variant)
            torch.manual_seed(seed)
            replays.clear()
            with torch.cuda.stream(torch.cuda.Stream()):
                actual = run_ops("cuda", **variant)
            torch.cuda.synchronize()
            assert len(replays) == 5 and all(map(torch.equal, actual, expected))
            assert not torch.equal(actual[1], recorded[1])


@pytest.mark.gpu
def test_a_weight_on_the_cpu_is_rejected_instead_of_replayed():
    from attnproc.kernels.triton import fused

    x, weight = torch.ones(1, 4, 128, device="cuda"), torch.ones(128)
    fused.add_and_normalize(x, norm=Norm(False, 1e-6, weight.cuda()))
    with pytest.raises(attnproc.errors.KernelError, match="cpu tensor"):
        fused.add_and_normalize(x, norm=Norm(False, 1e-6, weight))


@pytest.mark.gpu
@pytest.mark.parametrize("build_case", FAMILY_BUILDERS)
def test_every_family_gives_the_same_bits_with_replays(build_case, replays, quantize_short_inputs):
    case = prepare_case(build_case, "cuda", torch.bfloat16)
    for quantize in (None, "int8"):
        setup = attnproc.optimize(case.model, Recipe(fuse=True, quantize=quantize))
        expected = run_without_replay(run_steps, case)
        replays.clear()
        assert all(map(torch.equal, run_steps(case) + run_steps(case), 2 * expected))
        assert replays and setup.acted("fuse") and setup.acted("quantize") == bool(quantize)


if __name__ == "__main__":
    from tests.kernels.mock_driver import install_mock_driver

    with tempfile.TemporaryDirectory() as directory:
        install_mock_driver(directory)
        runs = [lambda: [run_ops("cpu", **variant) for variant in VARIANTS], run_unusual_ops]
        print(json.dumps([compare_with_triton_launches(run) for run in runs]))
