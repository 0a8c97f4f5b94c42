"""The entry point of `python examples/benchmarks`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Python puts this directory first on the path, but `benchmarks` and `miniwan` are packages in its parent.
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    from benchmarks.cli import main

    main()
