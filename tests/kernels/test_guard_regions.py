"""The guard regions that the GPU tests rely on detect what they should."""

import pytest
import torch

from tests.kernels.guard_regions import GuardedAllocator


@pytest.mark.parametrize("allocate", [torch.empty, torch.ones(1).new_empty], ids=["empty", "new_empty"])
@pytest.mark.parametrize("offset", [-1, 15])
def test_access_one_element_out_of_bounds_is_detected(allocate, offset):
    with GuardedAllocator() as allocator:
        x = allocate(3, 5, dtype=torch.bfloat16)
    assert x.shape == (3, 5) and x.isnan().all()
    x.zero_()
    allocator.assert_guards_intact()

    neighbor = x.as_strided((1,), (1,), x.storage_offset() + offset)
    assert neighbor.isnan().all()
    neighbor.zero_()
    with pytest.raises(AssertionError, match="out-of-bounds write"):
        allocator.assert_guards_intact()
