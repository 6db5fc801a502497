"""Checks an adapter's kernels under PyTorch's own operator samples.

The library compares each call of a kernel with the CPU's kernel on the same arguments, so a fault is blamed on the
kernel that has it, whichever operator led there.
"""
