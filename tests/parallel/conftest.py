import pytest

from tests.parallel.ranks import RankPool


@pytest.fixture(scope="package")
def run_on_ranks(tmp_path_factory):
    """Return `run(world_size, function, *args, device="cpu")`, which lists `function(*args)` of each rank."""
    pools = {}

    def run(world_size, function, *args, device="cpu"):
        # GPU ranks import everything anew, so both pools start at once.
        for size in (world_size,) if device == "cpu" else (2, 4):
            if (size, device) not in pools:
                pools[size, device] = RankPool(size, tmp_path_factory.mktemp("ranks"), device)
        try:
            return pools[world_size, device].run(function, *args)
        except BaseException:  # The other ranks may still be blocked in a collective.
            pools.pop((world_size, device)).close()
            raise

    yield run
    for pool in pools.values():
        pool.close()
