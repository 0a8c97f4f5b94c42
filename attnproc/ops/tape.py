"""Gives a custom op the same gradients that its Python implementation has in eager mode.

torch.compile needs to know a backward op's saved tensors at trace time, but the kernel, the plan and the collectives
of a call are selected at run time. The op therefore records its own autograd graph and returns a handle, a small CPU
tensor that keeps that graph alive. The compiled graph saves only the handle, so checkpointing frees the recorded
graph by dropping it.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnproc.kernels.autograd import isolated_autograd

CUDAGRAPH_UNSAFE_TAGS = (torch.Tag.cudagraph_unsafe,)
"""The tags of a custom op whose Python code must run on every call, which a CUDA graph replay would skip."""

_handle_values: weakref.WeakKeyDictionary[torch.UntypedStorage, object] = weakref.WeakKeyDictionary()


class _RecordedGraph(NamedTuple):
    """The leaves and the outputs of the autograd graph that one call of a differentiable op recorded."""

    inputs: list[Tensor]
    outputs: Sequence[Tensor]


def create_empty_handle() -> Tensor:
    """Return a handle tensor that refers to no value."""
    with torch.inference_mode(False):
        return torch.zeros(1, dtype=torch.int8, device="cpu")


def create_handle(value: object) -> Tensor:
    """Return a CPU tensor that keeps `value` alive for the lifetime of its storage. See `resolve_handle`."""
    handle = create_empty_handle()
    _handle_values[handle.untyped_storage()] = value
    return handle


def resolve_handle(handle: Tensor) -> Any:
    """Return the value passed to `create_handle`, or None for an empty handle, a copy, or any other tensor."""
    return _handle_values.get(handle.untyped_storage())


def register_differentiable_op(name: str, function: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """Register `function` as a custom op whose backward differentiates the operations that it ran.

    Args:
        name: The op's qualified name, such as "attnproc::attend_with_grad".
        function: An annotated function that returns one contiguous tensor or a sequence of them.
        fake: A function with the same signature that returns only the outputs' shapes and dtypes, for tracing.

    Returns:
        A function that calls the op with the positional arguments of `function`.
    """

    def record_forward(grad_indices: list[int], *arguments: Any) -> list[Tensor]:
        """Run `function` with autograd, and return its outputs followed by a handle to the recorded graph."""
        # A compiled graph reuses the memory of an op's inputs and outputs, so the recorded graph needs its own copies.
        with isolated_autograd():
            copies = [
                _clone_detached(x) if isinstance(x, Tensor) and resolve_handle(x) is None else x for x in arguments
            ]
            inputs = [copies[index].requires_grad_() for index in grad_indices]
            outputs = _as_sequence(function(*copies))
        return [*(x.detach().clone() for x in outputs), create_handle(_RecordedGraph(inputs, outputs))]

    def setup_context(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
        """Save the handle, and the shape and dtype of each argument that needs a gradient."""
        grad_indices, *arguments = inputs
        ctx.grad_signatures = {index: (arguments[index].shape, arguments[index].dtype) for index in grad_indices}
        ctx.argument_count = len(arguments)
        ctx.save_for_backward(output[-1])

    def backward(ctx: Any, output_grads: list[Tensor]) -> tuple[Tensor | None, ...]:
        """Differentiate the recorded graph, and return a gradient or None for each argument of the op."""
        templates = [output_grads[0].new_empty(0, *shape, dtype=dtype) for shape, dtype in ctx.grad_signatures.values()]
        input_grads = _run_recorded_backward(*ctx.saved_tensors, output_grads[:-1], templates)
        grads_by_index = dict(zip(ctx.grad_signatures, input_grads, strict=True))
        return None, *(grads_by_index.get(index) for index in range(ctx.argument_count))

    parameters = torch.library.infer_schema(function, mutates_args=()).rpartition(" -> ")[0][1:]
    schema = f"(int[] grad_indices, {parameters} -> Tensor[]"
    op = torch.library.custom_op(name, record_forward, mutates_args=(), schema=schema, tags=CUDAGRAPH_UNSAFE_TAGS)
    op.register_fake(lambda grad_indices, *arguments: [*_as_sequence(fake(*arguments)), create_empty_handle()])
    op.register_autograd(backward, setup_context=setup_context)

    def call_op(*arguments: Any) -> Any:
        """Call the op, and return its outputs without the handle."""
        grad_indices = [index for index, x in enumerate(arguments) if isinstance(x, Tensor) and x.requires_grad]
        *outputs, _ = op(grad_indices, *arguments)
        return outputs[0] if len(outputs) == 1 else outputs

    return call_op


@torch.library.custom_op("attnproc::run_recorded_backward", mutates_args=(), tags=CUDAGRAPH_UNSAFE_TAGS)
def _run_recorded_backward(handle: Tensor, output_grads: list[Tensor], templates: list[Tensor]) -> list[Tensor]:
    """Return the input gradients of the graph that `handle` refers to.

    `templates` has an empty tensor [0, *shape] with the dtype of each input, from which tracing gets the shapes.
    """
    if (graph := resolve_handle(handle)) is None:
        raise RuntimeError(
            "attnproc cannot run a compiled layer's backward after its saved tensors were copied, as "
            "save_on_cpu(pin_memory=True) does. Put gradient checkpointing inside the offloading, or do not compile."
        )
    pairs = [(output, grad) for output, grad in zip(graph.outputs, output_grads, strict=True) if output.requires_grad]
    outputs, grads = zip(*pairs, strict=True)
    with isolated_autograd():
        input_grads = torch.autograd.grad(outputs, graph.inputs, grads, retain_graph=True, materialize_grads=True)
    return [x.detach().contiguous() for x in input_grads]


@_run_recorded_backward.register_fake
def _make_fake_gradients(handle: Tensor, output_grads: list[Tensor], templates: list[Tensor]) -> list[Tensor]:
    """Return uninitialized tensors with the shapes of `_run_recorded_backward`'s results, for tracing."""
    return [x.new_empty(x.shape[1:]) for x in templates]


def _as_sequence(outputs: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    """Return a single tensor in a list, and a sequence of tensors unchanged."""
    return [outputs] if isinstance(outputs, Tensor) else outputs


def _clone_detached(x: Tensor) -> Tensor:
    """Return a detached copy of `x` whose broadcast (stride 0) dimensions are not materialized."""
    return x.detach()[tuple(slice(None if stride else 1) for stride in x.stride())].clone().expand(x.shape)
