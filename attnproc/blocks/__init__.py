"""Forwards for diffusers' transformer blocks that run on fused kernels, with one module for each model family.

A fused forward inlines only those submodules whose source is known and that carry no hook. It calls any other as a
module, and it uses the submodules in the original order, on which the prefetching of leaf-level offloading depends.
"""
