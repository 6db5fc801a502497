"""Fuses batch norm with the addition and ReLU that follow it, in an existing model.

`_tracing` makes a graph of one module's `forward`, `_chains` fuses what it can in that graph, and `_modules` gives the
module a class that runs the result.
"""

from ._modules import fuse_batchnorm_relu, unfuse_batchnorm_relu

__all__ = ["fuse_batchnorm_relu", "unfuse_batchnorm_relu"]
