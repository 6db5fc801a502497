"""The shapes and gradients of the adapter's own operators, which are already in `torch.ops` when this is imported.

Give them with `torch.library.register_fake` and `register_autograd`, as docs/pytorch-vendors.md shows.
"""
