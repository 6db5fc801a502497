"""The operators of `op_db` that `op_samples.py` expects to fail or to fall back, by check.

Those under f32 may do so in every check.
"""

FAILURES = {
    # They take CSR tensors, which the device cannot hold.
    "f32": "sparse.mm.reduce sparse.sampled_addmm",
}

# On an adapter with the five primitives.
FALLBACKS = {
    "f32": "",
}
