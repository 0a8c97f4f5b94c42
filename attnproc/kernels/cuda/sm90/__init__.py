"""The wgmma kernel, for H100 and H200 GPUs."""
