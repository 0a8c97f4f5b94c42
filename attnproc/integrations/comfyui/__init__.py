"""The ComfyUI node. It imports without ComfyUI, which passes in nearly all that it needs with the model and calls."""

from attnproc.integrations.comfyui.node import AttnprocAttention

NODE_CLASS_MAPPINGS = {"AttnprocAttention": AttnprocAttention}
NODE_DISPLAY_NAME_MAPPINGS = {"AttnprocAttention": "Sparse Attention (attnproc)"}
