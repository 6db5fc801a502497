import ctypes

from torch import Tensor

_HUGE_PAGE = 2 << 20
# Some builds of Python leave this out of `mmap`.
_MADV_HUGEPAGE = 14
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def ask_for_huge_pages(tensor: Tensor) -> None:
    """Asks for those that lie wholly in a large CPU tensor. With small pages, each random row costs a page walk.

    Pages that have been written already change only later, if the kernel merges them. A refusal only costs speed.
    """
    # A subclass, such as a fake tensor, may have no memory of its own.
    if not tensor.is_cpu or type(tensor.data) is not Tensor:
        return
    storage = tensor.untyped_storage()
    if storage.nbytes() >= 2 * _HUGE_PAGE:
        start = storage.data_ptr() + -storage.data_ptr() % _HUGE_PAGE
        end = (storage.data_ptr() + storage.nbytes()) // _HUGE_PAGE * _HUGE_PAGE
        _madvise(start, end - start, _MADV_HUGEPAGE)
