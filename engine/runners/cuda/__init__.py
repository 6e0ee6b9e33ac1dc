"""The native runner's CUDA path: Triton kernels and cuBLAS, under CUDA graphs."""
