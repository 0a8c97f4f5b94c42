"""CUDA C++ kernels that NVRTC compiles at first use, and the host code that `sm80/` and `sm90/` share."""
