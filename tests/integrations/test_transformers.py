"""`attn_implementation="attnproc"` against transformers' own attention implementations."""

import ast
import inspect
import re
from pathlib import Path

import pytest
import torch

import attnproc
from attnproc.backends import dispatch

transformers = pytest.importorskip("transformers")

SMALL_CONFIG = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 99,
}
INPUT_IDS = torch.randint(3, 99, (2, 12), generator=torch.Generator().manual_seed(0))
LEFT_PADDED = (torch.arange(12) >= torch.tensor([[0], [5]])).long()
BERT = pytest.param(
    "bert",
    marks=pytest.mark.skipif(
        transformers.__version__.startswith("4."), reason="BERT accepts custom attention only from transformers 5"
    ),
)


@pytest.fixture(params=["native", "torch"])
def used_backends(request, monkeypatch):
    """Register a backend with transformers, and assert after the test that it was the only one that ran."""
    attnproc.register_transformers(backend=request.param)
    names, dispatch_attention = [], dispatch.dispatch_attention

    def dispatch_and_record(*arguments):
        result = dispatch_attention(*arguments)
        names.append(result[2])
        return result

    monkeypatch.setattr(dispatch, "dispatch_attention", dispatch_and_record)
    yield names
    assert set(names) == {request.param}


def build_model_pair(build, stock="eager"):
    """Yield two models with the same weights, one with `stock` attention and one with attnproc's."""
    for implementation in (stock, "attnproc"):
        torch.manual_seed(0)
        yield build(attn_implementation=implementation).eval()


def load_pretrained_pair(loader, name):
    try:
        return list(build_model_pair(lambda **options: loader.from_pretrained(name, **options), "sdpa"))
    except OSError as error:
        pytest.skip(f"cannot download {name}: {str(error).splitlines()[0]}")


def assert_hidden_states_match(models, valid_tokens=slice(None), **inputs):
    with torch.no_grad():
        expected, actual = (model(**inputs).last_hidden_state[valid_tokens] for model in models)
    torch.testing.assert_close(actual, expected, atol=5e-4, rtol=1e-4)


@pytest.mark.parametrize("mask", [None, LEFT_PADDED, LEFT_PADDED.flip(1)], ids=["unpadded", "left", "right"])
@pytest.mark.parametrize("family", [BERT, "clip_text_model", "llama", "mistral"])
def test_tiny_text_models_match_eager(used_backends, family, mask):
    extra = {"num_key_value_heads": 2, "sliding_window": 4} if family in ("llama", "mistral") else {}

    def build(**options):
        config = transformers.AutoConfig.for_model(family, **SMALL_CONFIG, **extra, initializer_range=0.3)
        return transformers.AutoModel.from_config(config, **options)

    valid_tokens = slice(None) if mask is None else mask.bool()
    assert_hidden_states_match(build_model_pair(build), valid_tokens, input_ids=INPUT_IDS, attention_mask=mask)


@pytest.fixture(scope="module")
def gpt2():
    attnproc.register_transformers()
    return load_pretrained_pair(transformers.AutoModelForCausalLM, "openai-community/gpt2")


def test_gpt2_matches_sdpa_with_padding_and_kv_cache(gpt2, used_backends):
    assert_hidden_states_match(
        [m.transformer for m in gpt2], LEFT_PADDED.bool(), input_ids=INPUT_IDS, attention_mask=LEFT_PADDED
    )
    for mask in (torch.ones_like(INPUT_IDS), LEFT_PADDED):
        options = {"attention_mask": mask, "max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
        assert torch.equal(*(model.generate(INPUT_IDS, **options) for model in gpt2))


def test_tiny_vision_model_matches_eager(used_backends):
    def build(**options):
        config = transformers.AutoConfig.for_model(
            "clip_vision_model", **SMALL_CONFIG, image_size=32, patch_size=8, initializer_range=0.3
        )
        return transformers.AutoModel.from_config(config, **options)

    pixel_values = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    assert_hidden_states_match(build_model_pair(build), pixel_values=pixel_values)


def test_position_bias_is_added_to_scores(used_backends):
    x = torch.randn(2, 2, 12, 8, generator=torch.Generator().manual_seed(0))
    bias, mask = x[:1] @ x[1:].mT, LEFT_PADDED.bool()[:, None, None]
    forward = transformers.AttentionInterface()["attnproc"]
    out, _ = forward(torch.nn.Module(), x, x, x, mask, scaling=1.0, position_bias=bias, is_causal=False)
    expected = (x @ x.mT + bias).masked_fill(~mask, -torch.inf).softmax(-1) @ x
    torch.testing.assert_close(out, expected.transpose(1, 2))


def test_softcap_is_rejected():
    attnproc.register_transformers()
    config = transformers.AutoConfig.for_model("gemma2", **SMALL_CONFIG, num_key_value_heads=2, head_dim=8)
    model = transformers.AutoModel.from_config(config, attn_implementation="attnproc")
    with pytest.raises(attnproc.BackendError, match="softcap"):
        model(INPUT_IDS)


def eager_attention_forward(module, query, key, value, attention_mask, temperature=None, **kwargs):
    """A transformers model defines its reference attention under this name, and attnproc reads its parameters."""


class TemperatureAttention(torch.nn.Module):
    is_causal = False


@pytest.mark.parametrize("name", ["sinks", "s_aux", "block_indices", "temperature"])
def test_unsupported_argument_that_affects_the_result_is_rejected(name):
    attnproc.register_transformers()
    forward, x = transformers.AttentionInterface()["attnproc"], torch.randn(1, 2, 4, 8)
    with pytest.raises(attnproc.BackendError, match=name):
        forward(TemperatureAttention(), x, x, x, None, **{name: torch.ones(2)})
    out, _ = forward(
        TemperatureAttention(), x, x, x, None, **{name: None}, use_cache=True, position_ids=torch.arange(4)
    )
    torch.testing.assert_close(out, torch.nn.functional.scaled_dot_product_attention(x, x, x).transpose(1, 2))


def test_every_keyword_that_models_pass_is_supported_rejected_or_ignorable():
    # Only FlashAttention reads the sequence lengths, and the mask encodes the same information.
    ignored_names = "cu_seq_lens_q cu_seq_lens_k max_length_q max_length_k position_ids deterministic output_attentions"
    passed_names = set()
    for path in (Path(transformers.__file__).parent / "models").glob("*/modeling_*.py"):
        calls = re.findall(r"^( +)[^\n]*= (attention_interface\(\n.*?\n\1\))", path.read_text("utf-8"), re.M | re.S)
        passed_names |= {x.arg for _, call in calls for x in ast.parse(call).body[0].value.keywords if x.arg}
    integration = attnproc.integrations.transformers
    known_names = {
        *inspect.signature(integration._attention_forward).parameters,
        *integration._UNSUPPORTED_OPTIONS,
        *integration._OPTIONS_ENCODED_IN_MASK,
        *ignored_names.split(),
    }
    assert "scaling" in passed_names and not passed_names - known_names


def test_model_compiles_with_fullgraph():
    attnproc.register_transformers()
    config = transformers.AutoConfig.for_model("llama", **{**SMALL_CONFIG, "num_hidden_layers": 1})
    model = transformers.AutoModel.from_config(config, attn_implementation="attnproc").eval()
    assert_hidden_states_match(
        [model, torch.compile(model, backend="eager", fullgraph=True)], input_ids=INPUT_IDS, use_cache=False
    )
