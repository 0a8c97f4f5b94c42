"""Support for stored files: the names by which a pickle finds attnproc's classes, and migrations of earlier formats.

A new pickle names an internal class only by its key in `_KINDS`, so the class can be moved or renamed. The samples in
tests/released pin the names that earlier pickles hold.
"""

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_KINDS = {
    "bound": "processors.binding:_blank",
    "site": "processors.layer_runner:DiffusersLayerRunner",
    "tracker": "processors.tracker:Tracker",
    "mixed": "patching.mixin:create_blank_module",
    "rerouted": "models.sdpa_modules:ProcessorCallMixin",
    "guarded": "models.layout_inference:TraceCleanupMixin",
    "unintercepted": "processors.binding:DisableOverrideMixin",
    "own forward": "models.sdpa_modules:ModuleForwardProcessor",
    "compiler": "recipes.compiling:CompileFailureCache",
    "compiled block": "recipes.compiling:CompiledBlock",
    "cached model": "recipes.cache:CachedModel",
    "fast vae": "vae.patch:FastVAEMethod",
    "8-bit linear": "recipes.linears:QuantizedLinear",
    "quantization patch": "recipes.linears:QuantizationPatch",
    "fused block": "recipes.fusion:FusedBlock",
    "compiled fallback": "recipes.fusion:CompiledFallback",
    "verification cache": "blocks.eligibility:VerificationCache",
}

# The functions that a `Family` named in pickles up to release 0.2.0, with their current names.
_GRID_FUNCTIONS = {
    **{
        name: f"read_{name}_grid"
        for name in ("image", "image_or_video", "ltx", "ltx2", "qwen_image", "unet", "uvit", "video")
    },
    **{
        name: f"read_{name}_spec"
        for name in (
            "bria_fibo_2", "cosmos3", "flux", "flux3", "framepack", "glm_image", "hidream", "joy_image",
            "joy_image_plus", "lumina2", "qwen_image_21", "wan_animate", "z_image",
        )
    },
    "cosmos_control": "read_cosmos_controlnet_grid",
    "no_grid": "read_no_grid",
    "references": "read_no_target",
    "sd3_control": "read_sd3_controlnet_grid",
    "video_channels_last": "read_channels_last_grid",
    "video_frames_first": "read_frames_first_grid",
}  # fmt: skip
_POSITION_FUNCTIONS = {
    **{
        name: f"locate_{name}"
        for name in (
            "after_vace_references", "before_typed_frames", "beside_gist", "in_flux_ids", "in_image_ids",
            "in_krea_ids", "in_video_coords",
        )
    },
    "in_last_image": "locate_last_image",
    "in_last_video": "locate_last_video",
}  # fmt: skip
_FAMILY_FIELDS = {
    "config": "config_keys",
    "doubles": "has_doubled_layers",
    "levels": "is_multiscale",
    "locate": "locate_target",
    "one_mask": "has_shared_mask",
    "packed": "is_packed",
    "positions": "position_input",
    "time_rises": "rising_timestep_limit",
}

# For each module that an earlier pickle names: the names that it took from there, and where each one is now.
_PICKLED_NAMES = {
    "processors.families": {"Family": "stored:_StoredState"},
    "processors.grids": {
        **{old: f"models.grids:{new}" for old, new in _GRID_FUNCTIONS.items()},
        "locate_image": "models.positions:locate_in_flux_ids",
        "locate_video": "models.positions:locate_in_video_coords",
    },
    "processors.layers": {"Role": "runtime.layout_provider:LayerInfo"},
    "processors.picture": {"Family": "stored:_StoredState"},
    "processors.plain": {"OwnForward": _KINDS["own forward"], "_blank": "stored:_create_sdpa_module"},
    "processors.positions": {old: f"models.positions:{new}" for old, new in _POSITION_FUNCTIONS.items()},
    "processors.scenes": {"Reader": "stored:_StoredState"},
    "processors.search": {"Search": "stored:_StoredState"},
    "processors.settings": {"Settings": "runtime.settings:Settings"},
    "processors.site": {"Site": _KINDS["site"]},
    "recipes.blocks": {"CompiledBlock": _KINDS["compiled block"], "Compiler": _KINDS["compiler"]},
    "recipes.identity": {"ModelSize": "recipes.model_signature:ModelSize"},
    "recipes.linears": {"Format": "recipes.linears:QuantizationConfig"},
    "runtime.scene": {"Role": "runtime.layout_provider:LayerInfo"},
    "tools.calibrate": {"_Layer": "tools.layer_selection:LayerSearchSpace"},
    "tools.compare": {"Rendition": "tools.compare:GenerationResult"},
    "tools.layer_errors": {"Option": "tools.layer_errors:LayerCandidate"},
}


class _StoredState:
    """Receives the attributes of a pickled object whose class has changed, for a migration to read."""


def _import_object(path: str) -> Any:
    """Return the object at `path`, which has the form "module:name" with the module relative to the package."""
    module, _, name = path.partition(":")
    return getattr(importlib.import_module(f"attnproc.{module}"), name)


def resolve_kind(kind: str) -> Any:
    """Return the class or factory function that pickles refer to by the key `kind`."""
    return _import_object(_KINDS[kind])


def blank(kind: str, *arguments: Any) -> Any:
    """Create an uninitialized object of that `kind`, for pickle to fill. Pickles hold this function's name."""
    factory = resolve_kind(kind)
    return object.__new__(factory) if isinstance(factory, type) else factory(*arguments)


def _create_sdpa_module(original_class: type) -> Any:
    """Create an uninitialized layer of `original_class` whose calls go through its processor."""
    return blank("mixed", original_class, "rerouted")


def make_pickle_getattr(module_name: str) -> Callable[[str], Any]:
    """Return a module-level `__getattr__` that resolves the names which earlier pickles take from `module_name`."""
    paths = _PICKLED_NAMES[module_name.removeprefix("attnproc.")]

    def resolve_name(name: str) -> Any:
        """Return the current object for the pickled `name`, or raise AttributeError if it has none."""
        if name not in paths:
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        return _import_object(paths[name])

    return resolve_name


def migrate_min_tokens(arguments: dict[str, Any]) -> dict[str, Any]:
    """Replace `min_tokens=4096` by None. Up to release 0.2.0, that value stood for the device's default."""
    return arguments | {"min_tokens": None} if arguments.get("min_tokens") == 4096 else arguments


def migrate_recipe_file(data: dict[str, Any], version: int) -> dict[str, Any]:
    """Convert the parsed JSON of a recipe file of format `version` to the current format."""
    if version > 1 or not isinstance(layers := data.get("processors"), dict):
        return data
    return data | {"processors": {x: migrate_min_tokens(y) if isinstance(y, dict) else y for x, y in layers.items()}}


def migrate_processor_state(state: dict[str, Any]) -> dict[str, Any]:
    """Convert a processor's pickled state. Up to release 0.2.0 it held a `Settings` object instead of a dict."""
    if isinstance(state["settings"], dict):
        return state
    settings, arguments = map(migrate_min_tokens, (vars(state["settings"]), state["arguments"]))
    return state | {"settings": settings, "arguments": arguments}


def migrate_calibration_state(state: dict[str, Any]) -> dict[str, Any]:
    """Convert a calibration's pickled state. Up to release 0.2.0 its processor arguments were named `_settings`."""
    if "_settings" not in state:
        return state
    other_items = {name: value for name, value in state.items() if name != "_settings"}
    return other_items | {"_arguments": migrate_min_tokens(state["_settings"])}


def migrate_tracker_state(state: dict[str, Any]) -> dict[str, Any]:
    """Convert a tracker's pickled state. Up to release 0.2.0 it held a `Family` instead of the model's class names."""
    if "lineage" in state:
        return state
    reader = vars(state["reader"]) if "reader" in state else state
    fields = {_FAMILY_FIELDS.get(name, name): value for name, value in vars(reader["family"]).items()}
    family = _import_object("models.token_spec:Family")(**fields)
    return state | {"lineage": (reader.get("unknown") or "the model",), "family": family}


class _PickledModuleFinder:
    """Imports the modules that no longer exist but that earlier pickles name. Each holds only the pickled names."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """Return a spec if `name` is a module of attnproc in `_PICKLED_NAMES`, and otherwise None."""
        package, _, module = name.partition(".")
        return ModuleSpec(name, self) if package == "attnproc" and module in _PICKLED_NAMES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Return None, which makes the import system create its default module."""

    def exec_module(self, module: ModuleType) -> None:
        """Give `module` a `__getattr__` that resolves the pickled names."""
        vars(module)["__getattr__"] = make_pickle_getattr(module.__name__)


sys.meta_path.append(_PickledModuleFinder())
