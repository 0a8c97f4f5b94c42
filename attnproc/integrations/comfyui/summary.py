"""Formats the line that each sampler run writes to ComfyUI's log."""

import logging
import math
from collections.abc import Collection

from attnproc.integrations.comfyui.device_state import DeviceState
from attnproc.integrations.comfyui.schedule import SigmaRange


def format_summary(label: str, sigma_range: SigmaRange, states: Collection[DeviceState]) -> tuple[int, str]:
    """Return the log level and the message for a finished sampler run. This synchronizes with the devices.

    The level is WARNING if the node neither ran an attention call nor skipped a step.
    """
    reasons = {x: None for state in states for x in state.stats.reasons if x not in ("", "dense processor")}
    sentences = [f"attnproc: {label}: {_describe_attention(sigma_range, states, has_reasons=bool(reasons))}"]
    if max_errors := [x for state in states if (x := state.stats.read_max_error())]:
        error, step, layer_name = max(max_errors, key=lambda x: (math.isnan(x[0]), x[0]))
        step_number = step - sigma_range.steps_before + 1
        sentences.append(f"The largest attention error was {error:.3g}, in {layer_name} at step {step_number}")
    if sigma_range.steps_before:
        sentences.append(
            f"This sampler starts {sigma_range.steps_before} steps into a generation, which count as warm-up"
        )
    if reasons:
        sentences.append(f"Dense: {'; '.join(reasons)}")
    if any(state.overridden_blocks for state in states):
        sentences.append("Another node's attention ran all other calls")
    skipped_steps = {log.step for state in states for log in state.run.step_logs if log.skipped_models}
    if caches := [state.cache for state in states if state.cache is not None]:
        causes = "; ".join(
            {x: None for cache in caches for x in (*cache.fallback_reasons, cache.controller.fallback_reason) if x}
        )
        skip_count = f"The cache skipped {len(skipped_steps)} of {sigma_range.num_steps} steps"
        sentences.append(f"{skip_count}: {causes}" if causes else skip_count)
    has_effect = skipped_steps or any(state.backends for state in states)
    return logging.INFO if has_effect else logging.WARNING, ". ".join(sentences) + "."


def _describe_attention(sigma_range: SigmaRange, states: Collection[DeviceState], has_reasons: bool) -> str:
    """Return a text that lists which steps and blocks ran on which backends, or gives the reason why none did."""
    backends = " and ".join({x: None for state in states for x in state.backends})
    block_count = len({block for state in states for block in state.runners})
    if sparse_calls := {call for state in states for call in state.sparse_calls}:
        density_sum = sum(state.stats.device_density_sum.item() for state in states)
        density = density_sum / sum(state.stats.sparse_calls for state in states)
        steps = [step - sigma_range.steps_before + 1 for step, _ in sparse_calls]
        sparse_blocks = {block for _, block in sparse_calls}
        return (
            f"steps {min(steps)} to {max(steps)} of {sigma_range.num_steps} sparse in {len(sparse_blocks)} of "
            f"{block_count} blocks, keeping {density:.1%}, on {backends}"
        )
    if backends:
        return f"{len({x for state in states for x in state.executed_blocks})} of {block_count} blocks on {backends}"
    if not block_count and any(state.has_seamless_tiling for state in states):
        return "no sparse call, because Seamless Tiling computes this model's attention before any override"
    return "no sparse call" if has_reasons else "no self-attention call of this model reached the attention override"
