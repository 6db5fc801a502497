"""The batch-norm cases of every device, and the edges of the CUDA kernels."""

import ctypes as c

import batch_norm_reference as bn
import pytest
import torch
from batch_norm_cases import *  # noqa: F403
from batch_norm_cases import each_dtype, tuned_layouts
from opdock_ctypes import TO_DEVICE, TO_HOST, Call, P, check, describe, fetch, lib, u64

PIECES = ["stats", "gather_stats_with_counts", "elemt", "backward_reduce", "backward_elemt", "moments", "merge_moments"]
NATIVE = 1


@pytest.fixture(autouse=True)
def nothing_runs_on_the_host(device):
    yield
    for piece in PIECES:
        route = device.route(f"batch_norm_{piece}")
        assert (route.route, route.declined_calls) == (NATIVE, 0), piece


@pytest.mark.sanitize
@each_dtype
@tuned_layouts
@pytest.mark.parametrize(
    "shape",
    [
        (3, 8, 7, 7),  # planes that start anywhere in a packet
        (5, 24, 2, 6),  # planes that start on half a packet, and rows of three packets
        (40, 56, 1, 9),  # a stretch that crosses the most planes
        (1, 264, 2, 4),  # planes of one packet, and a last tile of one column
        (8, 3, 1, 1029),  # planes that end once in a stretch
        (1, 8, 1, 8197),  # planes longer than a stretch, and rows split among blocks
        (8, 1, 1, 5001),  # planes split among blocks
    ],
    ids=lambda shape: "x".join(map(str, shape)),
)
def test_packet_edges(device, shape, layout, dtype):
    batch = bn.problem(shape, dtype)
    bn.assert_matches(bn.whole_layer(device, batch, [layout] * 3, in_place=True), bn.reference(batch), batch)


@each_dtype
def test_rows_may_be_padded(device, dtype):
    def padded(margin):
        return lambda values: bn.arrange(values, [0, 1], margins=[0, margin])

    batch = bn.problem((300, 16), dtype)
    bn.assert_matches(bn.whole_layer(device, batch, [padded(8), padded(0), padded(16)]), bn.reference(batch), batch)


@each_dtype
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_packet_shared_with_a_bad_channel_stays_clean(device, poison, dtype):
    batch = bn.problem((8, 3, 11), dtype)
    clean = bn.whole_layer(device, batch)
    batch.x[:, 0::2] = batch.dy[:, 0::2] = poison
    actual = bn.whole_layer(device, batch)
    for name in "output", "grad_input":
        assert torch.equal(actual[name][:, 1], clean[name][:, 1]), name


@tuned_layouts
def test_blocks_that_share_a_channel_give_the_same_bits(device, layout):
    batch = bn.problem((2, 4, 120, 100), torch.float32)
    first, *others = (bn.whole_layer(device, batch, [layout] * 3) for _ in range(3))
    for other in others:
        torch.testing.assert_close(first, other, rtol=0, atol=0)


@pytest.mark.parametrize("channels", [3, 8], ids=["strided", "rows"])
def test_offsets_past_32_bits(device, channels):
    """The rows are 4 GiB apart, in memory of which only they are touched."""
    gap, context = 2**31 + 8, c.byref(device.context)
    rows = torch.arange(2.0 * channels, dtype=torch.float16).view(2, channels)
    memory = fetch(lib.opdock_memory_allocate, P(), context, u64(2 * (gap + channels)), u64(0), 0)
    far = describe(torch.empty_strided(rows.shape, (gap, 1), dtype=rows.dtype, device="meta"), memory, device.location)
    mean, invstd = torch.empty(channels), torch.empty(channels)

    def run(operator, slots, **values):
        call = Call(device, operator, {"mean": mean, "invstd": invstd} | values)
        for slot in slots:
            call.args[slot] = c.addressof(far)
        call.dispatch()
        call.copy_back()

    def copy_rows(direction):
        for index, row in enumerate(rows):
            ends = [(memory, u64(2 * gap * index)), (P(row.data_ptr()), u64(0))]
            to, source = ends if direction == TO_DEVICE else reversed(ends)
            check(lib.opdock_memory_copy(context, *to, *source, u64(row.nbytes), direction))
        device.synchronize()

    copy_rows(TO_DEVICE)
    run("batch_norm_stats", [1], eps=0.0)
    run("batch_norm_elemt", [1, 6])
    copy_rows(TO_HOST)
    check(lib.opdock_memory_free(context, memory, 0))
    assert mean.tolist() == [channel + channels / 2 for channel in range(channels)]
    assert rows.tolist() == [[-1] * channels, [1] * channels]
