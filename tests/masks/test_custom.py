"""The custom generator in examples/, and its copy in the manual."""

import re
from pathlib import Path

import custom_generator
import torch

from attnproc import TokenLayout
from tests.reference import make_qkv


def test_example_prints_expected_density_and_finite_psnr(capsys):
    custom_generator.main(grid=(8, 12, 12), steps=2)
    density, psnr = map(float, re.findall(r"\d+\.\d+", capsys.readouterr().out))
    assert density == round(75 / 81, 2) and 20 < psnr < 100


def test_documented_generator_equals_the_example_and_has_under_20_lines():
    code = (Path(__file__).parents[2] / "docs/custom-generator.md").read_text().split("```")[1].removeprefix("python\n")
    assert len(code.splitlines()) < 20
    exec(code, namespace := {})
    arguments = (*make_qkv(1, 1000, 1, 8), TokenLayout(suffix=77))
    mask = namespace["Band"](1).plan(*arguments).block_mask
    assert torch.equal(mask, custom_generator.Band(1).plan(*arguments).block_mask)
    assert mask[0, 0, 3].tolist() == [0, 0, 1, 1, 1, 0, 0, 1]
