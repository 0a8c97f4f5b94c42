"""The installed package must work without examples/, which the test suite has on its path."""

import ast
from pathlib import Path

import attnproc

EXAMPLES = Path(__file__).parents[2] / "examples"


def list_imported_packages(path):
    """Yield the top-level name of every import in the file, including imports inside functions."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module.partition(".")[0]


def test_package_imports_nothing_from_examples():
    example_modules = {"examples", *(path.stem for path in EXAMPLES.iterdir())}
    imported = {name for path in Path(attnproc.__file__).parent.rglob("*.py") for name in list_imported_packages(path)}
    assert "miniwan" in example_modules and "torch" in imported
    assert imported & example_modules == set()
