"""`attnproc comfyui PATH`: installs the node into ComfyUI, or with `--bundle` builds a self-contained node package."""

import argparse
import sys
from pathlib import Path

from attnproc.cli import comfyui_bundle
from attnproc.saving import replace_atomically

_HEADER = "# Written by `attnproc comfyui`."
# The file only imports from the package, so upgrading attnproc upgrades the node.
_NODE_SOURCE = f"""{_HEADER} Delete this file to remove the node.
try:
    from attnproc.integrations.comfyui import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS
except ImportError as error:
    import sys

    raise ImportError(f"Install attnproc into the Python that runs ComfyUI, which is {{sys.executable}}") from error
"""


def add_command(commands: argparse._SubParsersAction) -> None:
    """Register the `comfyui` subcommand."""
    parser = commands.add_parser("comfyui", help="install the attnproc node into ComfyUI")
    parser.add_argument("path", type=Path, help="the ComfyUI directory that contains custom_nodes")
    parser.add_argument(
        "--bundle", dest="run", action="store_const", const=comfyui_bundle.build_bundle,
        help="instead, create PATH as a node package for custom_nodes or the Comfy registry, with attnproc inside",
    )  # fmt: skip
    parser.set_defaults(run=install_node)


def install_node(options: argparse.Namespace) -> None:
    """Write `attnproc_node.py` into the `custom_nodes` directory at or below `options.path`.

    Raises:
        ValueError: If there is no such directory, the file cannot be written, or another program created the file.
    """
    path = options.path.expanduser().resolve()
    search_paths = (path / "custom_nodes", path / "ComfyUI" / "custom_nodes", path)  # The second: the portable build.
    directory = next((x for x in search_paths if x.name == "custom_nodes" and x.is_dir()), None)
    if directory is None:
        raise ValueError(f"{path} is not a ComfyUI directory: it has no custom_nodes")
    target = directory / "attnproc_node.py"
    try:
        if target.exists() and _HEADER.encode() not in target.read_bytes():
            raise ValueError(f"{target} was not written by this command; rename or delete it first")
        with replace_atomically(target) as temporary_path:
            temporary_path.write_text(_NODE_SOURCE, encoding="utf-8")
    except OSError as error:
        raise ValueError(f"cannot write {target}: {error.strerror}") from None
    print(f'Wrote {target}. Restart ComfyUI and add the node "Sparse Attention (attnproc)".')
    print(f"ComfyUI must run on a Python that has attnproc installed, such as this one: {sys.executable}")
