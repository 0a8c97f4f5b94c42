"""Rotated INT8 linear layers: their per-call decisions and self-check, the weight cache, and ConvRot checkpoints."""
