"""Adapters for code other than diffusers: a drop-in replacement for SDPA, transformers and ComfyUI."""
