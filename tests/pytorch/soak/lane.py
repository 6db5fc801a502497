"""A thread with its own streams, and the rules for the failures that it meets."""

import collections
import random
from concurrent.futures import ThreadPoolExecutor

import torch
from saboteur import FAULTS, Plan, fault_behind

FAULT_ODDS = 0.25
# A wait gives only the first failure of its stream, and that may be of an event that a cache was using.
RAISED_BY_WAITS = {"queued", "index", "event"}


class Finding(AssertionError):
    """The device has broken a promise."""


def cause_of(error):
    is_index = "out of range" in str(error) or "out of bounds" in str(error)
    return fault_behind(error) or ("index" if is_index else None)


class Lane:
    def __init__(self, saboteur, uses_default_streams=False):
        self.saboteur, self.plan, self.counts = saboteur, Plan(), collections.Counter()
        make_stream = torch.opdock.default_stream if uses_default_streams else torch.opdock.Stream
        self.streams = [make_stream(torch.device("opdock", index)) for index in range(torch.opdock.device_count())]
        self.stream = self.streams[0]
        self.thread = ThreadPoolExecutor(1, initializer=self._enter_streams)
        self._random = random.Random()
        self._reported_faults = 0
        self._has_bad_index = False

    def _enter_streams(self):
        for stream in reversed(self.streams):
            torch.opdock.set_stream(stream)
            # This makes the event that a stream keeps for queries, which would look like a leak later.
            torch.ones(1).to(stream.device, non_blocking=True).clone()
            stream.query()

    def start(self, seed):
        self._random.seed(f"faults {seed}")
        for fault in FAULTS:
            self.plan.fail(fault, times=0)

    def is_spoiled(self):
        """Whether queued work has failed, or will, and no call has said so yet."""
        return self._has_bad_index or self.plan.count("queued") > self._reported_faults

    def raise_if_spoiled(self):
        """An event carries no failure, so this comes before one is trusted."""
        if self.is_spoiled():
            for stream in self.streams:
                stream.synchronize()
            raise Finding("queued work failed, and the wait for its stream raised nothing")

    def queue_bad_index(self, x):
        """A failure that the adapter finds by itself."""
        self.raise_if_spoiled()
        self.saboteur.follow(None)
        index = torch.tensor([len(x)]).to(x.device)
        self.counts["injected index"] += 1
        try:
            x.index_select(0, index)
        except (IndexError, RuntimeError) as error:
            if cause_of(error) != "index":
                raise
            self.counts["raised index"] += 1
        else:
            self._has_bad_index = True

    def follow_into_backward(self, output):
        """Autograd has a thread of its own, which all lanes share."""
        nodes = [output.grad_fn]
        for node in nodes:
            node.register_prehook(lambda _: self.saboteur.follow(self.plan))
            nodes.extend(it for it, _ in node.next_functions if it is not None and it not in nodes)

    def persist(self, action, repair):
        """Tries `action` until no fault stops it. After each that does, it calls `repair(was_spoiled)`."""
        while True:
            self._plan_fault()
            try:
                with self.saboteur.following(self.plan):
                    return action()
            except (RuntimeError, IndexError) as error:
                was_spoiled = self._account_for([error, *self._drain()])
            while not self._try_repair(repair, was_spoiled):
                pass

    def _plan_fault(self):
        if self._random.random() < FAULT_ODDS:
            fault = self._random.choice(FAULTS)
            # The cache asks up to three times before it gives up.
            times = self._random.randint(1, 4) if fault in ("allocation", "pinned") else 1
            self.plan.fail(fault, after=int(2 ** self._random.uniform(0, 5)) - 1, times=times)
            self.plan.pause_milliseconds = 2

    def wait(self):
        """Between programs."""
        if errors := self._drain():
            self._account_for(errors)

    def _drain(self):
        errors = []
        for stream in self.streams:
            try:
                stream.synchronize()
            except (RuntimeError, IndexError) as error:
                errors.append(error)
        return errors

    def _account_for(self, errors):
        causes = [cause_of(error) for error in errors]
        was_spoiled = self.is_spoiled()
        if was_spoiled and not RAISED_BY_WAITS.intersection(causes):
            raise Finding("queued work failed, and nothing raised its cause") from errors[0]
        # After such a failure the data is garbage, which may cause other errors.
        for error, cause in zip(errors, causes, strict=True):
            if not was_spoiled and cause is None:
                raise Finding("an error names no injected cause") from error
            if not was_spoiled and cause in ("queued", "index"):
                raise Finding("a call raised the failure of another stream") from error
        self.counts.update(f"raised {cause}" for cause in causes if cause and (cause != "index" or self._has_bad_index))
        self._reported_faults, self._has_bad_index = self.plan.count("queued"), False
        return was_spoiled

    def _try_repair(self, repair, was_spoiled):
        """No fault is injected here, but another lane's may have left a failure for this one's stream."""
        try:
            repair(was_spoiled)
        except (RuntimeError, IndexError) as error:
            self._account_for([error])
            return False
        return True
