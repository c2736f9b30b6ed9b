"""Triton kernels on the CPU, and in graphs."""
