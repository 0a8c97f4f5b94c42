"""Creates the trained branch that a layer's processor requires, and keeps its weights on the layer's device."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from attnproc.internals.accelerate import get_accelerate_hook
from attnproc.internals.diffusers import get_group_offload_config, reset_group_offloading
from attnproc.models.families import get_family
from attnproc.models.layers import cached_model_scan, get_layer_infos
from attnproc.trained.branch import Branch


def get_or_create_branch(
    processor: Any, current_branch: Branch | None, model: nn.Module | None, name: str, layer: nn.Module
) -> Branch | None:
    """Return the branch that `layer` needs under `processor`, or None if it needs none. The layer is not modified.

    That is `current_branch` if it has the required class, and otherwise a new branch with zero weights on the CPU.
    """
    branch_class = processor.branch_class
    if current_branch is not None and type(current_branch) is branch_class:
        return current_branch
    if branch_class is None:
        return None
    if model is None:
        raise ValueError(f"{processor!r} cannot find this layer's model. Use attnproc.apply(model, ..., layers=...).")
    if not get_layer_infos(model)[name].is_target:
        return None
    check_offloading(model)
    # Skip the integer and 8-bit dtypes of quantized weights.
    dtypes = (
        x.dtype for x in chain(layer.parameters(), model.parameters()) if x.is_floating_point() and x.itemsize > 1
    )
    with torch.inference_mode(False):
        branch = create_meta_branch(branch_class, model, name, layer).to(next(dtypes, None)).to_empty(device="cpu")
        for parameter in branch.parameters():
            nn.init.zeros_(parameter)
    return branch


def create_meta_branch(branch_class: type[Branch], model: nn.Module, name: str, layer: nn.Module) -> Branch:
    """Create a branch for `layer` on the meta device. Raises ValueError if the layer does not support one."""
    family = get_family(model)
    has_bias = branch_class.supports_joint_attention or family.text == "cross"
    if not (has_bias or family.segment_inputs):
        raise ValueError(
            f"VSA is not defined for {type(model).__name__}, where text shares self-attention with the latent. "
            "Use SparseSLAProcessor(linear_branch=True)."
        )
    try:
        return branch_class(layer, bias=has_bias)  # FastVideo's gate for MiniMax-H3 has no bias.
    except ValueError as error:
        raise ValueError(f"cannot determine the shape of {branch_class.linear_name} for {name}: {error}") from None


def is_trained(branch: Branch | None, model: nn.Module | None) -> bool:
    """Return whether `branch`, in `model`, may have a nonzero weight. Dropping a new, all-zero branch loses nothing."""
    if branch is None:
        return False
    # The values of offloaded or sharded parameters cannot be read here, so those count as trained.
    if model is not None and _is_offloaded_to_disk(model):
        return True
    return any(x.is_meta or type(x) is not nn.Parameter or bool(x.float().any()) for x in branch.parameters())


def would_drop_trained(current_branch: Branch | None, new_branch: Branch | None, model: nn.Module | None) -> bool:
    """Return whether `current_branch` is trained and `new_branch` is None or belongs to another method."""
    return type(new_branch) is not type(current_branch) and is_trained(current_branch, model)


def check_offloading(model: nn.Module) -> None:
    """Raise ValueError if the model is offloaded to disk, because weights cannot be added to it then."""
    if _is_offloaded_to_disk(model):
        raise ValueError("cannot add branch weights to a model that is offloaded to disk: load them before offloading")


_get_group_offload_config = cached_model_scan(get_group_offload_config)


def _is_offloaded_to_disk(model: nn.Module) -> bool:
    """Return whether `model` uses diffusers' group offloading with `offload_to_disk_path`."""
    return getattr(_get_group_offload_config(model), "offload_to_disk_path", None) is not None


def install_branch_weights(branch: Branch, layer: nn.Module, state: dict[str, Tensor] | None = None) -> None:
    """Move a branch to its layer's device, or offload it if accelerate offloads the layer.

    If `state` is given, it is first loaded into the branch's linear layer.
    """
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module, remove_hook_from_module
    from accelerate.utils import has_offloaded_params

    remove_hook_from_module(branch, recurse=True)
    if state is not None:
        branch.linear.load_state_dict(state)
    branch_modules = set(branch.modules())
    other_modules = [x for x in layer.modules() if x not in branch_modules]
    if offloaded_module := next(filter(has_offloaded_params, other_modules), None):
        hook = AlignDevicesHook(get_accelerate_hook(offloaded_module).execution_device, offload=True)
        add_hook_to_module(branch.linear, hook)
    elif device := next(
        (x.device for module in other_modules for x in module.parameters(False) if not x.is_meta), None
    ):
        with torch.inference_mode(False):
            branch.to(device)


def copy_branch_state(branch: Branch) -> dict[str, Tensor]:
    """Return a CPU copy of the state dict of the branch's linear layer, even if it is offloaded."""
    weights_map = getattr(get_accelerate_hook(branch.linear), "weights_map", None)
    state = branch.linear.state_dict()
    return {
        name: (weights_map[name] if weights_map and x.is_meta else x).to("cpu", copy=True) for name, x in state.items()
    }


def reapply_group_offloading(model: nn.Module) -> None:
    """Set up diffusers' group offloading again, because it lists, and may copy, the weights only when enabled."""
    if _get_group_offload_config(model) is not None and not _is_offloaded_to_disk(model):
        reset_group_offloading(model)
