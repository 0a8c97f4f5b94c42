"""Recipes: processors, compiled blocks, a step cache, 8-bit linear layers and a faster VAE, applied together."""

from attnproc.recipes.api import apply, optimize, remove
from attnproc.recipes.files import load, save
from attnproc.recipes.recipe import Recipe, StepCache

__all__ = ["Recipe", "StepCache", "apply", "load", "optimize", "remove", "save"]
