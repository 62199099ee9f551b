"""The op set on an NVIDIA GPU: torch tensors, cuBLAS, and Triton kernels that sum in float32."""
