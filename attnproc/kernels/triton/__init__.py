"""Portable GPU kernels in Triton. Every module here except `hardware` imports Triton.

In a kernel's signature, capitalized names are pointers or tensor descriptors, and upper-case names are compile-time
constants. `stride_qb`, `stride_qt`, `stride_qh` and `stride_qd` are the strides of `Q` along the batch, token, head and
channel axes, and likewise for other tensors.

A block is the unit that a plan keeps or skips. A tile is the part of a block that a kernel processes at a time.
A position is an index into the plan's token order. A slot is an index into a reordered and padded copy of a tensor.
"""
