"""`apply` on models whose layers have no processor."""

import copy
import pickle
import re
import weakref

import plain_model
import pytest
import torch
import torch.nn.functional as F
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from plain_model import Attention, VideoModel
from torch import nn

import attnproc
from attnproc import DenseProcessor, SparseProcessor, SparseSLAProcessor, TokenLayout, compat, masks
from tests.reference import randn

pytestmark = pytest.mark.filterwarnings("error:attnproc")
SELF_ATTENTION, GRID = "blocks.*.self_attn", (4, 8, 8)
ALWAYS_SPARSE = {"min_tokens": 0, "dense_steps": 0, "dense_layers": 0}


def make_sla_processor(**settings):
    return SparseSLAProcessor(**{"sparsity": 0.5, "block_size": (64, 64), **ALWAYS_SPARSE, **settings})


class LayoutSpy:
    """A mask generator that records the step and the layout of each plan."""

    def __init__(self):
        self.calls = []

    def plan(self, q, k, v, layout, context):
        self.calls.append((context.step, layout))
        return masks.SLA(0.5, (64, 64)).plan(q, k, v, layout, context)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return VideoModel(dim=48)


def run_forward(model, t=500.0, grad=False):
    latent, text = randn(4, 4, 16, 16, dtype=torch.float32), randn(7, 32, dtype=torch.float32)
    with torch.set_grad_enabled(grad):
        return model([latent], torch.tensor([t]), [text])[0]


def get_sparse_call_counts(model):
    return [row.sparse_calls for row in attnproc.report(model).values()]


def snapshot_modules(model):
    return [
        (type(x), sorted(vars(x)), list(x._modules), len(x._forward_pre_hooks), len(x._forward_hooks))
        for x in model.modules()
    ]


def test_the_example_goes_sparse(capsys):
    plain_model.main((4, 4, 64, 64))
    assert len(re.findall(r"^blocks\.[12]\.self_attn .* 8 +2 +\d\d\.\d%", capsys.readouterr().out, re.MULTILINE)) == 2


def attend_varlen(q, k, v):
    cu_seqlens = [torch.arange(len(x) + 1, dtype=torch.int32) * x.shape[1] for x in (q, k)]
    packed = (x.flatten(0, 1) for x in (q, k, v))
    return compat.flash_attn_varlen_func(*packed, *cu_seqlens, q.shape[1], k.shape[1]).view(q.shape)


ATTENTION_FUNCTIONS = {
    "sdpa": lambda *qkv: attnproc.sdpa(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2),
    "sageattn": lambda *qkv: compat.sageattn(*qkv, tensor_layout="NHD"),
    "flash_attn_func": compat.flash_attn_func,
    "flash_attn_varlen_func": attend_varlen,
}


@pytest.mark.parametrize("function_name", [*ATTENTION_FUNCTIONS, "assigned"])
def test_each_function_gives_the_same_sparse_result(model, monkeypatch, function_name):
    stock = run_forward(model)
    attnproc.apply(model, make_sla_processor(), layers=SELF_ATTENTION)
    expected = run_forward(model)
    monkeypatch.setattr("attnproc.integrations.sdpa.MIN_SEQ_LEN", 1)
    monkeypatch.setenv("ATTNPROC_BACKEND", "torch")  # Ensures that no call falls back to SDPA.
    if function_name == "assigned":
        monkeypatch.setattr(F, "scaled_dot_product_attention", attnproc.sdpa)
    else:
        monkeypatch.setattr(Attention, "compute_attention", staticmethod(ATTENTION_FUNCTIONS[function_name]))
    torch.testing.assert_close(run_forward(model), expected)
    assert get_sparse_call_counts(model) == [1, 1, 1] and not torch.allclose(expected, stock, atol=1e-3)


@pytest.mark.parametrize("layers", [SELF_ATTENTION, "blocks.*", None])
def test_remove_and_context_exit_restore_the_model(model, layers):
    stock, before, keys = run_forward(model), snapshot_modules(model), list(model.state_dict())
    with attnproc.apply(model, make_sla_processor(), layers=layers):
        sparse = run_forward(model)
        assert sum(get_sparse_call_counts(model)) == 3 and list(model.state_dict()) == keys
        with attnproc.remove(model):
            assert torch.equal(run_forward(model), stock) and snapshot_modules(model) == before
        assert torch.equal(run_forward(model), sparse)
    assert torch.equal(run_forward(model), stock) and snapshot_modules(model) == before


def test_warmup_and_plan_reuse_follow_the_declared_steps(model):
    spy = LayoutSpy()
    attnproc.apply(model, SparseProcessor(spy, min_tokens=0, dense_steps=0.34, refresh_steps=3), layers=SELF_ATTENTION)
    for _ in attnproc.steps(model, range(6)):
        run_forward(model)
    assert get_sparse_call_counts(model) == [0, 4, 4]
    assert spy.calls == [(step, TokenLayout(GRID)) for step in (2, 2, 5, 5)]


@pytest.mark.parametrize("layers", ["blocks.2.self_attn", "blocks.2", "blocks.2.*", [2]])
def test_single_selected_layer_keeps_its_block_index(model, layers):
    attnproc.apply(model, make_sla_processor(dense_layers=2), layers=layers)
    run_forward(model)
    assert attnproc.report(model).sparse_calls == 1


def test_a_dict_and_a_second_apply_change_single_layers(model):
    attnproc.apply(model, {SELF_ATTENTION: make_sla_processor(), "blocks.0.self_attn": DenseProcessor()})
    attnproc.apply(model, None, layers="blocks.1.*")
    run_forward(model)
    rows = attnproc.report(model)
    assert {name: row.sparse_calls for name, row in rows.items()} == {"blocks.0.self_attn": 0, "blocks.2.self_attn": 1}


class JointBlock(nn.Module):
    """Self-attention over target and text tokens, in a class whose name does not mention attention."""

    def forward(self, x):
        x = x.unflatten(2, (2, -1)).transpose(1, 2)
        return F.scaled_dot_product_attention(x, x, x).transpose(1, 2).flatten(2)


class JointModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([JointBlock()])

    def forward(self, target, text, size):
        return self.layers[0](torch.cat([target, text], 1))


@pytest.mark.parametrize("source", ["steps", "register_model"])
def test_the_layout_comes_from_the_loop_or_from_register_model(source):
    model, spy, layout = type("Mine", (JointModel,), {})(), LayoutSpy(), TokenLayout(GRID, suffix=9)
    if source == "register_model":
        attnproc.register_model(type(model), grid=lambda model, inputs: inputs["size"], text="last")
    attnproc.apply(model, SparseProcessor(spy, **ALWAYS_SPARSE), layers="layers.*")
    for _ in attnproc.steps(model, range(1), layout if source == "steps" else None):
        model(randn(1, 256, 32), randn(1, 9, 32), GRID)
    assert spy.calls == [(0, layout)]


@pytest.mark.skipif(not hasattr(torch.overrides, "redispatch_function"), reason="needs a newer torch")
def test_torch_multihead_attention_goes_sparse():
    model = nn.TransformerEncoderLayer(32, 2, 32, dropout=0.0, batch_first=True)
    attnproc.apply(model, make_sla_processor())
    for _ in attnproc.steps(model, range(1), TokenLayout(GRID)):
        model(randn(1, 256, 32, dtype=torch.float32))
    assert get_sparse_call_counts(model) == [1]


def test_gradients_are_those_of_stock_at_sparsity_zero(model):
    def compute_gradient():
        return torch.autograd.grad(run_forward(model, grad=True).square().sum(), model.patch_embedding.weight)

    stock = compute_gradient()
    with attnproc.apply(model, make_sla_processor(sparsity=0), layers=SELF_ATTENTION):
        torch.testing.assert_close(compute_gradient(), stock, atol=1e-4, rtol=1e-5)
    attnproc.apply(model, make_sla_processor(), layers=SELF_ATTENTION)
    assert compute_gradient()[0].isfinite().all() and get_sparse_call_counts(model) == [1, 1, 1]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copy_is_independent_of_the_original(model, clone):
    stock = run_forward(model)
    attnproc.apply(model, make_sla_processor(), layers=SELF_ATTENTION)
    sparse, model_copy = run_forward(model), clone(model)
    attnproc.remove(model)
    nn.init.zeros_(model.blocks[0].self_attn.o.weight)
    assert torch.equal(run_forward(model_copy), sparse) and get_sparse_call_counts(model_copy) == [1, 1, 1]
    attnproc.remove(model_copy)
    assert torch.equal(run_forward(model_copy), stock)


def test_del_frees_the_model():
    model = VideoModel(dim=48)
    attnproc.apply(model, make_sla_processor(), layers=SELF_ATTENTION)
    run_forward(model)
    layer = weakref.ref(model.blocks[0].self_attn)
    del model
    assert layer() is None


def test_offloading_hooks_can_be_added_and_removed_in_any_order(model):
    first, second = (block.self_attn for block in model.blocks[:2])
    stock = run_forward(model)
    add_hook_to_module(first, ModelHook())
    attnproc.apply(model, make_sla_processor(), layers=SELF_ATTENTION)
    add_hook_to_module(second, ModelHook())
    remove_hook_from_module(first)
    run_forward(model)
    assert get_sparse_call_counts(model) == [1, 1, 1]
    attnproc.remove(model)
    assert torch.equal(run_forward(model), stock)


@pytest.mark.parametrize(("function_name", "layers"), [("sdpa", SELF_ATTENTION), ("sageattn", "blocks.*")])
def test_compiled_blocks_share_one_graph_and_follow_the_steps(model, monkeypatch, function_name, layers):
    monkeypatch.setattr(Attention, "compute_attention", staticmethod(ATTENTION_FUNCTIONS[function_name]))
    monkeypatch.setattr("attnproc.integrations.sdpa.MIN_SEQ_LEN", 1)
    attnproc.apply(model, make_sla_processor(dense_steps=1), layers=layers)
    eager = [run_forward(model) for _ in attnproc.steps(model, range(2))]
    graphs = []
    torch.compiler.reset()

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for block in model.blocks:
        block.compile(fullgraph=True, backend=backend)
    torch.testing.assert_close([run_forward(model) for _ in attnproc.steps(model, range(2))], eager)
    assert get_sparse_call_counts(model) == [1, 1, 1] and len(graphs) == 1


def test_layer_that_never_calls_sdpa_warns(model, monkeypatch):
    monkeypatch.setattr(Attention, "compute_attention", lambda self, q, k, v: q)
    attnproc.apply(model, make_sla_processor(), layers=SELF_ATTENTION)
    with pytest.warns(UserWarning, match=r"blocks.0.self_attn: Attention never calls .* attnproc.compat"):
        run_forward(model)


def test_layers_that_the_model_never_calls_warn():
    model = JointModel()
    model.layers[0].weights = Attention(32, 2)
    attnproc.apply(model, make_sla_processor())
    with pytest.warns(UserWarning, match="never called its Attention"):
        model(randn(1, 256, 32), randn(1, 9, 32), GRID)


def test_invalid_arguments_leave_the_model_unchanged(model):
    before = snapshot_modules(model)
    for processor, layers, message in [
        (make_sla_processor(), ["blocks.*", "nothing"], "'nothing' matches no attention layer"),
        (make_sla_processor(), ["blocks.0", "blocks.0.self_attn"], "matches no attention layer"),
        (lambda attn, x: x, SELF_ATTENTION, "only attnproc's processors"),
    ]:
        with pytest.raises(ValueError, match=message):
            attnproc.apply(model, processor, layers=layers)
        assert snapshot_modules(model) == before
    with pytest.raises(ValueError, match="Name the modules that call"):
        attnproc.apply(JointModel(), make_sla_processor())
