"""State and logic that all integrations share: settings, step tracking, routing, plan reuse and call records.

This package does not depend on diffusers. An integration creates one `ModelState` per model, calls `begin_forward` and
`end_forward` around each forward pass, and passes each layer's attention calls to a `LayerRunner`.

A "run" is one generation. The "target tokens" are the latent tokens being denoised, and a "target layer" is a
self-attention layer over them. "Stock" means unmodified by attnproc.
"""
