"""The checks of collectives alone, for three ranks. CUDA passes these, but its messages follow other rules."""

import collectives
import job
import torch.distributed as dist

job.run(vars(collectives), job.start())
dist.destroy_process_group()
print("all checks passed", flush=True)
