"""The manual's Python runs, its links resolve, and it quotes only messages that the package contains."""

import ast
import functools
import re
from pathlib import Path

import diffusers
import plain_model
import pytest
import torch
import torch.nn.functional as F

import attnproc
from attnproc.backends import ranking
from tests.models import tiny

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8")
    for pattern in ("*.md", "docs/*.md", "attnproc/**/*.md")
    for path in sorted(ROOT.glob(pattern))
}
BLOCK = re.compile(r"(<!-- not run: .+ -->\n)?```python\n((?s:.*?))```")
GRID = (3, 8, 12)


class SmallWan(diffusers.WanPipeline):
    """Wan 2.2's pipeline, whose default clip is small."""

    __call__ = functools.partialmethod(
        diffusers.WanPipeline.__call__, num_frames=9, height=64, width=96, num_inference_steps=4, guidance_scale=1,
        max_sequence_length=8,
    )  # fmt: skip


@pytest.fixture(scope="module")
def pipeline_directory(tmp_path_factory):
    tiny.save_wan_pipeline(path := tmp_path_factory.mktemp("wan"))
    return path


def build_namespace(page, pipeline_directory):
    """Return the variables that the code on `page` assumes to exist."""
    # Without patches a clip has the same tokens and a quarter of the pixels, whose decoding is what takes time.
    first, second = (tiny.build_wan(num_layers=8, num_attention_heads=4, patch_size=(1, 1, 1)).model for _ in range(2))
    pipe = SmallWan.from_pretrained(pipeline_directory, transformer=first, transformer_2=second, boundary_ratio=0.5)
    pipe.set_progress_bar_config(disable=True)
    if page == "docs/notebook.md":
        attnproc.apply(pipe, attnproc.SparseSVGProcessor())
        pipe("A cat")
    case = tiny.build_wan()
    grid = (21, 30, 52) if page == "docs/methods.md" else GRID
    q, k, v = torch.randn(3, 1, grid[0] * grid[1] * grid[2], 1, 16)
    return dict(
        {name: getattr(attnproc, name) for name in attnproc.__all__}, attnproc=attnproc, torch=torch,
        pipe=pipe, prompt="A cat", q=q, k=k, v=v, layout=attnproc.TokenLayout(grid),
        model=plain_model.VideoModel() if page == "docs/integrations.md" else case.model,
        MyTransformer3DModel=type("MyTransformer3DModel", (torch.nn.Module,), {}),
        timesteps=torch.tensor([900.0, 600, 300]), windows=range(2), shape=(1, 4, 3, 16, 24),
        text=torch.randn(1, 7, 8), loader=[case.inputs], loss=torch.sum,
    )  # fmt: skip


@pytest.mark.filterwarnings("ignore:attnproc")
@pytest.mark.parametrize("page", [name for name, text in PAGES.items() if BLOCK.search(text)])
def test_the_python_of_a_page_runs_from_top_to_bottom(page, pipeline_directory, compiler, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        ranking, "LONG_SEQ_LEN_ON_SLOWER_GPUS", 0
    )  # The tiny clip then counts as long, and goes sparse.
    monkeypatch.setattr(F, "scaled_dot_product_attention", F.scaled_dot_product_attention)  # One page replaces it.
    namespace = build_namespace(page, pipeline_directory)
    for match in BLOCK.finditer(PAGES[page]):
        code = compile("\n" * PAGES[page].count("\n", 0, match.start(2)) + match[2], ROOT / page, "exec")
        if not match[1]:
            exec(code, namespace)
            namespace["pipe"]("A cat", output_type="latent")  # A reader generates between the blocks.


def get_heading_anchors(text):
    titles = re.findall(r"^#+ (.*)", re.sub(r"(?s)```.*?```", "", text), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_leads_to_a_file_and_a_heading():
    links = [(page, *x) for page, text in PAGES.items() for x in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text)]
    broken = []
    for page, file, anchor in links:
        target = (ROOT / page).parent / file if file else ROOT / page
        if not target.exists() or (anchor and anchor not in get_heading_anchors(target.read_text("utf-8"))):
            broken.append(f"{page}: {file}#{anchor}")
    assert links and broken == []


def test_every_quoted_message_is_in_the_source():
    nodes = (x for path in (ROOT / "attnproc").rglob("*.py") for x in ast.walk(ast.parse(path.read_bytes())))
    strings = "\n".join(x.value for x in nodes if isinstance(x, ast.Constant) and isinstance(x.value, str))
    tables = PAGES["docs/troubleshooting.md"] + PAGES["docs/comfyui.md"].partition("## Troubleshooting")[2]
    cells = re.findall(r"^\| (`.*?) \|", tables, re.MULTILINE)
    quotes = [part for cell in cells for quote in re.findall("`(.*?)`", cell) for part in quote.split(" … ")]
    assert quotes and [x for x in quotes if x not in strings] == []
