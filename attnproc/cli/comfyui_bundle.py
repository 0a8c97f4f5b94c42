"""`attnproc comfyui --bundle PATH`: builds a node package for the Comfy registry and ComfyUI-Manager."""

import argparse
import importlib.metadata
import json
import shutil
import tempfile
from pathlib import Path

import attnproc
from attnproc.integrations.comfyui import NODE_DISPLAY_NAME_MAPPINGS, comfy_api

_PACKAGE_DIRECTORY = Path(attnproc.__file__).resolve().parent
(_TITLE,) = NODE_DISPLAY_NAME_MAPPINGS.values()
_DESCRIPTION = "Sparse and 8-bit attention and a step cache for video and image models, with no CUDA toolkit to set up."
# attnproc's dependencies, without those that ComfyUI installs and those that only diffusers models need.
REQUIREMENTS = [
    "cuda-pathfinder>=1.1; sys_platform != 'darwin'",
    "triton-windows>=3.5; sys_platform == 'win32' and platform_machine == 'AMD64'",
]

_INIT_SOURCE = '''"""Imports the bundled package as `attnproc`, unless another node has already imported a copy."""

import importlib.util
import sys
from pathlib import Path

if "attnproc" not in sys.modules:
    spec = importlib.util.spec_from_file_location("attnproc", Path(__file__).parent / "attnproc" / "__init__.py")
    sys.modules["attnproc"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["attnproc"])

from attnproc.integrations.comfyui import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]
'''
_PYPROJECT = f"""[project]
name = "comfyui-attnproc"
version = "{attnproc.__version__}"
description = "{_DESCRIPTION}"
license = {{ file = "LICENSE" }}
requires-python = ">=3.10"
dependencies = {json.dumps(REQUIREMENTS)}

[tool.comfy]
PublisherId = ""  # Fill in your name in the Comfy registry before you publish.
DisplayName = "{_TITLE}"
requires-comfyui = ">={comfy_api.MIN_VERSION}"
"""
_README = f"""# {_TITLE}

{_DESCRIPTION}

It needs ComfyUI {comfy_api.MIN_VERSION} or newer and PyTorch 2.9 or newer. Copy this directory into `custom_nodes`,
install `requirements.txt` with the Python that runs ComfyUI, and restart ComfyUI. Connect the node between the model
loader and the sampler, as the workflows in `example_workflows` do. Each input has a tooltip, and the console logs
what ran in each generation.
"""


def build_bundle(options: argparse.Namespace) -> None:
    """Atomically create the directory `options.path` as a ComfyUI node package that contains a copy of attnproc.

    Raises:
        ValueError: If the path exists, is inside the attnproc package, or cannot be written.
    """
    target = options.path.expanduser().resolve()
    if target.exists():
        raise ValueError(f"{target} already exists; pass a new directory, such as {target / 'comfyui-attnproc'}")
    if target.is_relative_to(_PACKAGE_DIRECTORY):
        raise ValueError(f"{target} is inside the attnproc package, which would be copied into it")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".attnproc") as temporary_directory:
            _write_bundle(staging_directory := Path(temporary_directory, "bundle"))
            staging_directory.rename(target)
    except OSError as error:
        raise ValueError(f"cannot write {target}: {error.strerror or error}") from None
    print(f"Wrote {target}. Move it to ComfyUI's custom_nodes; to publish it, fill in PublisherId in pyproject.toml.")


def _write_bundle(directory: Path) -> None:
    """Create `directory` with a copy of the package, the example workflows and the registry's metadata files."""
    shutil.copytree(_PACKAGE_DIRECTORY, directory / "attnproc", ignore=shutil.ignore_patterns("__pycache__", ".*"))
    (directory / "attnproc/integrations/comfyui/example_workflows").rename(directory / "example_workflows")
    text_by_filename = {
        "__init__.py": _INIT_SOURCE,
        "pyproject.toml": _PYPROJECT,
        "requirements.txt": "\n".join([*REQUIREMENTS, ""]),
        "README.md": _README,
        "LICENSE": _read_license(),
    }
    for name, text in text_by_filename.items():
        (directory / name).write_text(text, encoding="utf-8")


def _read_license() -> str:
    """Return the license text from the installed package's metadata, or else from the root of a clone."""
    installed = (x.read_text("licenses/LICENSE") for x in importlib.metadata.distributions(name="attnproc"))
    return next(filter(None, installed), None) or _PACKAGE_DIRECTORY.with_name("LICENSE").read_text("utf-8")
