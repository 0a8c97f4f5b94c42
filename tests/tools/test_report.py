import math
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import attnproc
from attnproc import LayerReport, Plan, SparseProcessor, SparseSLAProcessor, SparseSVGProcessor
from attnproc.tools.mask_plots import get_exact_keys
from attnproc.tools.report import Report
from attnproc.tools.table import Table
from tests.models.tiny import ALWAYS_SPARSE, SMALL_BLOCKS, build_flux, build_wan
from tests.models.zoo import build_lumina2, build_prx, build_skyreels


def test_table_shows_backend_counts_density_and_reason(pipe, arguments):
    attnproc.apply(pipe, SparseSLAProcessor(sparsity=0.75, min_tokens=0))
    assert "not called yet" in repr(attnproc.report(pipe))
    pipe(**arguments)
    report = attnproc.report(pipe.transformer)
    top, header, _, *lines = repr(report).splitlines()
    assert top == "5 steps: 1 dense (0), 4 sparse (1-4); blocks not compiled." and top in report._repr_html_()
    assert header.split()[:7] == ["layer", "processor", "backend", "precision", "sparse", "dense", "density"]
    assert lines[2].split()[:8] == [
        "blocks.1.attn1", "SparseSLAProcessor(sparsity=0.75,", "min_tokens=0)", "torch", "full", "4", "1", "25.0%",
    ]  # fmt: skip
    assert "dense_layers=1" in lines[0]
    assert (report.sparse_calls, report.density) == (4, 0.25)


def test_time_is_a_column_only_on_request(pipe, arguments):
    attnproc.apply(pipe, attnproc.DenseProcessor())
    pipe(**arguments)
    assert ">ms<" not in attnproc.report(pipe)._repr_html_()
    with attnproc.record(time=True):
        pipe(**arguments)
    assert ">ms<" in attnproc.report(pipe)._repr_html_()


def test_layer_names_accept_the_same_forms_as_apply(pipe):
    assert "No layer" in repr(attnproc.report(pipe))
    attnproc.apply(pipe, attnproc.DenseProcessor())
    report = attnproc.report(pipe)
    assert report["blocks.1.attn1.processor"] is report["transformer.blocks.1.attn1"]
    with pytest.raises(KeyError, match=r"blocks\.0\.attn2"):
        report["blocks.9.attn1"]
    row = LayerReport(processor=None)
    with pytest.raises(KeyError):
        Report({"transformer.a": row, "transformer_2.a": row})["a"]


def test_names_are_escaped_in_html_and_terminal_output():
    report = Report({"<script>\x1b[2J\n": LayerReport(processor=attnproc.DenseProcessor(), reason="<b>")})
    assert "&lt;script&gt;" in report._repr_html_()
    assert "<script>" not in report._repr_html_() and "<b>" not in report._repr_html_()
    assert "\x1b" not in repr(report) and len(repr(report).splitlines()) == 4


def test_numbers_align_to_the_right():
    assert Table(["name", "value"], [["a", "1"], ["b", "-"]]).to_text().splitlines()[2:] == [
        "a         1",
        "b         -",
    ]


@given(tokens=st.integers(1, 300), seed=st.integers(0, 99), ordered=st.booleans())
def test_the_keys_drawn_are_those_that_the_kernel_attends(tokens, seed, ordered):
    torch.manual_seed(seed)
    orders = {name: torch.randperm(tokens)[None, None] for name in ("query_order", "key_order") if ordered}
    mask = torch.rand(1, 1, -(-tokens // 64), -(-tokens // 128)) < 0.5
    plan, token = Plan(block_mask=mask, block_size=(64, 128), **orders), seed % tokens
    flat, identity = torch.zeros(1, tokens, 1, tokens), torch.eye(tokens)[None, :, None]
    weights = attnproc.sparse_attention(flat, flat, identity, plan)[0, token, 0]
    assert torch.equal(get_exact_keys(plan, token)[:tokens], weights > 0)


class OwnBlock:
    def plan(self, q, k, v, layout, context=None):
        return Plan(block_mask=torch.eye(-(-q.shape[1] // 64), dtype=torch.bool)[None, None], block_size=(64, 64))


def test_frame_plot_marks_the_keys_that_the_query_attends_to(pipe, arguments):
    attnproc.apply(pipe, SparseProcessor(OwnBlock(), **ALWAYS_SPARSE))
    pipe(**arguments)
    mask, frames = attnproc.plot_masks(pipe, layers=[1], query=(2, 5, 3)).axes
    assert (mask.images[0].get_array() == torch.eye(8).numpy()).all()
    sheet = frames.images[0].get_array().filled(0)
    column, row = frames.lines[0].get_xydata()[0].astype(int)
    assert sheet.sum() == sheet[row - 1 : row + 3, column - 3 : column + 13].sum() == 64


@pytest.mark.parametrize(
    ("make", "frames"), [(build_prx, "frames 0 to 0"), (lambda: build_skyreels(num_frame_per_block=2), "frames 0 to 5")]
)
def test_frame_plot_uses_the_key_layout(make, frames):
    case = make()
    attnproc.apply(case.model, SparseSLAProcessor(**ALWAYS_SPARSE, **SMALL_BLOCKS))
    case()
    row, sheet = (
        attnproc.report(case.model)[case.layer],
        attnproc.plot_masks(case.model, case.layer, query=(0, 0, 0)).axes[1],
    )
    keys = get_exact_keys(row.plan, 0)[row.key_layout.prefix :][: math.prod(row.key_layout.grid)]
    assert frames in sheet.get_title() and sheet.images[0].get_array().sum() == keys.sum()


@pytest.mark.parametrize(("family", "axes"), [(build_wan, 8), (build_flux, 8), (build_lumina2, 6)])
def test_one_row_per_layer_and_head(family, axes, tmp_path):
    case = family()
    attnproc.apply(case.model, SparseSLAProcessor(**ALWAYS_SPARSE, **SMALL_BLOCKS))
    case()
    figure = attnproc.plot_masks(case.model, heads=[0, 1])
    assert len(figure.axes) == axes
    figure.savefig(tmp_path / "masks.png", dpi=20)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(layers="*attn2"), "none of these layers"),
        (dict(layers="nothing"), "matches no attention layer"),
        (dict(heads=2), r"record\(heads=3\)"),
        (dict(heads=-1), "heads"),
        (dict(heads=[]), "1 to 48 rows"),
        (dict(heads=range(10**9)), "1 to 48 rows"),
        (dict(query=(6, 0, 0)), "frame"),
        (dict(query=5), "frame, row, column"),
    ],
)
def test_invalid_plot_arguments_raise(options, message):
    case = build_wan()
    attnproc.apply(case.model, SparseSVGProcessor(**ALWAYS_SPARSE))
    case()
    with pytest.raises(ValueError, match=message):
        attnproc.plot_masks(case.model, **options)


def test_a_missing_extra_is_named(monkeypatch):
    case = build_wan()
    attnproc.apply(case.model, SparseSVGProcessor(**ALWAYS_SPARSE))
    case()
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="`plot` extra"):
        attnproc.plot_masks(case.model)
