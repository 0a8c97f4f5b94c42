"""Routes each attention call of one forward either to attnproc's runtime or back to ComfyUI."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from attnproc.integrations.comfyui import hook
from attnproc.integrations.comfyui.config import count_early_blocks
from attnproc.integrations.comfyui.device_state import DeviceState
from attnproc.integrations.comfyui.hook import AttentionFunction, HookedCall
from attnproc.integrations.comfyui.layout import LatentLayout
from attnproc.runtime import routing


class AttentionOverride:
    """The attention override of one forward.

    `other_override` is the override that another node has set. It wraps this one, except for sparse calls that it would
    compute by itself instead of passing them on.
    """

    def __init__(
        self,
        device_state: DeviceState,
        latent_layout: LatentLayout,
        step: int,
        other_override: AttentionFunction | None,
    ) -> None:
        self.device_state, self.latent_layout, self.step, self.other_override = (
            device_state,
            latent_layout,
            step,
            other_override,
        )
        self.call_counts: Counter[int] = Counter()

    def compute_attention(self, stock: AttentionFunction, args: tuple, kwargs: dict[str, Any]) -> Tensor:
        """Compute one call. `stock` is ComfyUI's attention function, and `args` and `kwargs` are its arguments."""
        self.latent_layout.options = kwargs["transformer_options"]
        # No reference to the parsed call is kept, so that ComfyUI's kernel can free q, k and v early.
        block, requires_runtime = self._route_call(hook.parse_call(*args, **kwargs))
        if block is None:
            return hook.call_without_override(stock, self.other_override, args, kwargs)
        args, was_called, overridden_blocks = hook.unpack_containers(args), False, self.device_state.overridden_blocks

        def run_in_runtime(*args: Any, **kwargs: Any) -> Tensor:
            """Replace ComfyUI's attention function when `other_override` passes the call on."""
            nonlocal was_called
            was_called, call = True, hook.parse_call(*args, **kwargs)
            return stock(*args, **kwargs) if call.unsupported_options else self._run_call(block, call)

        if self.other_override is not None and not (requires_runtime and block in overridden_blocks):
            out = self.other_override(run_in_runtime, *args, **kwargs)
            if not was_called:
                overridden_blocks.add(block)
            if was_called or not requires_runtime:
                return out
            del out
        return run_in_runtime(*args, **kwargs)

    def _route_call(self, call: HookedCall) -> tuple[int | None, bool]:
        """Return the call's block index, or None to leave it to ComfyUI, and whether only the runtime may compute it.

        Also records the reason why a call stays dense.
        """
        num_queries, num_keys, reasons = call.q.shape[2], call.k.shape[2], self.device_state.stats.reasons
        if not self.latent_layout.is_target_attention(num_queries, num_keys):
            reasons[self.latent_layout.get_fallback_reason(num_queries, num_keys)] = None
            return None, False
        block = self._find_block_index(self.latent_layout.options, num_queries)
        if (runner := self.device_state.get_runner(block)) is None or call.unsupported_options:
            options = " and ".join(call.unsupported_options)
            reasons[f"calls with {options}" if runner else "blocks without a processor"] = None
            return None, False
        settings = runner.settings
        route = routing.route_by_shape(settings, runner.get_context(), num_queries, num_keys, call.q.transpose(1, 2))
        reasons[route.reason] = None
        if settings.references == "sparse" and route.layout is not None and route.layout.grid is not None:
            reasons["any references, because none are adjacent to the latent's tokens"] = None
        if settings.generator is None:
            return block, True
        return None if route.is_auxiliary else block, route.layout is not None

    def _find_block_index(self, options: Mapping[str, Any], seq_len: int) -> int:
        """Return the running block's index. If the model does not report it, count the calls of this `seq_len`."""
        block_type, index = options.get("block_type"), options.get("block_index")
        if block_type is None or index is None:
            self.call_counts[seq_len] += 1
            return self.call_counts[seq_len] - 1
        return index + count_early_blocks(self.device_state.network) if block_type == "single" else index

    def _run_call(self, block: int, call: HookedCall) -> Tensor:
        """Run the call through the block's runner, record what ran, and return the output in ComfyUI's shape."""
        device_state, stats, runner = self.device_state, self.device_state.stats, self.device_state.get_runner(block)
        assert runner is not None
        previous_count = stats.sparse_calls
        out = runner.compute_attention(call.q, call.k, call.v, call.mask, 0.0, False, call.scale)
        if stats.sparse_calls > previous_count:
            device_state.sparse_calls.add((self.step, block))
        if stats.sparse_calls > previous_count or runner.settings.generator is None:
            device_state.executed_blocks.add(block)
            device_state.backends[f"{stats.backend} ({stats.precision})"] = None
        return out.transpose(1, 2) if call.skip_output_reshape else out.flatten(2)
