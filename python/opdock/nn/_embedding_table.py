import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ._huge_pages import ask_for_huge_pages


# DistributedDataParallel expects a sparse gradient only from an EmbeddingBag.
class EmbeddingTable(nn.EmbeddingBag):
    """One table's `weight`, and its `optimizer_state` if it has any.

    Tensors that the optimizer updates in place are saved, loaded and moved, but are neither parameters nor buffers:
    DistributedDataParallel would overwrite those with rank 0's, although each rank may hold a different shard.
    """

    weight: Tensor

    def __init__(self, weight: Tensor, *, fused: bool, stateful: bool) -> None:
        rows, dim = weight.shape
        super().__init__(rows, dim, sparse=True, _weight=weight)
        # The names of the tensors that belong to this rank alone.
        self._local = []
        if fused:
            del self.weight
            self.weight = weight
            self._local.append("weight")
        if stateful:
            self.optimizer_state = weight.new_empty(len(weight), dtype=torch.float32)
            self._local.append("optimizer_state")
        self._ask_for_huge_pages()
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = max(self.num_embeddings, 1) ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if hasattr(self, "optimizer_state"):
            self.optimizer_state.zero_()

    def _ask_for_huge_pages(self) -> None:
        ask_for_huge_pages(self.weight)
        if hasattr(self, "optimizer_state"):
            ask_for_huge_pages(self.optimizer_state)

    @contextlib.contextmanager
    def _as_buffers(self) -> Iterator[None]:
        self._buffers.update({name: self.__dict__.pop(name) for name in self._local})
        try:
            yield
        finally:
            self.__dict__.update({name: self._buffers.pop(name) for name in self._local})

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        with self._as_buffers():
            super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        with self._as_buffers():
            super()._load_from_state_dict(*args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "EmbeddingTable":
        state = getattr(self, "optimizer_state", None)
        with self._as_buffers():
            super()._apply(fn, recurse)
        # The state is f32 whatever the weights become.
        if state is not None and self.optimizer_state.dtype != state.dtype:
            self.optimizer_state = state.to(self.weight.device)
        self._ask_for_huge_pages()
        return self
