"""The op set on a CPU: NumPy arrays, and Numba kernels whose inner loops are emitted as LLVM IR."""
