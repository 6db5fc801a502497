"""Streams, events, pinned memory, memory figures and forked children."""

import pytest
import torch


def test_it_is_the_accelerator(device):
    assert torch.accelerator.current_accelerator().type == "opdock"
    assert torch.accelerator.device_count() == torch.opdock.device_count() == 2
    assert torch.opdock.get_device_name(1).split()[0] in ("sim:1", "bare:1")
    assert torch.ones(1).opdock().is_opdock


def test_an_event_orders_two_streams(device):
    data = torch.zeros(8).to(device)
    side = torch.opdock.Stream()
    with torch.opdock.stream(side):
        assert torch.opdock.current_stream() == side != torch.opdock.default_stream()
        data.add_(3)
        done = side.record_event()
    assert torch.opdock.current_stream() == torch.opdock.default_stream()
    torch.opdock.current_stream().wait_event(done)
    assert (data + 1).tolist() == [4] * 8
    assert done.query()


def test_streams_are_the_adapters_own(device, adapter):
    """sim runs nothing until it is waited for, so work on another stream has visibly not happened."""
    data, ones = torch.zeros(2).to(device), torch.ones(2).to(device)
    side = torch.opdock.Stream()
    with side:
        data.copy_(ones)
    assert data.tolist() == ([0, 0] if adapter == "sim" else [1, 1])
    assert any(side.query() for _ in range(100))
    assert data.tolist() == [1, 1]
    with side:
        data.add_(ones)
    torch.opdock.synchronize()
    assert side.query() and data.tolist() == [2, 2]


def test_events_measure_time(device):
    start, end = (torch.opdock.Event(enable_timing=True) for _ in range(2))
    start.record()
    torch.ones(64, 64, device=device).sum()
    end.record()
    end.synchronize()
    assert 0 < start.elapsed_time(end) < 600_000


def test_record_stream_delays_a_free(device):
    data, side = torch.full((64,), 5.0).to(device), torch.opdock.Stream()
    with side:
        result = data.clone()
    data.record_stream(side)
    del data
    torch.opdock.current_stream().synchronize()
    reusers = [torch.zeros(64).to(device) for _ in range(8)]
    side.synchronize()
    assert result.tolist() == [5] * 64 and len(reusers) == 8


def test_writing_a_strided_view_keeps_another_streams_work_in_the_gaps(device):
    data, sevens = torch.zeros(2, 4).to(device), torch.full((2,), 7.0).to(device)
    with torch.opdock.Stream():
        data[0, 1:3].copy_(sevens)
    data[:, 0].cos_()
    torch.opdock.synchronize()
    assert data.tolist() == [[1, 7, 7, 0], [1, 0, 0, 0]]


def test_pinned_memory_and_non_blocking_copies(device):
    pinned = torch.arange(100.0).pin_memory()
    assert pinned.is_pinned() and pinned[50:].is_pinned() and not torch.arange(100.0).is_pinned()
    assert torch.empty(3, pin_memory=True).is_pinned()
    uploads = [pinned.to(device, non_blocking=True), torch.arange(100.0).to(device, non_blocking=True)]
    del pinned
    reusers = [torch.zeros(100).pin_memory() for _ in range(4)]
    downloads = [upload.to("cpu", non_blocking=True) for upload in uploads]
    torch.opdock.synchronize()
    assert all(it.is_pinned() and it.tolist() == list(range(100)) for it in downloads) and len(reusers) == 4


def test_memory_statistics(device, adapter):
    before = torch.opdock.memory_allocated(1)
    torch.opdock.reset_peak_memory_stats(1)
    data = torch.empty(1024, device="opdock:1")
    assert torch.opdock.memory_allocated(1) == torch.accelerator.memory_allocated(1) == before + data.nbytes
    data.sin().cos()
    del data
    torch.opdock.empty_cache()
    assert torch.opdock.memory_allocated(1) == before and torch.opdock.max_memory_allocated(1) == before + 3 * 4096
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(1 << 58, device="opdock:1")
    assert torch.opdock.memory_stats(1)["num_ooms"] == 1
    if adapter == "sim":
        free, total = torch.opdock.mem_get_info()
        assert 0 < free <= total
    else:
        with pytest.raises(NotImplementedError, match="reports no memory figures"):
            torch.opdock.mem_get_info()


def test_forked_data_loaders_work_but_cannot_use_the_device(device):
    def loader(collate):
        options = {"num_workers": 1, "pin_memory": True, "multiprocessing_context": "fork", "collate_fn": collate}
        return torch.utils.data.DataLoader([1.0, 2.0, 3.0, 4.0], batch_size=2, **options)

    batches = list(loader(torch.tensor))
    assert all(batch.is_pinned() for batch in batches)
    assert [batch.to(device, non_blocking=True).sum().item() for batch in batches] == [3, 7]
    with pytest.raises(RuntimeError, match="a forked process cannot use its parent's device"):
        list(loader(lambda batch: torch.tensor(batch, device=device)))
