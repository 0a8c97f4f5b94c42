"""The public processor classes. They hold only settings; `assignment` binds one to each layer that it is set on."""

import dataclasses
from inspect import Parameter, Signature
from typing import Any, ClassVar

from attnproc import masks, stored
from attnproc.masks.vsa import VSA
from attnproc.processors import assignment
from attnproc.processors.binding import Bindable, BoundProcessor
from attnproc.runtime.schedule import check_sparsities
from attnproc.runtime.settings import Settings
from attnproc.trained.branch import Branch
from attnproc.trained.sla import LinearBranch
from attnproc.trained.vsa import CoarseBranch

# A model that was trained with sparse attention uses it in every call.
_ALWAYS_SPARSE = {"dense_steps": 0, "dense_layers": 0, "min_tokens": 0}


def _get_field_defaults(dataclass: Any) -> dict[str, Any]:
    """Return the default of each field of `dataclass` that a processor accepts as a keyword argument."""
    fields = dataclasses.fields(dataclass)
    return {field.name: field.default for field in fields if field.name not in ("generator", "sparsities")}


def unbind_processor(processor: Any) -> Any:
    """Return the user's `Processor` behind a `BoundProcessor`, and any other object unchanged."""
    is_bound = isinstance(processor, BoundProcessor) and "site" in vars(processor)
    return processor.site.processor if is_bound else processor


class _ProcessorType(type):
    """A metaclass under which a `BoundProcessor` is an instance of the class of the `Processor` that it runs."""

    def __instancecheck__(cls, instance: Any) -> bool:
        return super().__instancecheck__(unbind_processor(instance))

    @property
    def __signature__(cls) -> Signature:
        """The constructor's signature with all keyword arguments spelled out, for `help` and tab completion."""
        positional = [Parameter("generator", Parameter.POSITIONAL_OR_KEYWORD)] if cls is SparseProcessor else []
        defaults = cls.get_defaults()  # type: ignore[attr-defined]
        keywords = [Parameter(name, Parameter.KEYWORD_ONLY, default=value) for name, value in defaults.items()]
        return Signature(positional + keywords)


class Processor(Bindable, metaclass=_ProcessorType):
    """Base class of all processors. They are immutable, compare by value and expose arguments as attributes."""

    settings: Settings
    arguments: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        assignment.install_setattr_hook()
        return super().__new__(cls)

    def __init__(self, settings: Settings, **method_arguments: Any) -> None:
        super().__init__()
        vars(self).update(settings=settings, arguments={**vars(settings), **method_arguments})

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "settings": dict(vars(self.settings))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore the state without validating it, because a custom backend may be registered only after loading."""
        state, settings = stored.migrate_processor_state(state), object.__new__(Settings)
        vars(settings).update(vars(Settings()) | state["settings"])
        super().__setstate__(state | {"settings": settings, "arguments": self.get_defaults() | state["arguments"]})

    @classmethod
    def get_defaults(cls) -> dict[str, Any]:
        """Return the default value of each keyword argument that the constructor accepts."""
        return {}

    @property
    def branch_class(self) -> type[Branch] | None:
        """The class of the trainable branch that each target layer receives, or None."""
        return None

    def replace_arguments(self, **changes: Any) -> "Processor":
        """Return a processor of the same class whose arguments are this one's, updated by `changes`."""
        arguments = {name: self.arguments[name] for name in self.get_defaults()} | changes
        takes_generator = isinstance(self, SparseProcessor) and not isinstance(self, _MethodProcessor)
        return type(self)(*[self.settings.generator] * takes_generator, **arguments)

    def _get_effective_defaults(self) -> dict[str, Any]:
        """Return the defaults that apply given this processor's other arguments."""
        return self.get_defaults()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Raise RuntimeError, because only a processor that is set on a layer can be called."""
        raise RuntimeError("a processor is not called directly: use model.set_attn_processor or attnproc.apply")

    def __getattr__(self, name: str) -> Any:
        arguments = vars(self).get("arguments", {})
        return arguments[name] if name in arguments else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("arguments", {}):
            raise AttributeError(f"a processor cannot be changed; build a new one with another {name}")
        super().__setattr__(name, value)

    def __eq__(self, other: object) -> bool:
        other = unbind_processor(other)
        return (
            isinstance(other, Processor)
            and type(other) is type(self)
            and other._get_comparison_key() == self._get_comparison_key()
        )

    def __hash__(self) -> int:
        return hash((type(self), self.settings.backend, self.settings.precision))

    def _get_comparison_key(self) -> tuple:
        """Return the values that `==` compares. Types count too: `dense_steps=1` is one step and 1.0 is all steps."""
        settings = self.settings
        return settings, type(settings.dense_steps), type(settings.dense_last_steps or 0), self.branch_class

    def _format_arguments(self) -> list[str]:
        """Return `name=value` for the sparsity and for each argument that differs from its default."""
        defaults = {**self._get_effective_defaults(), "sparsity": None}
        return [
            f"{name}={self.arguments[name]!r}" for name in self.get_defaults() if self.arguments[name] != defaults[name]
        ]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self._format_arguments())})"


class DenseProcessor(Processor):
    """Dense attention in every layer.

    Args:
        backend: A backend name, or "auto" for the highest-ranked backend that supports each call.
        precision: The kernel's number format. None means "full", or the default precision of a named backend that has
            no full precision.

    Raises:
        ValueError: `backend` or `precision` is unknown, or `backend` has no dense attention at `precision`.
    """

    def __init__(self, *, backend: str = "auto", precision: str | None = None) -> None:
        super().__init__(Settings(backend=backend, precision=precision))

    @classmethod
    def get_defaults(cls) -> dict[str, Any]:
        """Return the defaults of `backend` and `precision`."""
        return {"backend": "auto", "precision": None}


class _FamilyProcessor(DenseProcessor):
    """A dense processor whose backend is the first member of the backend `family` that supports each call."""

    family: ClassVar[str]

    def __init__(self, *, precision: str | None = None) -> None:
        super().__init__(backend=self.family, precision=precision)

    @classmethod
    def get_defaults(cls) -> dict[str, Any]:
        """Return the default of `precision`, the only argument."""
        return {"precision": None}


class SDPAProcessor(_FamilyProcessor):
    """Dense attention on PyTorch's `scaled_dot_product_attention`. `precision` is as for `DenseProcessor`."""

    family = "any_sdpa"


class FlashAttnProcessor(_FamilyProcessor):
    """Dense attention on the best installed FlashAttention version. `precision` is as for `DenseProcessor`."""

    family = "any_flash"


class SageAttnProcessor(_FamilyProcessor):
    """Dense 8-bit attention on the best installed SageAttention version. `precision` is as for `DenseProcessor`."""

    family = "any_sage"


class SparseProcessor(Processor):
    """Block-sparse self-attention over the latent tokens, with the blocks selected by `generator`.

    Args:
        generator: Any object with a `plan(q, k, v, layout, context)` method, such as `masks.SLA()`.
        sparsity: The fraction of blocks to skip, which overrides the generator's. Two or more values are spaced evenly
            over the sparse steps and interpolated.
        dense_steps: The number of initial steps that stay dense. An int is a step count. A float is a fraction of all
            steps, rounded down to no less than one step.
        min_dense_steps: The minimum number of initial dense steps.
        dense_last_steps: The number of final steps that stay dense, as an int count or a float fraction.
        dense_layers: The number of leading transformer blocks that stay dense.
        min_tokens: Shorter sequences stay dense. None selects the length from which sparsity is faster on the device.
        refresh_steps: The number of steps for which each layer and guidance branch reuses a plan.
        backend: A backend name or "auto", as for `attnproc.attention`.
        precision: The kernel's number format, as for `attnproc.attention`.
        warmup_precision: The precision of the dense steps and blocks. None means `precision`.
        references: "exact" keeps reference images and key frames dense, and "sparse" sparsifies them together with the
            latent tokens. Text and audio tokens always stay exact.
        warmup_max_error: Lets the initial steps and leading blocks go sparse as far as this bound on each call's error
            allows, at `warmup_precision`. It needs `masks.Cluster`. None keeps them dense.

    Raises:
        TypeError: A keyword argument is unknown.
        ValueError: An argument has an invalid value, or `backend` does not support the settings.
    """

    def __init__(self, generator: Any, **arguments: Any) -> None:
        if isinstance(generator, type) or not callable(getattr(generator, "plan", None)):
            raise ValueError(f"generator must be an object with a plan method, such as masks.SLA(), got {generator!r}")
        if unknown := sorted(set(arguments) - set(self.get_defaults())):
            raise TypeError(f"{type(self).__name__} takes {', '.join(self.get_defaults())}; not {', '.join(unknown)}")
        sparsity = arguments.pop("sparsity", None)
        sparsities = check_sparsities(sparsity) if isinstance(sparsity, list | tuple) else ()
        if sparsity is not None:
            if "sparsity" not in getattr(generator, "__dataclass_fields__", ()):
                raise ValueError(f"sparsity needs a generator that is a dataclass with that field, got {generator!r}")
            generator = dataclasses.replace(generator, sparsity=sparsities[0] if sparsities else sparsity)
        names = [name for name in self.get_defaults() if name not in _get_field_defaults(Settings)]
        is_method = isinstance(self, _MethodProcessor)
        method_arguments = {name: getattr(generator, name, None) if is_method else None for name in names}
        method_arguments |= {"sparsity": sparsities} if sparsities else {}
        super().__init__(Settings(generator=generator, sparsities=sparsities, **arguments), **method_arguments)

    @classmethod
    def get_defaults(cls) -> dict[str, Any]:
        """Return the defaults of `sparsity` and of the fields of `Settings`."""
        return {"sparsity": None, **_get_field_defaults(Settings)}

    def _format_arguments(self) -> list[str]:
        """Return the `repr` of the mask generator, followed by the keyword arguments."""
        generator = self.settings.generator
        is_builtin = getattr(masks, type(generator).__name__, None) is type(generator)
        return [f"{'masks.' if is_builtin else ''}{generator!r}", *super()._format_arguments()]


class _MethodProcessor(SparseProcessor):
    """A sparse processor that builds its generator from the class `method`, whose arguments it also accepts."""

    method: ClassVar[type]

    def __init__(self, **arguments: Any) -> None:
        scheduled = {
            name for name, value in arguments.items() if name == "sparsity" and isinstance(value, list | tuple)
        }
        names = [name for name in _get_field_defaults(self.method) if name in arguments.keys() - scheduled]
        method_arguments = {name: arguments.pop(name) for name in names}
        super().__init__(self.method(**method_arguments), **arguments)

    @classmethod
    def get_defaults(cls) -> dict[str, Any]:
        """Return the defaults of the fields of `method` and of `Settings`."""
        return {**_get_field_defaults(cls.method), **_get_field_defaults(Settings)}

    def _format_arguments(self) -> list[str]:
        """Return the keyword arguments without the mask generator, which the class name implies."""
        return super()._format_arguments()[1:]


class SparseSVGProcessor(_MethodProcessor):
    """Sparse VideoGen: each head attends within a spatial or a temporal window.

    It accepts the keyword arguments of `masks.SVG` and `SparseProcessor`.
    """

    method = masks.SVG


class SparseSLAProcessor(_MethodProcessor):
    """SLA: each query block attends to the key blocks with the highest mean-pooled scores.

    It accepts the keyword arguments of `masks.SLA` and `SparseProcessor`.

    Args:
        linear_branch: Add SLA's linear attention branch, whose per-layer weights you train or load. The defaults then
            follow SLA's authors: sparsity=0.9, block_size=(128, 64), dense_steps=0, dense_layers=0 and min_tokens=0.
    """

    method = masks.SLA

    def __init__(self, *, linear_branch: bool = False, **arguments: Any) -> None:
        if not isinstance(linear_branch, bool):
            raise ValueError(f"linear_branch must be True or False, got {linear_branch!r}")
        super().__init__(**self._get_implied_defaults(linear_branch) | arguments)
        self.arguments["linear_branch"] = linear_branch

    @classmethod
    def get_defaults(cls) -> dict[str, Any]:
        """Return the defaults of SLA and of `Settings`, and `linear_branch=False`."""
        return {**super().get_defaults(), "linear_branch": False}

    @staticmethod
    def _get_implied_defaults(linear_branch: bool) -> dict[str, Any]:
        """Return the defaults that `linear_branch` changes."""
        return {"sparsity": 0.9, "block_size": (128, 64), **_ALWAYS_SPARSE} if linear_branch else {}

    def _get_effective_defaults(self) -> dict[str, Any]:
        """Return the defaults, including those that this processor's `linear_branch` changes."""
        return self.get_defaults() | self._get_implied_defaults(self.linear_branch)

    @property
    def branch_class(self) -> type[Branch] | None:
        """`LinearBranch` if `linear_branch` is set, and otherwise None."""
        return LinearBranch if self.linear_branch else None


class SparseVSAProcessor(_MethodProcessor):
    """VSA: attention to the highest-scoring 4x4x4 tiles, plus a gated coarse attention between tiles.

    The gate has per-layer weights that you train or load. The processor accepts the keyword arguments of
    `SparseProcessor`, but `dense_steps`, `dense_layers` and `min_tokens` default to 0.
    """

    method = VSA

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**_ALWAYS_SPARSE | arguments)

    @classmethod
    def get_defaults(cls) -> dict[str, Any]:
        """Return the defaults of VSA and of `Settings`, under which all steps, layers and lengths are sparse."""
        return super().get_defaults() | _ALWAYS_SPARSE

    @property
    def branch_class(self) -> type[Branch]:
        """`CoarseBranch`, VSA's gated attention between tile means."""
        return CoarseBranch


class SparseNeighborhoodProcessor(_MethodProcessor):
    """Neighborhood attention: each token attends to a fixed window in nearby frames.

    It accepts the keyword arguments of `masks.Neighborhood` and `SparseProcessor`.
    """

    method = masks.Neighborhood


class SparseRainFusionProcessor(_MethodProcessor):
    """RainFusion: tokens are ordered in 8x8 tiles, and blocks are selected by their mean-pooled scores.

    It accepts the keyword arguments of `masks.RainFusion` and `SparseProcessor`.
    """

    method = masks.RainFusion


class SparseRadialProcessor(_MethodProcessor):
    """Radial attention: the spatial window shrinks as the distance between frames grows.

    It accepts the keyword arguments of `masks.Radial` and `SparseProcessor`.
    """

    method = masks.Radial


class SparseClusterProcessor(_MethodProcessor):
    """Cluster: similar tokens are sorted into the same blocks, and skipped keys are replaced by their group means.

    It accepts the keyword arguments of `masks.Cluster` and `SparseProcessor`.
    """

    method = masks.Cluster
