"""All checks for three ranks. With `--hosts`, only those that also hold between hosts."""

import sys

import collectives
import faults
import interrupts
import job
import lanes
import messages
import metrics
import monitored_barriers
import releases
import subgroups
import tables
import timeouts
import torch
import torch.distributed as dist
import traces
import views
import works

device = job.start()
for module in (collectives, messages, works, views, metrics, tables, interrupts, subgroups, timeouts):
    job.run(vars(module), device)
if torch.__version__ >= "2.14":
    job.run(vars(traces), device)
else:
    traces.check_the_profiler_shows_the_wait_for_a_late_rank(device)
if device.type == "cpu":
    job.run(vars(monitored_barriers), device)
else:
    job.run(vars(lanes), device)
    job.run(vars(releases), device)
if "--hosts" in sys.argv:
    faults.check_one_rank_is_refused(device)
elif device.type == "cpu":
    job.run(vars(faults), device)
subgroups.go_on_after_a_death(last_words="all checks passed")
dist.destroy_process_group()
print("all checks passed", flush=True)
