"""The patch interface, beside libraries that wrap the same method."""

import copy
import gc
import weakref

import accelerate
import pytest
import torch
from torch import nn

import attnproc
from attnproc import Recipe, StepCache
from attnproc.patching import MethodPatch, PatchStatus, UnsupportedPatchError, find_patches, merge_statuses
from attnproc.patching.mixin import Mixin, MixinPatch
from tests.models.tiny import build_wan, generate

X = torch.ones(1, 2)


class AddOffset(MethodPatch):
    def __init__(self, offset):
        self.offset = offset

    def run(self, x):
        self.record_call()
        return self.original_function(self.module, x) + self.offset


def wrap_in_closure(module):
    inner = module.forward
    module.forward = lambda x: 2 * inner(x)


def test_patch_is_found_reports_its_status_and_restores_the_module():
    module, patch = nn.Identity(), AddOffset(1)
    patch.apply(module)
    assert find_patches([nn.Sequential(module)], AddOffset) == [patch] and patch.status == PatchStatus("pending")
    assert torch.equal(module(X), X + 1) and patch.status == PatchStatus("active")
    patch.remove()
    assert "forward" not in vars(module) and not find_patches([module], AddOffset)


def test_wrapped_patch_becomes_a_pass_through_and_a_later_patch_takes_its_place():
    module, first, second = nn.Identity(), AddOffset(1), AddOffset(10)
    first.apply(module)
    wrap_in_closure(module)
    for patch in (first, second, first):
        if not patch.is_applied:
            patch.apply(module)
        assert torch.equal(module(X), 2 * (X + patch.offset)) and find_patches([module], AddOffset) == [patch]
        patch.remove()
        assert torch.equal(module(X), 2 * X) and not find_patches([module], AddOffset)


def test_removed_patch_that_a_library_puts_back_is_replaced():
    module, first = nn.Identity(), AddOffset(1)
    first.apply(module)
    wrap_in_closure(module)
    first.remove()
    module.forward = first
    AddOffset(10).apply(module)
    assert torch.equal(module(X), X + 10)


def test_patch_is_rejected_if_the_original_method_is_hidden():
    wrap_in_closure(module := nn.Identity())
    with pytest.raises(UnsupportedPatchError, match="replaced the module's forward"):
        AddOffset(1).apply(module)
    assert torch.equal(module(X), 2 * X)


def test_patched_module_is_garbage_collected():
    AddOffset(1).apply(module := nn.Identity())
    reference = weakref.ref(module)
    del module
    gc.collect()
    assert reference() is None


def test_mixin_patch_keeps_the_class_name_and_restores_the_class():
    class Negate(Mixin):
        def __call__(self, x):
            return -super().__call__(x)

    module, patch = nn.Identity(), MixinPatch(Negate)
    patch.apply(module)
    assert torch.equal(module(X), -X) and type(module).__name__ == "Identity"
    patch.remove()
    assert type(module) is nn.Identity


def test_group_is_active_if_any_patch_is_and_keeps_the_first_reason():
    pending, active, fallback = PatchStatus("pending"), PatchStatus("active"), PatchStatus("fallback", "too short")
    assert merge_statuses([pending, fallback, active]) == PatchStatus("active", "too short")
    assert merge_statuses([pending, fallback]) == fallback and merge_statuses([pending]) == pending


def count_skipped_steps(pipe):
    generate(pipe, 30, grid=(1, 4, 4))
    return sum(step.kind == "skipped" for step in attnproc.report(pipe).steps)


@pytest.mark.filterwarnings("ignore:attnproc")
def test_step_cache_is_removed_and_reapplied_after_accelerate_has_wrapped_the_model(pipe):
    cached = Recipe(cache=StepCache(interval=2))
    attnproc.optimize(pipe, cached)
    try:
        pipe.transformer = accelerate.Accelerator(cpu=True, mixed_precision="bf16").prepare(pipe.transformer)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert count_skipped_steps(pipe) > 0
    with attnproc.optimize(pipe, "faithful", compile=False):
        assert count_skipped_steps(pipe) == 0
    assert count_skipped_steps(pipe) > 0
    attnproc.remove(pipe)
    attnproc.apply(pipe, attnproc.DenseProcessor())
    assert count_skipped_steps(pipe) == 0
    assert not attnproc.optimize(pipe, cached).skipped and count_skipped_steps(pipe) > 0


def test_patches_of_a_copied_model_belong_to_the_copy():
    model = build_wan().model
    attnproc.optimize(model, Recipe(cache=StepCache(), compile=True))
    duplicate = copy.deepcopy(model)
    attnproc.remove(model)
    assert {patch.module for patch in find_patches([duplicate], MethodPatch)} == {duplicate, *duplicate.blocks}
