"""`attnproc.load_trained`: matches a checkpoint's keys to a model's layers, and sets their processors and weights."""

import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from attnproc.internals.accelerate import get_accelerate_hook
from attnproc.internals.torch import COMPILE_WRAPPER_NAME
from attnproc.masks.vsa import TILE_SIZE
from attnproc.models.families import get_family
from attnproc.models.layers import cache_model_scans, get_block_name, get_layer_infos
from attnproc.models.sdpa_modules import get_processor
from attnproc.models.selection import LayerRef, Layers, find_denoisers, find_layer_refs, is_controlnet, select_layers
from attnproc.processors import Processor, SparseSLAProcessor, SparseVSAProcessor, weights
from attnproc.processors.api import apply_processors
from attnproc.processors.binding import get_branch, get_runner, has_weights
from attnproc.trained.branch import Branch, find_query_projection
from attnproc.trained.checkpoints import FASTVIDEO_CONFIG_NAME, LazyTensors, open_checkpoints
from attnproc.trained.sla import LinearBranch
from attnproc.trained.vsa import CoarseBranch

_BRANCH_INFIX = "processor.branch."
_WRAPPER_PATTERN = re.compile(
    rf"\b({COMPILE_WRAPPER_NAME}|_checkpoint_wrapped_module|_fsdp_wrapped_module|base_layer)\."
)
_WAN_14B_INNER_DIM = 5120


def load_trained(
    pipe_or_model: Any, source: Any, sparsity: float | None = None, *, layers: Layers | None = None, **arguments: Any
) -> None:
    """Load a checkpoint's VSA or SLA branch weights into a model, and set the processor that uses them.

    The method is detected from the checkpoint's keys. The model's other weights are not read, so load the model itself
    from the same checkpoint first. If an error is raised, the model is unchanged.

    Args:
        pipe_or_model: A diffusers pipeline or a model.
        source: A state dict, a file, a directory, or a Hub name with an optional path, as in "owner/name/model.pth".
        sparsity: The processor's sparsity. None takes it from FastVideo's inference config beside the checkpoint, or
            else from the layer's current processor of the same method, or else from the method's released models.
        layers: Names, globs or block indices, as for `apply`, for a checkpoint that has weights for only some layers.
        **arguments: Further arguments of `SparseVSAProcessor` or `SparseSLAProcessor`.

    Raises:
        FileNotFoundError: `source` is neither a local path nor a Hub repository with a checkpoint.
        ValueError: The checkpoint is unreadable or does not fit the model, or a layer already has trained weights of
            the other method.
    """
    with cache_model_scans():
        _load_branches(
            pipe_or_model, source, layers, arguments if sparsity is None else arguments | {"sparsity": sparsity}
        )


def _load_branches(pipe_or_model: Any, source: Any, layers: Layers | None, arguments: dict[str, Any]) -> None:
    """Validate every denoiser's checkpoint, and only then install the processors and weights."""
    models = find_denoisers(pipe_or_model)
    models = {name: model for name, model in models.items() if not is_controlnet(model)} or models
    layer_refs = find_layer_refs(pipe_or_model)
    layer_infos = {model: get_layer_infos(model) for model in models.values()}
    layer_refs = {x: layer_refs[x] for x in select_layers(layer_refs, layers) if layer_refs[x].model in layer_infos}
    layer_refs = {name: ref for name, ref in layer_refs.items() if layer_infos[ref.model][ref.name].is_target}
    if not layer_refs:
        raise ValueError(
            f"layers={layers!r} matches no self-attention layer over the latent tokens of "
            f"{type(pipe_or_model).__name__}"
        )
    models = {name: model for name, model in models.items() if any(x.model is model for x in layer_refs.values())}
    processors: dict[str, Processor] = {}
    states: dict[str, dict[str, Tensor]] = {}
    for component, (raw_tensors, inference_config) in open_checkpoints(list(models), source).items():
        weights.check_offloading(models[component])
        tensors = {_WRAPPER_PATTERN.sub("", key): read for key, read in raw_tensors.items()}
        _check_base_weights_loaded(models[component], tensors)
        model_refs = {name: ref for name, ref in layer_refs.items() if ref.model is models[component]}
        branch_class = _detect_branch_class(tensors)
        states |= _read_branch_states(branch_class, tensors, model_refs, allow_unexpected=layers is not None)
        processors |= _choose_processors(
            branch_class,
            tensors,
            model_refs,
            (_read_vsa_arguments(inference_config) if branch_class is CoarseBranch else {}) | arguments,
        )
        _warn_if_base_weights_differ(tensors, next(iter(model_refs.values())))
    _install_branches(pipe_or_model, processors, {layer_refs[name]: state for name, state in states.items()})


def _install_branches(target: Any, processors: dict[str, Processor], states: dict[LayerRef, dict[str, Tensor]]) -> None:
    """Set `processors` and load `states` into their branches. An error or an interrupt rolls back both."""
    previous_states = {
        x: (branch, weights.copy_branch_state(branch)) for x in states if (branch := get_branch(x.layer)) is not None
    }
    swap = apply_processors(target, processors)
    try:
        for ref, state in states.items():
            if (branch := get_branch(ref.layer)) is not None:
                weights.install_branch_weights(branch, ref.layer, state)
    except BaseException:
        swap.undo()
        for ref, (branch, state) in previous_states.items():
            weights.install_branch_weights(branch, ref.layer, state)
        raise
    finally:
        for model in {ref.model for ref in states}:
            weights.reapply_group_offloading(model)


def _check_base_weights_loaded(model: nn.Module, tensors: LazyTensors) -> None:
    """Raise ValueError if model weights are on the meta device, where diffusers leaves those it finds no key for."""
    meta_names = [name for name, x in model.named_parameters() if x.is_meta]
    if meta_names and not any(get_accelerate_hook(x) for x in model.modules()):
        fastvideo_keys = [key for key in tensors if re.search(r"blocks\.0\.(to_q|ffn\.fc_in)\.weight$", key)]
        cause = (
            fastvideo_keys
            and f"The checkpoint has FastVideo's own names, such as {fastvideo_keys[0]}, which diffusers ignores. "
        )
        raise ValueError(
            f"{len(meta_names)} of the model's weights were never loaded and are on the meta device: "
            f"{_format_keys(meta_names, 3)}. {cause or ''}Load the model from a checkpoint with diffusers' key names, "
            "or with from_single_file from its original checkpoint, and then call load_trained."
        )


def _find_branch_keys(branch_class: type[Branch], tensors: LazyTensors) -> list[str]:
    """Return the checkpoint's keys that belong to this kind of branch, excluding LoRA weights."""
    return [key for key in tensors if branch_class.linear_name in key.split(".") and ".lora_" not in key]


def _detect_branch_class(tensors: LazyTensors) -> type[Branch]:
    """Return the branch class whose weights the checkpoint has. Raises ValueError unless there is exactly one."""
    branch_classes = [
        branch_class for branch_class in (CoarseBranch, LinearBranch) if _find_branch_keys(branch_class, tensors)
    ]
    if len(branch_classes) != 1:
        both, conjunction = ("both", "and") if branch_classes else ("neither", "nor")
        raise ValueError(f"the checkpoint has {both} VSA's to_gate_compress {conjunction} SLA's proj_l among its keys")
    return branch_classes[0]


def _read_branch_states(
    branch_class: type[Branch], tensors: LazyTensors, layer_refs: Mapping[str, LayerRef], allow_unexpected: bool
) -> dict[str, dict[str, Tensor]]:
    """Read the state dict of each layer's branch from the checkpoint.

    Raises:
        ValueError: Keys are missing, duplicated or invalid, or are unexpected while `allow_unexpected` is false. The
            message lists them.
    """
    keys = _find_branch_keys(branch_class, tensors)
    unexpected = dict.fromkeys(keys)
    keys_by_suffix = _index_by_suffix(keys)
    states: dict[str, dict[str, Tensor]] = {name: {} for name in layer_refs}
    missing, mismatched, duplicated = [], [], []
    for name, ref in layer_refs.items():
        if has_weights(get_processor(ref.layer)):
            raise ValueError(f"{name} has a diffusers processor with its own weights, so it cannot take a branch")
        current_branch = get_branch(ref.layer)
        if type(current_branch) is not branch_class and weights.is_trained(current_branch, ref.model):
            raise ValueError(
                f"{name} has trained weights of another method than the checkpoint's, and nothing was changed. To "
                "drop them, call attnproc.remove(model, trained=True) first."
            )
        branch = (
            current_branch
            if current_branch is not None and type(current_branch) is branch_class
            else weights.create_meta_branch(branch_class, *ref)
        )
        stems = [
            *(f"{get_block_name(ref.name)}.{x}" for x in branch_class.checkpoint_infixes),
            f"{ref.name}.{_BRANCH_INFIX}",
        ]
        for parameter_name, expected in branch.linear.state_dict().items():
            matches = [
                key for stem in stems for key in keys_by_suffix[f"{stem}{branch_class.linear_name}.{parameter_name}"]
            ]
            for key in matches:
                unexpected.pop(key, None)
            if len(matches) > 1:
                duplicated.append(" and ".join(matches))
            elif not matches:
                missing.append(
                    f"{_find_checkpoint_stem(stems, branch_class, keys)}{branch_class.linear_name}.{parameter_name}"
                )
            elif mismatch := _describe_mismatch(value := tensors[matches[0]](), expected):
                mismatched.append(f"{matches[0]} ({mismatch})")
            else:
                states[name][parameter_name] = value
    keys_by_problem = {"missing": missing, "with invalid tensors": mismatched, "duplicated": duplicated}
    keys_by_problem["unexpected"] = [] if allow_unexpected else list(unexpected)
    if messages := [f"Keys {title}: {_format_keys(keys)}." for title, keys in keys_by_problem.items() if keys]:
        raise ValueError(f"the checkpoint does not fit the model, and nothing was changed. {' '.join(messages)}")
    return states


def _index_by_suffix(keys: Iterable[str]) -> defaultdict[str, list[str]]:
    """Map every dotted suffix to the keys that end in it, because trainers add prefixes such as "net."."""
    keys_by_suffix = defaultdict(list)
    for key in keys:
        parts = key.split(".")
        for start in range(len(parts)):
            keys_by_suffix[".".join(parts[start:])].append(key)
    return keys_by_suffix


def _find_checkpoint_stem(stems: list[str], branch_class: type[Branch], keys: list[str]) -> str:
    """Return the one of a layer's key `stems` whose format the checkpoint uses for other layers."""
    matches = [x for x in stems if re.sub(r"\d+", "", x + branch_class.linear_name) in re.sub(r"\d+", "", keys[0])]
    return (matches or stems)[0]


def _describe_mismatch(value: Tensor, expected: Tensor) -> str | None:
    """Return why `value` cannot be loaded into the parameter `expected`, or None if it can."""
    if value.shape != expected.shape:
        return f"shape {list(value.shape)}, expected {list(expected.shape)}"
    if not value.is_floating_point() or value.itemsize < 2:
        return f"quantized to {value.dtype}"
    if value.is_meta:
        return "on the meta device, as in an offloaded model"
    return None if value.to(expected.dtype).float().isfinite().all() else f"not finite in {expected.dtype}"


def _format_keys(keys: Collection[str], max_count: int = 8) -> str:
    """Join the first `max_count` keys for an error message, and give the number of the remaining ones."""
    return ", ".join(list(keys)[:max_count]) + (f" and {len(keys) - max_count} more" if len(keys) > max_count else "")


def _read_vsa_arguments(inference_config: dict[str, Any]) -> dict[str, Any]:
    """Return the processor arguments that FastVideo's inference config specifies.

    Raises:
        ValueError: The config specifies a tile size or a reference sparsity that attnproc does not implement.
    """
    for name, supported_value in (("vsa_tile_size", TILE_SIZE), ("vsa_ref_keep_rate", None)):
        if inference_config.get(name) not in (supported_value, None):
            raise ValueError(
                f"the checkpoint's {FASTVIDEO_CONFIG_NAME} has {name}={inference_config[name]!r}, and nothing was "
                f"changed. attnproc's VSA uses tiles of {TILE_SIZE} tokens and attends to references exactly, which "
                "these weights were not trained for."
            )
    return {} if inference_config.get("vsa_sparsity") is None else {"sparsity": inference_config["vsa_sparsity"]}


def _choose_processors(
    branch_class: type[Branch], tensors: LazyTensors, layer_refs: Mapping[str, LayerRef], arguments: dict[str, Any]
) -> dict[str, Processor]:
    """Return each layer's processor: its current one updated with `arguments` if the method is the same, or a new one.

    Warns if the sparsity that the checkpoint was trained at cannot be determined.
    """
    first_ref = next(iter(layer_refs.values()))
    is_h3 = branch_class is CoarseBranch and bool(get_family(first_ref.model).segment_inputs)
    if branch_class is LinearBranch:
        default_processor: Processor = SparseSLAProcessor(linear_branch=True, **arguments)
    else:  # FastVideo runs Wan 14B at 0.9 and smaller ones at 0.8; MiniMax-H3 at 0.9, but at 0.8 for eight steps.
        is_large = is_h3 or branch_class.get_feature_sizes(first_ref.layer)[0] >= _WAN_14B_INNER_DIM
        default_processor = SparseVSAProcessor(**{"sparsity": 0.9 if is_large else 0.8, **arguments})
    processors = dict.fromkeys(layer_refs, default_processor)
    for name, ref in layer_refs.items():
        if (runner := get_runner(ref.layer)) is not None and type(runner.branch) is branch_class:
            processors[name] = runner.processor.replace_arguments(**arguments)
    is_sparsity_unknown = "sparsity" not in arguments and any(x is default_processor for x in processors.values())
    if is_sparsity_unknown and (is_h3 or _BRANCH_INFIX in _find_branch_keys(branch_class, tensors)[0]):
        warnings.warn(
            "attnproc: a checkpoint does not say at which sparsity it was trained, so it runs as "
            f"{default_processor!r}. Pass sparsity= to load_trained.",
            stacklevel=4,
        )
    return processors


def _warn_if_base_weights_differ(tensors: LazyTensors, ref: LayerRef) -> None:
    """Warn if the checkpoint's base weights differ from the model's: a branch fits only those it was trained with.

    Only the query projection of one layer is compared.
    """
    model_weight, block = getattr(find_query_projection(ref.layer), "weight", None), get_block_name(ref.name)
    suffixes = (f".{ref.name}.to_q.weight", f".{block}.to_q.weight", f".{block}.self_attn.q.weight")
    keys = [key for key in tensors if f".{key}".endswith(suffixes)]
    if not keys or type(model_weight) is not torch.nn.Parameter or model_weight.is_meta or model_weight.itemsize < 2:
        return
    checkpoint_weight = tensors[keys[0]]()
    if not _describe_mismatch(checkpoint_weight, model_weight) and not torch.allclose(
        checkpoint_weight.cpu().float(), model_weight.cpu().float(), 2**-7, 1e-6
    ):
        warnings.warn(
            f"attnproc: the checkpoint's {keys[0]} differs from the model's, and load_trained reads only the branch's "
            "weights. Load the model itself from the same checkpoint.",
            stacklevel=4,
        )
