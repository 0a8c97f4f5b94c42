"""Fused encoders and decoders for diffusers' VAEs. `patch.py` installs them, and `network.py` is their base."""
