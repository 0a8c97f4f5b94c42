"""The direction of imports, which docs/architecture.md describes."""

import ast
import graphlib
from collections import Counter
from pathlib import Path

import attnproc

PACKAGE = Path(attnproc.__file__).parent
# Each part may import those of earlier layers. The command line may import the package itself.
LAYERS = [
    "internals",
    "errors checks layout saving stored tensor_checks warn",
    "patching",
    "plan",
    "call",
    "kernels",
    "masks backends vae",
    "ops",
    "parallel runtime",
    "models trained caching compat",
    "processors quantization",
    "blocks",
    "recipes",
    "tools integrations",
    "__init__",
    "cli",
    "__main__",
]
TREES = {
    ".".join(file.relative_to(PACKAGE).with_suffix("").parts): ast.parse(file.read_bytes())
    for file in PACKAGE.rglob("*.py")
}


def find_imports(tree):
    """Yield the package's modules that `tree` imports, also inside functions and under TYPE_CHECKING."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom | ast.Import):
            for alias in node.names:
                parts = ".".join(filter(None, [getattr(node, "module", None), alias.name])).split(".")
                if parts[0] == "attnproc":
                    stems = [parts[1:end] for end in range(len(parts), 0, -1)]
                    names = (".".join(stem + tail) for stem in stems for tail in ([], ["__init__"]))
                    yield next(name for name in names if name in TREES)


def test_parts_import_only_earlier_ones():
    row = {part: index for index, parts in enumerate(LAYERS) for part in parts.split()}
    pairs = {
        (name.split(".")[0], other.split(".")[0], name) for name, tree in TREES.items() for other in find_imports(tree)
    }
    assert [(name, other) for own, other, name in pairs if own != other and row[other] >= row[own]] == []


def test_no_modules_import_each_other():
    graph = {name: set(find_imports(tree)) - {name} for name, tree in TREES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(TREES)


def test_each_class_has_a_name_of_its_own():
    names = Counter(node.name for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
