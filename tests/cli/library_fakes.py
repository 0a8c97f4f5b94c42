"""CPU fakes of comfy-kitchen, FlashAttention-4 and cuDNN Frontend that assert each library's input requirements."""

from types import SimpleNamespace
from typing import NamedTuple

import torch

from attnproc.backends import get_registered_backends, registry
from attnproc.cli.bench import comfy_kitchen, cudnn_frontend
from tests.backends import vendor_fakes

SOL_HEAD_DIMS = (64, 96, 128, 256)


def install_comfy_kitchen(monkeypatch):
    """Install a `sol_attn` that computes only the blocks that the real one always keeps: the sinks and the diagonal.

    Returns:
        A list to which each call appends its (topk_ratio, token_aug, key_order_from).
    """
    calls = []

    def sol_attn(
        q, k, v, tau=1.0, scale=None, sink_blocks=None, sink_q=None, key_bias=None, topk_ratio=0.0, tail=True,
        block_len=None, coarse_gate=None, token_aug=0, q_offset=0, key_order_from=None,
    ):  # fmt: skip
        assert q.shape == k.shape == v.shape and q.shape[3] in SOL_HEAD_DIMS
        assert all(x.data_ptr() % 16 == 0 and all(n % 8 == 0 for n in x.stride()[:3]) for x in (q, k, v))
        assert 0 < topk_ratio < 1 and token_aug in range(0, 257, 64) and tail
        if key_order_from is not None:
            assert not token_aug and key_order_from >= 64 * max(sink_blocks[1], sink_q[1])
            if key_order_from % 64 or key_order_from >= q.shape[1]:
                raise ValueError("start is outside the sequence")
        calls.append((round(topk_ratio, 6), token_aug, key_order_from))
        block_index = torch.arange(q.shape[1]) // 64
        sink_columns, sink_rows = ((start <= block_index) & (block_index < end) for start, end in (sink_blocks, sink_q))
        mask = ((block_index[:, None] - block_index).abs() <= 1) | sink_columns | sink_rows[:, None]
        return vendor_fakes.compute_attention(q, k, v, scale, mask)[0]

    def sol_attn_is_available(device=None, head_dim=128):
        return head_dim in SOL_HEAD_DIMS

    module = SimpleNamespace(sol_attn=sol_attn, sol_attn_is_available=sol_attn_is_available)
    vendor_fakes.install_modules(monkeypatch, {"comfy_kitchen": module})
    monkeypatch.setattr(comfy_kitchen, "is_available", lambda device: True)
    monkeypatch.setattr(registry, "_backends", get_registered_backends())
    return calls


class BlockSparseTensorsTorch(NamedTuple):
    mask_block_cnt: torch.Tensor
    mask_block_idx: torch.Tensor
    full_block_cnt: torch.Tensor | None = None
    full_block_idx: torch.Tensor | None = None
    cu_total_m_blocks: torch.Tensor | None = None
    cu_block_idx_offsets: torch.Tensor | None = None
    block_size: tuple[int, int] | None = None


def flash_attn_func(q, k, v, *, softmax_scale=None, block_sparse_tensors=None):
    """Emulate FlashAttention-4 on sm90, which checks only the last block of an index list for keys past the end."""
    blocks = block_sparse_tensors
    counts, indices, key_len = blocks.full_block_cnt, blocks.full_block_idx, k.shape[1]
    assert blocks.block_size == (128, 128) and all(x.dtype == torch.int32 for x in blocks[:4])
    assert counts.shape == blocks.mask_block_cnt.shape == (len(q), q.shape[2], -(-q.shape[1] // 128))
    assert indices.shape == blocks.mask_block_idx.shape == (*counts.shape, -(-key_len // 128))
    assert not blocks.mask_block_cnt.any() and blocks.cu_total_m_blocks is None
    position = torch.arange(indices.shape[3])
    assert not ((indices == key_len // 128) & (position < counts[..., None] - 1)).any()
    block_mask = torch.zeros_like(indices, dtype=torch.bool).scatter(3, indices.long(), position < counts[..., None])
    mask = block_mask.repeat_interleave(128, 2).repeat_interleave(128, 3)[..., : q.shape[1], :key_len]
    return vendor_fakes.compute_attention(q, k, v, softmax_scale, mask)[0], None


def install_flash_4(monkeypatch):
    modules = {
        "flash_attn": SimpleNamespace(),
        "flash_attn.cute": SimpleNamespace(flash_attn_func=flash_attn_func),
        "flash_attn.cute.block_sparsity": SimpleNamespace(BlockSparseTensorsTorch=BlockSparseTensorsTorch),
    }
    vendor_fakes.install_modules(monkeypatch, modules)


def run_cudnn_forward(
    q, k, v, q2k_block_index, *, q2k_block_nums=None, sparse_block_size=64, softmax_scale=None, layout="bhsd"
):  # fmt: skip
    """Emulate cuDNN Frontend's forward kernel on sm90. Without `q2k_block_nums`, every listed block is computed."""
    indices, size, key_len = q2k_block_index, sparse_block_size, k.shape[2]
    assert layout == "bhsd" and indices.dtype == torch.int32
    assert indices.shape[:3] == (*q.shape[:2], -(-q.shape[2] // size))
    assert size == 128 or (size == 64 and q.shape[2] % 64 == 0)
    counts = torch.full(indices.shape[:3], indices.shape[3]) if q2k_block_nums is None else q2k_block_nums
    block_mask = torch.zeros(*indices.shape[:3], -(-key_len // size), dtype=torch.bool)
    block_mask.scatter_(3, indices.long(), torch.arange(indices.shape[3]) < counts[..., None])
    mask = block_mask.repeat_interleave(size, 2).repeat_interleave(size, 3)[..., : q.shape[2], :key_len]
    out, lse = vendor_fakes.compute_attention(*(x.transpose(1, 2) for x in (q, k, v)), softmax_scale, mask)
    return {"o_tensor": out.transpose(1, 2), "lse_tensor": lse}


def run_cudnn_fp8_forward(q, k, v, *, sparse_block_size=64, q2k_block_nums=None, **kwargs):
    assert all(x.is_contiguous() and x.shape[2] % sparse_block_size == 0 and x.shape[3] == 128 for x in (q, k, v))
    assert q2k_block_nums is None
    return run_cudnn_forward(q, k, v, sparse_block_size=sparse_block_size, **kwargs)


def build_cudnn_metadata(q2k_block_index, *, q2k_block_nums=None, seqlen_q, seqlen_k, sparse_block_size=64):
    assert sparse_block_size == 64
    return id(q2k_block_index), seqlen_q, seqlen_k


def run_cudnn_backward(grad_out, q, k, v, out, lse, *, metadata=None, **kwargs):
    assert grad_out.shape == out.shape == q.shape and lse.shape == q.shape[:3] and q.shape[3] == 128
    assert not any(x.requires_grad for x in (grad_out, q, k, v, out))
    assert metadata in (None, (id(kwargs["q2k_block_index"]), q.shape[2], k.shape[2]))
    inputs = [x.clone().requires_grad_() for x in (q, k, v)]
    grads = torch.autograd.grad(run_cudnn_forward(*inputs, **kwargs)["o_tensor"], inputs, grad_out)
    return dict(zip(("dq_tensor", "dk_tensor", "dv_tensor"), grads, strict=True))


def install_cudnn_frontend(monkeypatch):
    module = SimpleNamespace(
        block_sparse_attention_forward=run_cudnn_forward,
        block_sparse_attention_fp8_forward=run_cudnn_fp8_forward,
        block_sparse_attention_backward=run_cudnn_backward,
        block_sparse_attention_backward_metadata=build_cudnn_metadata,
    )
    vendor_fakes.install_modules(monkeypatch, {"cudnn": module})
    monkeypatch.setattr(cudnn_frontend, "is_available", lambda device: True)
