"""The order of the tokens in each of ComfyUI's models. Inputs are named as `apply_model` receives them."""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class SequenceOrder:
    """Describes a sequence of leading text, references, target tokens, references, padding and trailing text.

    The default describes a sequence of only the target tokens.

    Attributes:
        text_position: The position of the text in the sequence, or "cross" if it enters by cross-attention.
        text_input: The input that holds the text when `c_crossattn` is None.
        prefix_inputs: The inputs with reference latents that precede the target. A model may ignore them.
        suffix_inputs: The inputs with reference latents that follow the target.
        unlisted_position: The side of the target on which tokens that no input accounts for are. Those after the
            target count as references. With None, a sequence with such tokens stays dense.
        guide_input: An input whose axis 2 counts the reference tokens in the latent's last frames.
        control_input: An input that is zero in reference frames at the latent's start, beyond one latent's channels.
        padding_attribute: The model attribute to whose multiple each image's token count is padded.
        has_key_only_prefix: The tokens before the target attend in separate calls, and are only keys in the target's.
        has_refiners: Other attention layers run before the model first sets the `block_type` option.
        segment_option: The option in which the model may list its (start, end, kind) segments, which take precedence.
        sequence_methods: The model's methods that assemble the sequence.
    """

    text_position: Literal["cross", "first", "last"] = "cross"
    text_input: str = ""
    prefix_inputs: tuple[str, ...] = ()
    suffix_inputs: tuple[str, ...] = ()
    unlisted_position: Literal["before", "after"] | None = None
    guide_input: str = ""
    control_input: str = ""
    padding_attribute: str = ""
    has_key_only_prefix: bool = False
    has_refiners: bool = False
    segment_option: str = ""
    sequence_methods: tuple[str, ...] = ("_forward", "forward_orig")


_WAN = SequenceOrder(prefix_inputs=("reference_latent",), suffix_inputs=("time_dim_concat", "context_latents"))
# LTX may drop some of a guide's tokens, so their number does not follow from the inputs.
_LTX = SequenceOrder(guide_input="keyframe_idxs", unlisted_position="after", sequence_methods=("_process_input",))
_FLUX = SequenceOrder(text_position="first", suffix_inputs=("ref_latents",))

SEQUENCE_ORDERS = {
    "WanModel": _WAN,
    "VaceWanModel": replace(_WAN, control_input="vace_context"),
    "WanModel_S2V": SequenceOrder(unlisted_position="after"),
    "HumoWanModel": SequenceOrder(unlisted_position="after"),
    "LTXVModel": _LTX,
    "LTXAVModel": _LTX,
    "MiniMaxH3Model": SequenceOrder(
        text_position="first",
        unlisted_position="before",
        segment_option="minimax_h3_layout",
        sequence_methods=("_embed_and_pack",),
    ),
    "HunyuanVideo": SequenceOrder(text_position="first", prefix_inputs=("ref_latent",), unlisted_position="before"),
    "Flux": _FLUX,
    "Flux3": SequenceOrder(text_position="last", text_input="txt_states", unlisted_position="after"),
    "Chroma": SequenceOrder(text_position="first", sequence_methods=("forward_orig",)),
    "SingleStreamDiT": replace(_FLUX, has_refiners=True),  # Krea 2
    "QwenImageTransformer2DModel": _FLUX,
    "QwenImage21Transformer2DModel": SequenceOrder(
        text_position="first", prefix_inputs=("ref_latents",), has_key_only_prefix=True
    ),
    "NextDiT": SequenceOrder(  # Z-Image, Lumina 2 and Ming-Image
        text_position="first",
        prefix_inputs=("ref_latents",),
        suffix_inputs=("ref_frames",),
        unlisted_position="before",
        padding_attribute="pad_tokens_multiple",
        has_refiners=True,
        sequence_methods=("patchify_and_embed", "embed_all"),
    ),
}


def get_sequence_order(model_class: type) -> SequenceOrder:
    """Return the entry of `model_class` or of its nearest listed base class, or else the default order.

    A subclass gets its base's entry only if it inherits the methods that assemble the sequence. One that overrides them
    may order its tokens differently, and its text must not be mistaken for target tokens.
    """
    for base in model_class.__mro__:
        if (order := SEQUENCE_ORDERS.get(base.__name__)) is not None:
            methods = [name for name in order.sequence_methods if hasattr(model_class, name)]
            is_inherited = methods and all(getattr(model_class, x) is getattr(base, x, None) for x in methods)
            return order if base is model_class or is_inherited else SequenceOrder()
    return SequenceOrder()
