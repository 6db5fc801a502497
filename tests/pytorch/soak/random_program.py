"""One seeded program. Its steps depend only on the seed: one that a fault stops is undone, and run again."""

import random
import time
from concurrent.futures import wait
from dataclasses import dataclass

import torch
from lane import Finding
from operators import BOUND, EXACT, FINAL, MOST_ELEMENTS, OVERLAPPING_VIEWS, VIEWS, WRITES, Draw, bounded

CPU = torch.device("cpu")
STEPS, HELPER_STEPS = 40, 6
MOST_TENSORS = 6


@dataclass(eq=False)
class Twins:
    """A tensor on the device, and what it should hold."""

    actual: torch.Tensor
    expected: torch.Tensor
    origin: str
    viewed: "Twins | None" = None
    is_writable: bool = True

    @property
    def base(self):
        return self.viewed or self

    def restore(self):
        self.actual.copy_(self.expected)


def is_close(actual, expected):
    if actual.dtype != expected.dtype or actual.shape != expected.shape:
        return False
    if torch.equal(actual, expected):
        return True
    if not expected.is_floating_point():
        return False
    tolerance = 1e-4 if expected.element_size() > 2 else 2 * torch.finfo(expected.dtype).eps
    return bool((actual.double() - expected).abs().max() <= tolerance * max(1, expected.abs().max()))


def poll(is_done):
    while not is_done():
        time.sleep(0)


class Program:
    """Runs on the thread of `lane`. It hands tensors to shorter programs on that of `helper`, and takes others back."""

    def __init__(self, seed, dtypes, lane, helper=None):
        self.seed, self.dtypes, self.lane, self.helper = seed, dtypes, lane, helper
        self.device, self.random = lane.stream.device, random.Random(seed)
        self.tensors, self.results, self.errands, self.history = [], [], [], []

    def run(self):
        self.lane.start(self.seed)
        host = self.draw(self.random.random(), CPU).on_host([3, 4], torch.float32)
        self.keep(Twins(self.persist(lambda: host.to(self.device)), host, "the first tensor"))
        try:
            self.take_steps(STEPS)
            while self.errands:
                self.take_back()
            self.compare(self.results + self.tensors)
            self.persist(self.lane.raise_if_spoiled)
        finally:
            wait(self.errands)

    def run_errand(self, mailbox):
        """Takes its tensor out of the list, so that nothing else keeps it alive."""
        self.lane.start(self.seed)
        self.receive(*mailbox.pop())
        self.take_steps(HELPER_STEPS)
        self.compare(self.results[:1])
        return self.part_with(self.tensors[-1])

    def take_steps(self, count):
        weights = {self.view: 4, self.compute: 12, self.write: 7, self.finish: 5, self.check: 2, self.disturb: 1}
        if self.helper:
            weights |= {self.hand_over: 2, self.take_back: 1}
        for step in self.random.choices(list(weights), list(weights.values()), k=count):
            step()

    def persist(self, action, written=None):
        """A call that fails may harm only what it writes. Queued work that fails may harm anything."""

        def repair(was_spoiled):
            bases = {it.base for it in self.tensors + self.results} if was_spoiled else {written} - {None}
            for twins in bases:
                twins.restore()

        try:
            return self.lane.persist(action, repair)
        except Finding as finding:
            raise self.describe(finding) from finding.__cause__

    def describe(self, finding):
        return Finding(f"program {self.seed}: {finding}\nIts steps: {', '.join(self.history)}")

    def draw(self, seed, device, others=()):
        before_backward = (lambda _: None) if device == CPU else self.lane.follow_into_backward
        return Draw(seed, device, self.dtypes, others, before_backward)

    def apply(self, table, twins, then=lambda x, result: result):
        """Runs an operator of the table on both sides, and gives what `then` makes of each result."""
        name, seed = self.random.choice(list(table)), self.random.random()
        self.history.append(f"{name} of {str(twins.expected.dtype).removeprefix('torch.')}{[*twins.expected.shape]}")
        self.lane.counts["operators"] += 1
        written = twins if table is WRITES else None
        others = [it for it in self.tensors if not written or it.base is not twins.base]

        def run(x, others):
            return then(x, table[name](self.draw(seed, x.device, others), x))

        actual = self.persist(lambda: run(twins.actual, [it.actual for it in others]), written)
        return actual, run(twins.expected, [it.expected for it in others])

    def keep(self, twins):
        if 1 <= twins.expected.dim() <= 4 and twins.expected.numel() <= MOST_ELEMENTS:
            self.tensors.append(twins)
        if len(self.tensors) > MOST_TENSORS:
            del self.tensors[self.random.randrange(MOST_TENSORS)]

    def keep_results(self, actuals, expecteds):
        origin = f"step {len(self.history)}, {self.history[-1]}"
        pairs = zip(actuals, expecteds, strict=True)
        self.results.extend(Twins(actual, expected, origin) for actual, expected in pairs)

    def view(self):
        twins, overlaps = self.random.choice(self.tensors), self.random.random() < 0.2
        actual, expected = self.apply(OVERLAPPING_VIEWS if overlaps else VIEWS, twins)
        self.keep(Twins(actual, expected, f"a view of {twins.origin}", twins.base, twins.is_writable and not overlaps))

    def compute(self):
        # A copy of the result, since that may be the input, which a later step may write.
        actual, expected = self.apply(EXACT, self.random.choice(self.tensors), lambda _, it: (it.clone(), bounded(it)))
        self.keep_results(actual[:1], expected[:1])
        self.keep(Twins(actual[1], expected[1], self.results[-1].origin))

    def write(self):
        twins = self.random.choice(self.tensors)
        target = twins if twins.is_writable else twins.base
        self.apply(WRITES, target, lambda x, _: x if x.dtype == torch.bool else x.clamp_(-BOUND, BOUND))

    def finish(self):
        self.keep_results(*self.apply(FINAL, self.random.choice(self.tensors)))

    def check(self):
        self.history.append("compare")
        self.compare([*self.results, self.random.choice(self.tensors)])
        self.results.clear()

    def disturb(self):
        x = self.random.choice(self.tensors).actual
        actions = {
            "empty_cache": torch.opdock.empty_cache,
            "empty_host_cache": torch.accelerator.empty_host_cache,
            "bad index": lambda: self.lane.queue_bad_index(x),
        }
        self.history.append(self.random.choice(list(actions)))
        self.persist(actions[self.history[-1]])

    def download(self, tensor, way):
        if way == "blocking":
            return tensor.cpu()
        host = tensor.to(CPU, non_blocking=True)
        self.lane.raise_if_spoiled()
        if way == "wait for event":
            self.lane.stream.record_event().synchronize()
        else:
            poll(self.lane.stream.query if way == "poll stream" else self.lane.stream.record_event().query)
        return host.clone()

    def compare(self, all_twins):
        for twins in all_twins:
            way = self.random.choice(["blocking", "wait for event", "poll event", "poll stream"])
            actual = self.persist(lambda twins=twins, way=way: self.download(twins.actual, way))
            self.lane.counts["comparisons"] += 1
            if not is_close(actual, twins.expected):
                raise self.describe(f"wrong result in {twins.origin} ({way}):\n{actual}\nnot\n{twins.expected}")

    def part_with(self, twins):
        """A copy that this program no longer refers to, and the event after which it is ready."""

        def copy():
            actual = twins.actual.clone()
            self.lane.raise_if_spoiled()
            return actual, self.lane.stream.record_event()

        actual, ready = self.persist(copy)
        return Twins(actual, twins.expected.clone(), f"{twins.origin} of program {self.seed}"), ready

    def receive(self, twins, ready):
        twins.actual.record_stream(self.lane.stream)
        self.persist(lambda: self.lane.stream.wait_event(ready))
        self.keep(twins)
        self.lane.counts["handovers"] += 1

    def hand_over(self):
        self.history.append("hand over")
        errand = Program(f"{self.seed}/{len(self.history)}", self.dtypes, self.helper)
        mailbox = [self.part_with(self.random.choice(self.tensors))]
        self.errands.append(self.helper.thread.submit(errand.run_errand, mailbox))

    def take_back(self):
        if self.errands:
            self.history.append("take back")
            self.receive(*self.errands.pop(0).result())
