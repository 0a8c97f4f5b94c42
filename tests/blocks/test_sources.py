"""The digests by which fused blocks recognize the installed diffusers and peft."""

import importlib

import diffusers
import pytest
from packaging.version import Version

from attnproc.blocks import sources

_FAMILIES = "flux flux2 hunyuan_video15 minimax_h3 qwenimage qwenimage21 wan wan_vace z_image"
_MODULES = ["activations", "attention", "attention_processor", "normalization"]
_MODULES += [f"transformers.transformer_{family}" for family in _FAMILIES.split()]
_ALIASES = {
    "ZImageFeedForward": ("diffusers.models.transformers.transformer_z_image", "FeedForward"),
    "LoraLinear": ("peft.tuners.lora.layer", "Linear"),
}


def find_class(name):
    if name in _ALIASES:
        module, class_name = _ALIASES[name]
        return getattr(pytest.importorskip(module), class_name)
    modules = (importlib.import_module(f"diffusers.models.{module}") for module in _MODULES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))


@pytest.mark.skipif(Version(diffusers.__version__) < Version("0.44"), reason="older releases lack some classes")
def test_installed_sources_are_known():
    unknown = {}
    for name in sources.KNOWN_SOURCES:
        cls, method_name = find_class(name), "__call__" if "Processor" in name else "forward"
        if sources.identify_method(cls, method_name) != name:
            unknown[name] = sources.compute_digest(getattr(cls, method_name), cls)
    assert unknown == {}, "compare these with their fused forwards, and then add their digests to KNOWN_SOURCES"


def test_digest_covers_code_and_helpers_but_not_comments(tmp_path, monkeypatch):
    template = "def helper(x):\n    return {}\n\nclass Layer:\n    def forward(self, x):\n        {}return helper({})\n"
    variants = [("x", "", "x"), ("x  # a", '"""b"""\n\n        ', "x"), ("-x", "", "x"), ("x", "", "-x")]
    monkeypatch.syspath_prepend(tmp_path)
    digests = []
    for index, variant in enumerate(variants):
        (tmp_path / f"digest_sample_{index}.py").write_text(template.format(*variant))
        importlib.invalidate_caches()
        cls = importlib.import_module(f"digest_sample_{index}").Layer
        digests.append(sources.compute_digest(cls.forward, cls))
    assert digests[0] == digests[1] and len(set(digests)) == 3
