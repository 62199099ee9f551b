"""The op set that tuned forwards compute with (ops.py), its weight formats, and its CPU and GPU kernels."""
