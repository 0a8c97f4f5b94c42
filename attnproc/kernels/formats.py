"""Quantization constants that the 8-bit kernels and their PyTorch emulation share."""

INT8_MAX = 127.0
FP8_MAX = 448.0
FP16_MAX = 65504.0
KEYS_PER_SCALE = 32
LOG2_PROBABILITY_SCALE = 8
"""Softmax numerators are multiplied by 2**8 before they are rounded to FP8, to use the format's upper range."""
MIN_SCALE = 1e-18
"""Keeps the result finite for an all-zero input. The product of two such scales is still a normal fp32 number."""
RMS_FLOOR = 1 / 256
"""Added to each channel's RMS, relative to that of its head, which bounds the smoothing scales of q and k."""
QUANTIZED_PV_PRECISIONS = ("int8", "fp8")
"""The precisions that may quantize the probabilities and v to 8 bits, in addition to q and k."""


def get_sample_stride(seq_len: int) -> int:
    """Return the stride of the tokens from which the key means and the smoothing scales are estimated.

    Neither changes the exact softmax, so a sample is enough on a long sequence. The stride is prime, so that it does
    not alias with the row length of the latent grid.
    """
    return 23 if seq_len >= 8192 else 1
