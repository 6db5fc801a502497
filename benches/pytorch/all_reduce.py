"""Times `dist.all_reduce` beside gloo's. Run it under torchrun."""

from functools import partial

import torch
import torch.distributed as dist
from comparison import Cases, Run, argument_parser, job, table

SIZES = [8**power for power in range(1, 9)] + [64 << 20]


def all_reduce_cases(gloo: dist.ProcessGroup) -> Cases:
    def make(size: int) -> tuple[Run, Run]:
        tensor = torch.zeros(size // 4)
        return partial(dist.all_reduce, tensor), partial(dist.all_reduce, tensor, group=gloo)

    for size in SIZES:
        yield f"{size:,} B", partial(make, size)


def main() -> None:
    pattern = argument_parser(__doc__).parse_args().filter
    with job() as gloo:
        table("all_reduce", "gloo", 8, all_reduce_cases(gloo), pattern)


if __name__ == "__main__":
    main()
