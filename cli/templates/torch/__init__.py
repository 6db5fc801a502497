"""The acme device for PyTorch. `import torch` loads it, so a program need not import this."""

from pathlib import Path

ADAPTER = Path(__file__).parent / "libopdock_acme.so"


def load() -> None:
    """Makes the chips `acme:0`, `acme:1` and so on. Without any, `torch.acme.is_available()` is false."""
    # Torch calls this while it is being imported, perhaps by this package or by opdock. So nothing above imports
    # either, and this takes what it needs from opdock's modules, since `opdock` itself may still be empty.
    from opdock.device import autoload

    if autoload(ADAPTER, name="acme") is not None:
        from . import operators  # noqa: F401
