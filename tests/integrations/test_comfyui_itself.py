"""The node in real ComfyUI, on a CPU. Set COMFYUI_PATH to a checkout whose requirements are installed."""

import asyncio
import json
import logging
import math
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F

from attnproc import TokenLayout
from attnproc.cli.main import main
from attnproc.integrations.comfyui import hook
from attnproc.integrations.comfyui.device_state import DeviceStats
from attnproc.integrations.comfyui.node import METHODS
from tests.integrations.comfy_mock import OVERRIDE, WITHOUT_PACKAGES, WORKFLOWS
from tests.integrations.comfy_models import CASES, FRAME_LENGTH, GUIDE, build_patcher, run_sampler

pytestmark = pytest.mark.skipif("COMFYUI_PATH" not in os.environ, reason="COMFYUI_PATH is not set")
WAN = CASES["wan"]


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    """ComfyUI's node classes, including the one that `attnproc comfyui` installs."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.syspath_prepend(os.environ["COMFYUI_PATH"])
        from comfy.cli_args import args

        args.cpu = args.use_pytorch_cross_attention = True
        import nodes

        (directory := tmp_path_factory.mktemp("comfy") / "custom_nodes").mkdir()
        main(["comfyui", str(directory.parent)])
        assert asyncio.run(nodes.load_custom_node(str(next(directory.iterdir()))))
        yield nodes.NODE_CLASS_MAPPINGS


@pytest.fixture
def apply_node(nodes, caplog):
    caplog.set_level(logging.INFO, "attnproc")
    return lambda model, **inputs: nodes["AttnprocAttention"]().patch(model, min_tokens=0, **inputs)[0]


@pytest.fixture(scope="module", params=CASES)
def family(nodes, request):
    from comfy.model_base import WAN21

    case = CASES[request.param]
    if callable(case.conditioning):
        case = case._replace(conditioning=case.conditioning())
    if "context_latents" in case.conditioning and "context_latents" not in WAN21.extra_conds.__code__.co_consts:
        pytest.skip("this ComfyUI's Wan takes no context_latents")
    return build_patcher(case), case


@pytest.fixture(scope="module")
def wan(nodes):
    return build_patcher(WAN)


@pytest.fixture
def layouts(monkeypatch):
    recorded_layouts, sparse = [], DeviceStats.add_sparse_call
    monkeypatch.setattr(
        DeviceStats, "add_sparse_call", lambda *args: (recorded_layouts.append(args[2]), sparse(*args))[1]
    )
    return recorded_layouts


def add_attention_spy(model, callback):
    """Return a clone of `model` that passes each attention call, its output and its options to `callback`."""

    def override(func, *args, **kwargs):
        out = func(*args, **kwargs)
        callback(hook.parse_call(*args, **kwargs), out, kwargs["transformer_options"])
        return out

    model = model.clone()
    model.model_options["transformer_options"][OVERRIDE] = override
    return model


def test_sparsity_zero_matches_the_unpatched_model(apply_node, family, layouts):
    """The sparse kernel does run, so the summation order may differ."""
    model, case = family
    actual = run_sampler(apply_node(model, sparsity=0.0, start=0), case)
    torch.testing.assert_close(actual, run_sampler(model, case), atol=2e-5, rtol=1e-5)
    assert layouts


@pytest.mark.parametrize("method", METHODS)
def test_sparsity_zero_matches_the_unpatched_model_for_every_method(apply_node, wan, method):
    actual = run_sampler(apply_node(wan, method=method, sparsity=0.0), WAN, cfg=4.0)
    torch.testing.assert_close(actual, run_sampler(wan, WAN, cfg=4.0), atol=2e-5, rtol=0)


def test_expected_layouts_match_the_keys_that_depend_on_the_noise(family):
    """In the first block, only the target's keys can depend on the target's noise."""
    (model, case), keys = family, []
    layout, target_length = case.layout, math.prod(case.layout.grid)
    if case.config.get("n_refiner_layers"):
        pytest.skip("the refiner spreads the noise to the padding")
    for noise_offset in (0, 1):
        calls = []
        run_sampler(
            add_attention_spy(model, lambda call, *_, calls=calls: calls.append(call.k.clone())),
            case,
            1,
            noise_offset=noise_offset,
        )
        keys.append(next(k for k in calls if k.shape[2] >= target_length))
    is_changed = (keys[0] != keys[1]).any(3).any(1)[0].tolist()
    assert is_changed == [False] * layout.prefix + [True] * target_length + [False] * layout.suffix


@pytest.mark.parametrize("references", ["exact", "sparse"])
def test_only_target_tokens_are_sparse(apply_node, family, layouts, references, caplog):
    (model, case), errors = family, []
    layout = case.layout
    if references == "sparse" and any(case.reference_counts):
        layout = TokenLayout(None, layout.prefix - case.reference_counts[0], layout.suffix - case.reference_counts[1])

    def compare(call, out, options):
        exact = F.scaled_dot_product_attention(call.q, call.k, call.v, call.mask).transpose(1, 2).flatten(2)
        error = ((out.transpose(1, 2).flatten(2) if call.skip_output_reshape else out) - exact).abs().amax((0, 2))
        if len(layouts) > len(errors):
            errors.append(error)
        else:
            assert error.max() < 1e-4

    run_sampler(apply_node(add_attention_spy(model, compare), sparsity=0.7, references=references), case)
    assert set(layouts) == {layout} and "steps 2 to 2 of 2 sparse in 2 of 3 blocks" in caplog.text
    for error in errors:
        before, target, after = error.tensor_split([layout.prefix, len(error) - layout.suffix])
        assert (before < 1e-4).all() and (after < 1e-4).all() and target.max() > 1e-3


def test_flux_3_is_sparse_in_its_image_blocks_and_its_joint_blocks(apply_node, layouts, caplog):
    case = CASES["flux 3"]
    model = build_patcher(case._replace(config=case.config | {"depth": 2}))
    run_sampler(apply_node(model), case)
    assert layouts == [TokenLayout(case.layout.grid)] + [case.layout] * 3
    assert "sparse in 4 of 5 blocks" in caplog.text


@pytest.mark.parametrize("name", ["flux", "z-image", "flux 3", "h3"])
def test_seamless_tiling_keeps_its_effect_and_is_named_in_the_log(apply_node, name, caplog):
    pytest.importorskip("comfy.ldm.modules.torus", reason="this ComfyUI has no seamless tiling")
    model = build_patcher(case := CASES[name])
    untiled = run_sampler(model, case)
    model.model_options["transformer_options"]["seamless_tiling"] = (True, True)
    expected = run_sampler(model, case)
    assert torch.equal(run_sampler(apply_node(model), case), expected) and not torch.equal(expected, untiled)
    assert "because Seamless Tiling computes this model's attention" in caplog.text


def test_ltx_guide_below_full_strength_stays_exact(apply_node, caplog):
    entry = {"pre_filter_count": FRAME_LENGTH, "strength": 0.5}
    case = CASES["ltx"]._replace(conditioning=GUIDE | {"guide_attention_entries": [entry]})
    model = build_patcher(case)
    assert torch.equal(run_sampler(apply_node(model), case), run_sampler(model, case))
    assert re.search("the latent and its references attend in separate calls|a mask other than", caplog.text)


@pytest.mark.parametrize(("method", "sampler"), [("cluster", "euler"), ("svg", "heun"), ("sla", "dpmpp_2s_ancestral")])
def test_only_steps_between_start_and_end_are_sparse(apply_node, wan, layouts, method, sampler, caplog):
    steps, before = set(), run_sampler(wan, WAN, 5, sampler, 4.0)

    def record_step(call, out, options):
        if layouts:
            steps.add(int((options["sample_sigmas"] >= options["sigmas"][0]).sum()) - 1)
        layouts.clear()

    actual = run_sampler(
        apply_node(add_attention_spy(wan, record_step), method=method, sparsity=0.6, start=0.4, end=0.8),
        WAN,
        5,
        sampler,
        4.0,
    )
    assert steps == {2, 3} and (actual - before).abs().max() > 1e-3
    assert "steps 3 to 4 of 5 sparse in 2 of 3 blocks" in caplog.text
    assert torch.equal(run_sampler(wan, WAN, 5, sampler, 4.0), before)


@pytest.mark.parametrize(
    ("sampler_arguments", "expected"),
    [
        ({}, "steps 3 to 10 of 10"),
        ({"last_step": 5}, "steps 2 to 5 of 5"),
        ({"start_step": 5}, "steps 1 to 5 of 5"),
        ({"start_step": 1}, "steps 2 to 9 of 9"),
        ({"denoise": 0.5}, "steps 1 to 10 of 10"),
    ],
)
def test_steps_before_a_samplers_first_sigma_count_as_warmup(apply_node, wan, sampler_arguments, expected, caplog):
    run_sampler(apply_node(wan), WAN, 10, **sampler_arguments)
    assert expected in caplog.text


def test_the_cache_skips_steps_of_every_family(apply_node, family, caplog):
    (model, case), sigmas = family, set()
    counted = add_attention_spy(model, lambda call, out, options: sigmas.add(options["sigmas"][0].item()))
    actual, stock = (
        run_sampler(apply_node(counted, method="dense", cache="balanced"), case, 20),
        run_sampler(model, case, 20),
    )
    assert len(sigmas) < 20 and f"The cache skipped {20 - len(sigmas)} of 20 steps" in caplog.text
    assert (actual - stock).norm() < (run_sampler(model, case, 20, noise_offset=1) - stock).norm()


def test_the_cache_leaves_an_ancestral_sampler_alone(apply_node, wan, caplog):
    actual = run_sampler(apply_node(wan, method="dense", cache="fast"), WAN, 20, "euler_ancestral")
    torch.testing.assert_close(actual, run_sampler(wan, WAN, 20, "euler_ancestral"), atol=1e-4, rtol=0)
    assert "The cache skipped 0 of 20 steps: the predictions do not explain" in caplog.text


def test_containers_reach_comfyuis_own_kernel(nodes, monkeypatch):
    from comfy.ldm.modules import attention

    case, calls = CASES["h3"], []
    model = build_patcher(case)

    def kernel(q, k, v, *args, **kwargs):
        calls.append(q.peek().shape[2])
        return attention.optimized_attention(q.take(), k.take(), v.take(), *args, **kwargs)

    monkeypatch.setattr(attention.optimized_attention, "container_function", kernel)
    stock, expected = run_sampler(model, case), calls.copy()
    calls.clear()
    (short,) = nodes["AttnprocAttention"]().patch(model)
    assert torch.equal(run_sampler(short, case), stock) and calls == expected and len(calls) >= 6


def test_compile_node_gives_the_eager_result(apply_node, wan, layouts):
    from comfy_api.torch_helpers import set_torch_compile_wrapper

    patched = apply_node(wan, sparsity=0.6)
    eager = run_sampler(patched, WAN)
    set_torch_compile_wrapper(patched, backend="eager")
    torch.testing.assert_close(run_sampler(patched, WAN), eager, atol=1e-4, rtol=1e-4)
    assert len(layouts) == 4


def test_node_runs_in_a_validated_workflow(nodes, wan, monkeypatch, caplog):
    """ComfyUI checks the widgets' values and calls the node, as it does when the user presses Run."""
    import execution

    results = []

    class Source:
        RETURN_TYPES, FUNCTION = ("MODEL",), "run"
        INPUT_TYPES = staticmethod(lambda: {"required": {}})
        run = staticmethod(lambda: (wan,))

    class Sink:
        RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True
        INPUT_TYPES = staticmethod(lambda: {"required": {"model": ("MODEL",)}})
        run = staticmethod(lambda model: results.append(run_sampler(model, WAN)) or ())

    monkeypatch.setitem(nodes, "Source", Source)
    monkeypatch.setitem(nodes, "Sink", Sink)
    widgets = {"method": "svg", "sparsity": 0.5, "start": 0, "end": 1, "precision": "auto", "min_tokens": 0}
    workflow = {
        "1": {"class_type": "Source", "inputs": {}},
        "2": {"class_type": "AttnprocAttention", "inputs": {"model": ["1", 0], **widgets}},
        "3": {"class_type": "Sink", "inputs": {"model": ["2", 0]}},
    }
    valid, error, outputs, _ = asyncio.run(execution.validate_prompt("run", workflow, None))
    assert valid, error
    caplog.set_level(logging.INFO, "attnproc")
    limits = {"lru": 0, "ram": 0, "ram_inactive": 0}
    executor = execution.PromptExecutor(Mock(client_id=None), execution.CacheType.CLASSIC, limits)
    executor.execute(workflow, "run", {}, outputs)
    # Where the executor reports success differs between ComfyUI versions, so the sink's result is checked instead.
    assert len(results) == 1 and "svg at sparsity 0.5: steps 1 to 2 of 2 sparse in 2 of 3 blocks" in caplog.text


def convert_to_prompt(workflow, nodes):
    """Convert a workflow to the prompt that the browser sends. Widget values are positional, and a seed has two."""
    sources, prompt = {link[0]: [str(link[1]), link[2]] for link in workflow["links"]}, {}
    for node in workflow["nodes"]:
        inputs, values = {x["name"]: sources[x["link"]] for x in node["inputs"]}, iter(node["widgets_values"])
        kinds = nodes[node["type"]].INPUT_TYPES()
        for name, (kind, *options) in (kinds["required"] | kinds.get("optional", {})).items():
            if isinstance(kind, list) or kind in ("INT", "FLOAT", "STRING", "BOOLEAN") or "COMBO" in kind:
                if (value := next(values, None)) is not None:
                    inputs[name] = value
                if options and options[0].get("control_after_generate"):
                    next(values)
        assert not list(values)
        prompt[str(node["id"])] = {"class_type": node["type"], "inputs": inputs}
    return prompt


@pytest.mark.parametrize("path", WORKFLOWS, ids=lambda path: path.stem)
def test_comfyui_accepts_the_example_workflows(nodes, path, monkeypatch):
    import execution
    import folder_paths

    for name in ("model_advanced", "hunyuan", "sd3", "video"):
        file = Path(os.environ["COMFYUI_PATH"], "comfy_extras", f"nodes_{name}.py")
        assert asyncio.run(sys.modules["nodes"].load_custom_node(str(file), module_parent="comfy_extras"))
    workflow = json.loads(path.read_bytes())
    files = [x for node in workflow["nodes"] for x in node["widgets_values"] if str(x).endswith(".safetensors")]
    monkeypatch.setattr(folder_paths, "get_filename_list", lambda directory: list(files))
    prompt = convert_to_prompt(workflow, nodes)
    valid, error, _, node_errors = asyncio.run(execution.validate_prompt("run", prompt, None))
    assert valid and not node_errors, (error, node_errors)
    next(x for x in prompt.values() if x["class_type"] == "AttnprocAttention")["inputs"]["cache"] = "always"
    assert not asyncio.run(execution.validate_prompt("run", prompt, None))[0]


def test_bundle_runs_without_attnproc_installed(tmp_path):
    main(["comfyui", "--bundle", str(directory := tmp_path / "custom_nodes" / "comfyui-attnproc")])
    program = f"""{WITHOUT_PACKAGES}
import asyncio, logging, tests  # ComfyUI has a package of that name too.
sys.path.insert(0, {os.environ["COMFYUI_PATH"]!r})
from comfy.cli_args import args
args.cpu = True
import nodes
from comfy_config.config_parser import extract_node_configuration
assert extract_node_configuration({str(directory)!r}).tool_comfy.display_name
assert asyncio.run(nodes.load_custom_node({str(directory)!r}))
assert sys.modules["attnproc"].__file__.startswith({str(directory)!r})
from tests.integrations.comfy_models import CASES, build_patcher, run_sampler
logging.basicConfig(level=logging.INFO, force=True)
(model,) = nodes.NODE_CLASS_MAPPINGS["AttnprocAttention"]().patch(build_patcher(CASES["wan"]), min_tokens=0)
run_sampler(model, CASES["wan"])
"""
    process = subprocess.run(
        [sys.executable, "-c", program], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert process.returncode == 0 and "steps 2 to 2 of 2 sparse" in process.stderr, process.stderr
