"""The state of one thread that runs a sampler's forwards on one device. No mutable state is shared among them."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from attnproc.call import Call
from attnproc.integrations.comfyui import comfy_api
from attnproc.integrations.comfyui.cache import SamplerStepCache
from attnproc.integrations.comfyui.config import NodeConfig
from attnproc.integrations.comfyui.schedule import SigmaRange
from attnproc.layout import TokenLayout
from attnproc.plan import Plan
from attnproc.runtime import plans
from attnproc.runtime.forward_context import LayerContext, ModelState
from attnproc.runtime.layout_provider import LayerInfo
from attnproc.runtime.records import LayerRecord
from attnproc.runtime.run_state import RunState
from attnproc.runtime.runner import LayerRunner


class DeviceStats(LayerRecord):
    """The call statistics of all blocks together.

    It keeps no tensor that was allocated inside a block, because ComfyUI's allocator would retain a page for each.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device_density_sum = torch.zeros((), device=device)
        self._max_error = torch.zeros((), device=device)
        self._max_error_index = torch.zeros((), dtype=torch.int64, device=device)  # An index into `_measured_calls`.
        self._measured_calls: list[tuple[int, str]] = []

    def add_sparse_call(self, plan: Plan, layout: TokenLayout, key_layout: TokenLayout | None = None) -> None:
        """Count the call, and accumulate its plan's density on the device without synchronizing."""
        self.sparse_calls += 1
        self.device_density_sum += plan.block_mask.count_nonzero() / plan.block_mask.numel()

    def add_error(self, error: Tensor, step: int | None, layer_name: str) -> None:
        """Update the largest error and the index of its call in place, without synchronizing. The first NaN stays."""
        is_larger = ~((error <= self._max_error) | self._max_error.isnan())
        self._max_error.copy_(error.where(is_larger, self._max_error))
        self._max_error_index.masked_fill_(is_larger, len(self._measured_calls))
        self._measured_calls.append((step or 0, layer_name))

    def read_max_error(self) -> tuple[float, int, str] | None:
        """Return the largest measured error with its step and layer name, or None if no call was measured."""
        if not self._measured_calls:
            return None
        return self._max_error.item(), *self._measured_calls[int(self._max_error_index)]


class _BlockRunner(LayerRunner):
    """A runner that allocates cached plans outside ComfyUI's block allocator, because they outlive their block."""

    def get_plan(
        self, context: LayerContext, call: Call, layout: TokenLayout, create_plan: plans.PlanFactory
    ) -> Plan | None:
        """Return the result of `LayerRunner.get_plan`, in persistent memory if the settings cache plans."""
        if not self.settings.caches_plans:
            return super().get_plan(context, call, layout, create_plan)
        with comfy_api.allow_persistent_allocations():
            return super().get_plan(context, call, layout, create_plan)


class DeviceState:
    """The runners, step cache and statistics of one sampler run on one thread and device.

    Attributes:
        sparse_calls: The (step, block index) of each sparse call.
        executed_blocks: The blocks that made a sparse call, or that ran under a dense processor.
        overridden_blocks: The blocks whose attention another node's override computed by itself.
        backends: The backends and precisions that ran, in order of first use.
        has_seamless_tiling: A forward ran with the option that ComfyUI's Seamless Tiling node sets.
    """

    def __init__(self, network: nn.Module, config: NodeConfig, sigma_range: SigmaRange, device: torch.device) -> None:
        self.network, self.config, self.sigma_range = network, config, sigma_range
        self.run, self.model_state = RunState(), ModelState(network, {})
        self.model_state.suppress_warning("layout")  # It advises calling Python functions. The log gives the reason.
        self.stats = stats = DeviceStats(device)
        self.run.records = defaultdict(lambda: stats)
        self.cache = None if config.cache is None else SamplerStepCache(config.cache, sigma_range)
        self.runners: dict[int, LayerRunner | None] = {}
        self.sparse_calls: set[tuple[int, int]] = set()
        self.executed_blocks: set[int] = set()
        self.overridden_blocks: set[int] = set()
        self.backends: dict[str, None] = {}
        self.has_seamless_tiling = False

    def get_runner(self, block: int) -> LayerRunner | None:
        """Return the block's runner, creating it on first use, or None if the block has no processor."""
        if block not in self.runners:
            processor, name = self.config.get_processor(block), f"blocks.{block}"
            self.model_state.layer_infos[name] = LayerInfo(True, block)
            self.runners[block] = (
                None
                if processor is None
                else _BlockRunner(self.sigma_range.adapt_settings(processor.settings), self.model_state, name)
            )
        return self.runners[block]
