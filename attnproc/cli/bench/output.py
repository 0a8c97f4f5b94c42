"""The tables and JSON files in which the benchmarks report their results."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from attnproc.saving import replace_atomically
from attnproc.tools.table import MISSING, Table


def build_table_from_columns(columns: Mapping[str, Sequence[str]]) -> Table:
    """Return a table of `columns`, which maps headers to cells, without the columns whose cells are all `MISSING`."""
    filled = {header: cells for header, cells in columns.items() if set(cells) != {MISSING}}
    return Table(list(filled), list(zip(*filled.values(), strict=True)))


def write_json(path: Path | None, record: dict[str, Any]) -> None:
    """Atomically write `record` to `path`, the value of `--json`. Does nothing if `path` is None.

    Raises:
        ValueError: If the file cannot be written.
    """
    try:
        if path is not None:
            with replace_atomically(path) as temporary_path:
                temporary_path.write_text(json.dumps(record, indent=1))
    except OSError as error:
        raise ValueError(f"--json: {error}") from None
