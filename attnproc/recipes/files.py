"""Recipes as JSON. A file names only attnproc's own classes, so loading runs no code from it."""

import json
from collections.abc import Collection, Mapping
from dataclasses import asdict, fields
from os import PathLike
from pathlib import Path
from typing import Any

from attnproc import processors, stored
from attnproc.models.sdpa_modules import get_processor, is_module_forward
from attnproc.models.selection import find_denoisers, find_layer_refs
from attnproc.patching import find_patches
from attnproc.processors import Processor, SparseProcessor
from attnproc.processors.binding import get_runner
from attnproc.recipes.cache import CachedModel
from attnproc.recipes.compiling import CompiledBlock
from attnproc.recipes.fusion import FusedBlock
from attnproc.recipes.linears import QuantizationPatch
from attnproc.recipes.model_signature import ModelSize, get_model_sizes
from attnproc.recipes.presets import resolve_recipe
from attnproc.recipes.recipe import Recipe, StepCache
from attnproc.runtime.workload import Workload
from attnproc.saving import replace_atomically
from attnproc.vae.patch import FastVAEMethod, find_vaes

FORMAT, VERSION = "attnproc recipe", 3
MAX_FILE_BYTES = 4 << 20  # A processor for each of 1,000 layers takes a tenth of this.
_PROCESSOR_CLASSES = {
    name: cls
    for name, cls in vars(processors).items()
    if isinstance(cls, type) and issubclass(cls, Processor) and cls not in (Processor, SparseProcessor)
}
_SIZE_KEYS = {"class": str, "attention_layers": int, "width": int}


def save(setup: Any, path: str | PathLike[str]) -> None:
    """Write a set-up to a JSON recipe file. An existing file is replaced only once the new one is complete.

    Args:
        setup: A `Recipe`, a preset's name, a calibration, one processor, a dict of processors, or a pipeline or model
            whose current set-up is saved.
        path: The file to write.

    Raises:
        ValueError: If the set-up has trained weights or a user-defined generator, which a recipe file cannot hold.
    """
    if not isinstance(path, str | PathLike):
        raise ValueError(f"save takes the set-up and then a path, got a {type(path).__name__} for the path")
    text = _serialize_recipe(_check_no_trained_weights(_convert_to_recipe(setup)))
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def load(path: str | PathLike[str]) -> Recipe:
    """Read the recipe file at `path`, for `optimize` or `apply`.

    Raises:
        ValueError: If the file is too large, is not valid JSON, has a newer version, or has an unknown or invalid key.
    """
    with Path(path).open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    try:
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"it is too large for a recipe, which has at most {MAX_FILE_BYTES >> 20} MB")
        return _parse_recipe(json.loads(data, object_pairs_hook=_build_unique_dict))
    except json.JSONDecodeError as error:
        cause = "truncated" if error.doc.count("{") > error.doc.count("}") or not error.doc else "not valid JSON"
        raise ValueError(f"{path}: the file is {cause} ({error})") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path}: the file is not JSON text in UTF-8") from None
    except RecursionError:
        raise ValueError(f"{path}: the file is nested too deeply for a recipe") from None
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"{path}: {error}") from None


def _convert_to_recipe(setup: Any) -> Recipe:
    """Return the `Recipe` of a recipe, a preset's name, processors, or a pipeline's or model's current set-up."""
    if isinstance(setup, Recipe | str):
        return resolve_recipe(setup)
    if isinstance(setup, Mapping | Processor):
        return Recipe(processors=setup, models=getattr(setup, "models", ()))
    layer_refs = find_layer_refs(setup)
    has_one_denoiser = len(find_denoisers(setup)) == 1
    runners = {ref.name if has_one_denoiser else name: get_runner(ref.layer) for name, ref in layer_refs.items()}
    assignment: dict[str, Any] = {name: runner and runner.processor for name, runner in runners.items()}
    distinct_processors = set(assignment.values())
    # In a fresh model from outside diffusers, only these names identify the attention layers.
    needs_layer_names = len(distinct_processors) > 1 or (
        distinct_processors != {None} and any(is_module_forward(get_processor(x.layer)) for x in layer_refs.values())
    )
    models = list(find_denoisers(setup).values())
    quantization = next(iter(find_patches(models, QuantizationPatch)), None)
    return Recipe(
        processors=assignment if needs_layer_names and assignment else next(iter(distinct_processors), None),
        cache=next((x.settings for x in find_patches(models, CachedModel)), None),
        fuse=bool(find_patches(models, FusedBlock)),
        compile=bool(find_patches(models, CompiledBlock)),
        quantize=None if quantization is None else quantization.config.requested,
        quantize_warmup=quantization is None or quantization.warmup_processors is None,
        vae=bool(find_patches(find_vaes(setup).values(), FastVAEMethod)),
        models=get_model_sizes(setup),
        tuned_for=next((runner.tuned_for for runner in runners.values() if runner), ()),
    )


def _check_no_trained_weights(recipe: Recipe) -> Recipe:
    """Return `recipe`, or raise ValueError if one of its processors has a trained branch."""
    if recipe.has_trained_weights:
        raise ValueError(
            "a recipe file holds no weights, so it cannot have VSA or SLA's linear branch. Keep those with "
            "save_pretrained and attnproc.load_trained; attnproc.optimize then leaves them in place."
        )
    return recipe


def _serialize_recipe(recipe: Recipe) -> str:
    """Return JSON with one line per field and layer. Defaults are included, since a release may change them."""
    header = {
        "format": FORMAT,
        "version": VERSION,
        "models": [dict(zip(_SIZE_KEYS, size, strict=True)) for size in recipe.models],
        "tuned_for": [workload._asdict() for workload in recipe.tuned_for],
        "fuse": recipe.fuse,
        "compile": recipe.compile,
        "quantize": recipe.quantize,
        "quantize_warmup": recipe.quantize_warmup,
        "vae": recipe.vae,
        "cache": recipe.cache and asdict(recipe.cache),
    }
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}," for key, value in header.items()]
    layers = ",\n".join(
        f"    {json.dumps(name)}: {json.dumps(_serialize_processor(x))}"
        for name, x in recipe.processors_by_layer.items()
    )
    return "\n".join(["{", *lines, '  "processors": {', layers, "  }", "}", ""])


def _serialize_processor(processor: Any) -> dict[str, Any] | None:
    """Return the JSON object that holds the class name and all arguments of `processor`."""
    if processor is None:
        return None
    cls, arguments = type(processor), processor.arguments
    if cls is SparseProcessor:
        generator = processor.settings.generator
        cls = next((x for x in _PROCESSOR_CLASSES.values() if getattr(x, "method", None) is type(generator)), cls)
        explicit_arguments = {name: value for name, value in arguments.items() if (name, value) != ("sparsity", None)}
        # A generator from an earlier pickle lacks the fields that were added since, so those take their defaults.
        arguments = {**cls.get_defaults(), **getattr(generator, "__dict__", {}), **explicit_arguments}
    if cls not in _PROCESSOR_CLASSES.values():
        raise ValueError(f"cannot save {processor!r}: a file holds no code, so it can name only attnproc's own methods")
    return {
        "class": cls.__name__,
        **{name: arguments[name] for name in cls.get_defaults() if name != "linear_branch"},
    }


def _build_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a dict from JSON key-value pairs, or raise ValueError if a key is repeated."""
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key!r} appears twice")
        result[key] = value
    return result


def _check_object(location: str, value: Any, keys: Collection[str] | None = None) -> dict[str, Any]:
    """Return `value` if it is a dict with only the allowed `keys`, or raise a ValueError that names `location`."""
    if not isinstance(value, dict):
        raise ValueError(f"{location} must be a JSON object, got {json.dumps(value)[:60]}")
    if keys is not None and (unknown_keys := [key for key in value if key not in keys]):
        raise ValueError(f"unknown key {unknown_keys[0]!r} in {location}; the keys are {', '.join(keys)}")
    return value


def _parse_recipe(data: Any) -> Recipe:
    """Validate the parsed JSON of a recipe file, migrate it to the current version, and build the `Recipe`."""
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ValueError(f'it is not a recipe: it lacks "format": "{FORMAT}"')
    if type(version := data.get("version")) is not int or version < 1:
        raise ValueError(f"version must be a positive integer, got {version!r}")
    if version > VERSION:
        raise ValueError(f"its format version {version} is newer than this attnproc's {VERSION}; upgrade attnproc")
    data, names = stored.migrate_recipe_file(data, version), [field.name for field in fields(Recipe)]
    values = {
        name: x for name, x in _check_object("the recipe", data, ["format", "version", *names]).items() if name in names
    }
    if values.get("processors") is not None:
        values["processors"] = {
            x: _parse_processor(x, y) for x, y in _check_object("processors", values["processors"]).items()
        }
    if values.get("cache") is not None:
        values["cache"] = StepCache(
            **_check_object("cache", values["cache"], [field.name for field in fields(StepCache)])
        )
    if not isinstance(sizes := values.get("models", []), list):
        raise ValueError("models must be a list; an empty one stands for any model")
    if not isinstance(workloads := values.get("tuned_for", []), list):
        raise ValueError("tuned_for must be a list; an empty one stands for any run")
    values |= {"models": tuple(map(_parse_model_size, sizes)), "tuned_for": tuple(map(_parse_workload, workloads))}
    return _check_no_trained_weights(Recipe(**values))


def _parse_model_size(data: Any) -> ModelSize:
    """Return the `ModelSize` for one JSON entry of a recipe's `models`, or raise ValueError if it is invalid."""
    _check_object("a model", data, _SIZE_KEYS)
    if invalid_keys := [key for key, cls in _SIZE_KEYS.items() if type(data.get(key)) is not cls]:
        raise ValueError(f"a model's {invalid_keys[0]!r} is missing or of the wrong type")
    return ModelSize(*(data[key] for key in _SIZE_KEYS))


def _parse_workload(data: Any) -> Workload:
    """Return the `Workload` for one JSON entry of a recipe's `tuned_for`, or raise ValueError if it is invalid."""
    num_steps, latent = map(_check_object("tuned_for", data, Workload._fields).get, Workload._fields)
    numbers = [
        0 if num_steps is None else num_steps,
        *(latent if isinstance(latent, list) else [0 if latent is None else None]),
    ]
    if any(type(x) is not int for x in numbers):
        raise ValueError("in tuned_for, steps must be an integer and latent a list of integers, or null")
    return Workload(num_steps, None if latent is None else tuple(latent))


def _parse_processor(layer: str, data: Any) -> Processor | None:
    """Build the processor for the name or glob `layer` from its JSON object. null stands for the stock one."""
    if data is None:
        return None
    location = f"the processor for {layer!r}"
    name = _check_object(location, data).get("class")
    if not isinstance(name, str) or name not in _PROCESSOR_CLASSES:
        raise ValueError(f"unknown class {name!r} in {location}; the classes are {', '.join(_PROCESSOR_CLASSES)}")
    _check_object(location, data, ["class", *_PROCESSOR_CLASSES[name].get_defaults()])
    try:
        return _PROCESSOR_CLASSES[name](**{key: value for key, value in data.items() if key != "class"})
    except (ValueError, TypeError) as error:
        raise ValueError(f"in {location}, {error}") from None
