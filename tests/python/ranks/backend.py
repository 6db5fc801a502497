"""All checks of the backend and of metrics, on three ranks. With `--hosts`, those that hold between hosts too."""

import sys

import collectives
import faults
import job
import messages
import metrics
import torch.distributed as dist

device = job.start()
for module in (collectives, messages, metrics):
    job.run(vars(module), device)
if "--hosts" in sys.argv:
    faults.check_one_rank_is_refused(device)
else:
    job.run(vars(faults), device)
dist.destroy_process_group()
print("all checks passed", flush=True)
