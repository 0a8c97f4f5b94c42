"""Attention on tensors: the public functions, and the custom ops that represent them under torch.compile."""
