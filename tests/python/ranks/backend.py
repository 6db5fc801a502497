"""All checks of the backend and of metrics, on three ranks. With `--hosts`, those that hold between hosts too."""

import sys

import collectives
import faults
import job
import messages
import metrics
import torch.distributed as dist

device = job.start()
for module in [collectives, messages, metrics] + ([] if "--hosts" in sys.argv else [faults]):
    job.run(vars(module), device)
dist.destroy_process_group()
print("all checks passed", flush=True)
