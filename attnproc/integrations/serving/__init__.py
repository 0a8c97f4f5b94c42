"""Attention backends for serving engines. `attnproc_plugins` registers them.

`layer.py` and `config.py` are shared and import no engine. Each engine's module only reads its calls and their context.
"""
