"""The fused CUDA kernels, compiled through CuPy when first used."""
