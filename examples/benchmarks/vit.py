"""Loads pretrained vision transformers with their input: an image, an image and its edited copy, or a clip."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attnproc.call import Call
from attnproc.layout import TokenLayout
from benchmarks import sample_images
from benchmarks.errors import MissingDependencyError

VIT_MODEL_ID, VIT_GRID = "google/vit-base-patch16-224", (72, 112)
# The grid of `--yardstick twin`. It has as many tokens as an editing model has for an image of 1024 px.
EDITING_GRID = (64, 64)
VJEPA_MODEL_ID = "facebook/vjepa2-vitl-fpc64-256"
# Every V-JEPA 2 model was trained with ImageNet's normalization.
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class VisionModelFixture(NamedTuple):
    """A transformers model, its input `pixels`, the `layout` of its tokens, and the other kwargs of its forward."""

    title: str
    model: Any
    pixels: Tensor
    layout: TokenLayout
    forward_kwargs: dict[str, Any]

    def run_forward(self, compute_attention: Callable[[Call], Tensor]) -> None:
        """Run the model once without gradients, with `compute_attention` in place of every SDPA call."""
        with torch.no_grad(), _ReplaceSDPAMode(compute_attention):
            self.model(self.pixels, **self.forward_kwargs)


class _ReplaceSDPAMode(TorchFunctionMode):
    """Redirects SDPA to `compute_attention`. Layer names vary between versions of transformers, but all call SDPA."""

    def __init__(self, compute_attention: Callable[[Call], Tensor]) -> None:
        super().__init__()
        self.compute_attention = compute_attention

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not F.scaled_dot_product_attention:
            return func(*args, **kwargs)
        q, k, v = (x.transpose(1, 2) for x in args[:3])
        call = Call(q=q, k=k, v=v, scale=kwargs.get("scale") or q.shape[3] ** -0.5)
        return self.compute_attention(call).transpose(1, 2)


def load_vit(
    model_id: str, grid: tuple[int, int], device: torch.device, with_edited_copy: bool = False
) -> VisionModelFixture:
    """Load a ViT in float32, with the collage as its input.

    Args:
        model_id: A name on the Hugging Face Hub, or a directory.
        grid: The size of the input in patches, as (rows, columns).
        device: The device of the model and its input.
        with_edited_copy: Whether to append the patches of an edited copy, with the same position embeddings, as the
            layout's suffix.

    Raises:
        MissingDependencyError: If the model is not an RGB ViT, or it or a required package cannot be loaded.
    """
    with _convert_load_errors(f"the ViT {model_id}"):
        from transformers import AutoConfig, ImageProcessingMixin, ViTForImageClassification, ViTModel

        config = AutoConfig.from_pretrained(model_id, trust_remote_code=False)
        if config.model_type != "vit" or config.num_channels != 3:
            raise ValueError("it is not a ViT for RGB images")
        is_classifier = "ViTForImageClassification" in (config.architectures or ())
        model_class = ViTForImageClassification if is_classifier else ViTModel
        model = model_class.from_pretrained(model_id, attn_implementation="sdpa").to(device, torch.float32)
    title = f"{model_id}, {grid[0]}x{grid[1]} patches of four photographs{' and of an edited copy' * with_edited_copy}"
    try:
        preprocessing = ImageProcessingMixin.get_image_processor_dict(model_id)[0]
    except OSError:
        preprocessing, title = {}, f"{title} (scaled to [-1, 1], because the model has no preprocessor_config.json)"
    pixels = sample_images.make_collage([num_patches * config.patch_size for num_patches in grid])
    if with_edited_copy:
        pixels = torch.cat([pixels, sample_images.make_edited_copy(pixels)])
        model.base_model.embeddings.register_forward_hook(_concatenate_image_pair)
    pixels = _normalize_pixels(pixels, preprocessing.get("image_mean", 0.5), preprocessing.get("image_std", 0.5))
    layout = TokenLayout((1, *grid), prefix=1, suffix=grid[0] * grid[1] * with_edited_copy)
    return VisionModelFixture(title, model, pixels.to(device), layout, {"interpolate_pos_encoding": True})


def load_vjepa(model_id: str, device: torch.device) -> VisionModelFixture:
    """Load the encoder of a V-JEPA 2 model in float32, with a clip of its training size as the input.

    Raises:
        MissingDependencyError: If the model is not an RGB V-JEPA 2, or it or a required package cannot be loaded.
    """
    with _convert_load_errors(f"V-JEPA 2 {model_id}"):
        from transformers import AutoConfig, VJEPA2Model

        config = AutoConfig.from_pretrained(model_id, trust_remote_code=False)
        if config.model_type != "vjepa2" or config.in_chans != 3:
            raise ValueError("it is not a V-JEPA 2 model for RGB clips")
        model = VJEPA2Model.from_pretrained(model_id, attn_implementation="sdpa").to(device, torch.float32)
    patches_per_side = config.crop_size // config.patch_size
    grid = config.frames_per_clip // config.tubelet_size, patches_per_side, patches_per_side
    clip = sample_images.make_clip(config.frames_per_clip, config.crop_size)
    pixels = _normalize_pixels(clip, IMAGENET_MEAN, IMAGENET_STD)
    title = f"{model_id}, {'x'.join(map(str, grid))} patches of a pan and zoom over four photographs"
    return VisionModelFixture(title, model, pixels[None].to(device), TokenLayout(grid), {"skip_predictor": True})


@contextlib.contextmanager
def _convert_load_errors(model_name: str) -> Iterator[None]:
    """Check that scikit-image is installed, and re-raise import and load errors as `MissingDependencyError`."""
    try:
        importlib.import_module("skimage")
        yield
    except ImportError as error:
        message = f"{model_name} needs the `bench` extra (transformers and scikit-image): {error}"
        raise MissingDependencyError(message) from None
    except (OSError, ValueError) as error:
        raise MissingDependencyError(f"cannot load {model_name}: {' '.join(str(error).split())}") from None


def _concatenate_image_pair(module: Any, inputs: Any, embeddings: Tensor) -> Tensor:
    """A forward hook that turns the embeddings of a batch of two images into one sequence with one class token."""
    return torch.cat([embeddings[:1], embeddings[1:, 1:]], 1)


def _normalize_pixels(pixels: Tensor, mean: Any, std: Any) -> Tensor:
    return (pixels - torch.tensor(mean).view(-1, 1, 1)) / torch.tensor(std).view(-1, 1, 1)
