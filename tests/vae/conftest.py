"""Runs the fused VAEs on the GPU if there is one, and otherwise in Triton's interpreter."""

import pytest
import torch

from attnproc.vae import patch
from tests.vae.helpers import SCALE


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """The device's name. Gradients are disabled, and inputs of any size take the fused path."""
    pytest.importorskip("triton")
    if request.param == "cpu":
        if torch.cuda.is_available():
            pytest.skip("Triton's interpreter runs only without a GPU")
        from tests.kernels.triton_interpreter import patch_interpreter

        patch_interpreter(monkeypatch)
        monkeypatch.setattr(patch, "get_device_unsupported_reason", lambda device: None)
    monkeypatch.setattr(patch, "_MIN_CHECKED_PIXELS", 0)
    for fused_class in patch.FUSED_CLASSES.values():
        monkeypatch.setattr(fused_class, "min_pixels", 0)
        monkeypatch.setattr(fused_class, "min_tile_pixels", 0)
    monkeypatch.setattr(patch, "_CHECK_CROP_SIZE", SCALE[request.param])
    with torch.no_grad():
        yield request.param
