"""attnproc's own kernels. Each attention kernel has a `compute_attention(call)`, and none depends on diffusers."""
