"""What becomes of a failure, and of other threads' work, when the caches and the fallback wait for streams."""

import threading
import time

import pytest
import torch
from saboteur import Plan

pytestmark = pytest.mark.filterwarnings("ignore:.*falls back to the host")


def empty_caches():
    torch.opdock.synchronize()
    torch.accelerator.empty_host_cache()
    torch.opdock.empty_cache()


@pytest.fixture(autouse=True)
def nothing_is_left(saboteur):
    empty_caches()
    before = saboteur.resources()
    yield
    empty_caches()
    after = saboteur.resources()
    assert (after["device bytes"], after["pinned bytes"]) == (before["device bytes"], before["pinned bytes"])


def queue_bad_index(device):
    """Gives the result, whose stream's next wait must fail."""
    return torch.ones(2, device=device).index_select(0, torch.full((1,), 2, device=device))


def retry_allocation(saboteur):
    with saboteur.following(Plan().fail("allocation")):
        torch.empty(1 << 20, device=saboteur.device)


def retry_pinned_allocation(saboteur):
    with saboteur.following(Plan().fail("pinned")):
        torch.empty(1 << 20, pin_memory=True)


def write_between_gaps(saboteur):
    torch.fft.rfft(torch.ones(2, device=saboteur.device), out=torch.ones(4).cfloat().to(saboteur.device)[::2])


@pytest.mark.parametrize(
    "wait_for_all",
    [lambda _: torch.opdock.empty_cache(), retry_allocation, retry_pinned_allocation, write_between_gaps],
)
def test_a_failure_stays_with_its_stream(saboteur, device, wait_for_all):
    with torch.opdock.Stream() as side:
        result = queue_bad_index(device)
    wait_for_all(saboteur)
    with side, pytest.raises(IndexError, match="out of range"):
        result.cpu()
    side.synchronize()


def test_a_wait_for_the_device_ends_the_work_after_a_failed_stream(device):
    queue_bad_index(device)
    with torch.opdock.Stream():
        host = torch.full((4,), 7.0, device=device).to("cpu", non_blocking=True)
    with pytest.raises(IndexError, match="out of range"):
        torch.opdock.synchronize()
    assert host.tolist() == [7] * 4


def test_a_copy_that_fails_does_not_swallow_an_earlier_failure(saboteur, device):
    """Both tensors go through the host, and the first is on its way when the second fails."""
    to, source = torch.zeros(4, dtype=torch.cfloat).to(device)[::2].conj(), torch.ones(2).to("opdock:1")
    torch.opdock.synchronize(1)
    plan = Plan().fail("queued").fail("copy", after=1)
    with saboteur.following(plan), pytest.raises(RuntimeError, match="copy fault"):
        to.copy_(source)
    with pytest.raises(RuntimeError, match="queued fault"):
        torch.opdock.synchronize(0)


def test_the_librarys_fallback_does_not_swallow_one_either(saboteur, device):
    data, other = torch.ones(2).to(device), torch.ones(2).to(device)
    plan = Plan().fail("decline").fail("queued").fail("copy", after=1)
    with saboteur.following(plan), pytest.raises(RuntimeError, match="queued fault"):
        data * other
    assert plan.count("copy") == 1


@pytest.mark.parametrize("is_pinned", [False, True], ids=["device", "pinned"])
def test_memory_is_safely_freed_without_an_event(saboteur, device, is_pinned):
    data = torch.full((64,), 5.0).pin_memory() if is_pinned else torch.full((64,), 5.0).to(device)
    with torch.opdock.Stream() as side:
        result = data.to(device, non_blocking=True, copy=True)
    if not is_pinned:
        data.record_stream(side)
    with saboteur.following(Plan().fail("event")) as plan:
        del data
    assert plan.count("event") == 1
    reusers = [torch.zeros(64).pin_memory().to(device) for _ in range(4)]
    side.synchronize()
    assert result.tolist() == [5] * 64 and len(reusers) == 4


def test_a_failed_query_of_the_pinned_cache_is_raised_by_the_next_wait(saboteur, device):
    torch.ones(64).pin_memory().to(device, non_blocking=True)
    with saboteur.following(Plan().fail("event")):
        torch.empty(64, pin_memory=True)
    with pytest.raises(RuntimeError, match="event fault"):
        torch.opdock.synchronize()


def test_emptying_the_host_cache_frees_what_uploads_held(saboteur, device):
    before = saboteur.resources()
    torch.ones(3, device=device)[torch.tensor([0, 2])]
    empty_caches()
    assert saboteur.resources() == before


def test_an_event_that_cannot_be_recorded_is_destroyed(saboteur, device):
    before = saboteur.resources()
    with saboteur.following(Plan().fail("event", after=1)), pytest.raises(RuntimeError, match="event_record"):
        torch.opdock.current_stream().record_event()
    assert saboteur.resources() == before


def test_a_stream_is_not_done_after_a_failed_query(saboteur, device):
    with torch.opdock.Stream() as side:
        torch.ones(2, device=device).sin().cos()
    with saboteur.following(Plan().fail("event")), pytest.raises(RuntimeError, match="event fault"):
        side.query()
    assert not side.query()


@pytest.mark.parametrize("queue", [torch.Tensor.copy_, torch.Tensor.add_])
def test_a_stream_is_not_done_with_work_that_was_queued_during_a_wait(saboteur, device, queue):
    side, data, ones = torch.opdock.Stream(), torch.zeros(2).to(device), torch.ones(2).to(device)
    plan = Plan(pause_milliseconds=600_000).fail("pause")

    def queue_slowly():
        with side, saboteur.following(plan):
            queue(data, ones)

    thread = threading.Thread(target=queue_slowly)
    thread.start()
    while not plan.count("pause"):
        time.sleep(0.001)
    side.synchronize()
    plan.pause_milliseconds = 0
    thread.join()
    while not side.query():
        pass
    assert data.tolist() == [1, 1]
