"""What a GPU's driver refuses, or reports late, and a CPU's does not. gpu_layer.c imposes it on PoCL."""

import re
from collections import Counter

import pytest

MIB = 1 << 20
# Bits of CL_DEVICE_SINGLE_FP_CONFIG.
INF_NAN, ROUND_TO_NEAREST, ROUND_TO_ZERO, EXACT_DIVISION = 2, 4, 8, 128


def launches(output):
    return [(name, int(group)) for name, group in re.findall(r"gpu: (\w+) in groups of (\d+)", output)]


def groups_of_each_kernel(gpu, **limits):
    found = dict(launches(gpu("each_kernel", CL_DEVICE_MAX_COMPUTE_UNITS=64, **limits)))
    assert list(found) == ["map", "reduce_groups", "matmul_tiled", "matmul_parts", "gather"]
    return list(found.values())


def test_a_group_is_no_wider_than_the_first_dimension_allows(gpu):
    assert launches(gpu("compute", CL_DEVICE_MAX_WORK_ITEM_SIZES=48)) == [("map", 32)]


def test_a_group_is_no_larger_than_its_kernel_allows_and_the_next_process_compiles_nothing(gpu):
    assert groups_of_each_kernel(gpu, CL_KERNEL_WORK_GROUP_SIZE=48) == [32, 32, 16, 32, 32]
    assert set(gpu.builds("each_kernel", CL_DEVICE_MAX_COMPUTE_UNITS=64, CL_KERNEL_WORK_GROUP_SIZE=48)) == {"loaded"}


def test_only_kernels_that_use_local_memory_get_smaller_groups_for_want_of_it(gpu):
    assert groups_of_each_kernel(gpu, CL_DEVICE_LOCAL_MEM_SIZE=1000) == [256, 64, 1, 256, 256]


def test_with_little_room_for_arguments_a_product_falls_back(gpu):
    assert "takes less than 336 bytes of arguments" in gpu("product", CL_DEVICE_MAX_PARAMETER_SIZE=335)
    assert launches(gpu("product", CL_DEVICE_MAX_PARAMETER_SIZE=336)) == [("matmul_tiled", 256)]


def test_a_long_call_is_cut_into_several_launches(gpu):
    counts = Counter(name for name, _ in launches(gpu("long_calls", CL_DEVICE_MAX_COMPUTE_UNITS=1)))
    assert all(2 <= counts[name] <= 4 for name in ("map", "reduce_groups", "matmul_tiled")), counts


@pytest.mark.parametrize(("ability", "quotient"), [(EXACT_DIVISION, "1"), (0, "0.99999994")])
def test_division_is_exact_on_a_device_that_can_make_it_so(gpu, ability, quotient):
    output = gpu("divide", GPU_ROUGH_DIVISION=1, CL_DEVICE_SINGLE_FP_CONFIG=INF_NAN | ROUND_TO_NEAREST | ability)
    assert f"41 / 41 = {quotient}\n" in output


@pytest.mark.parametrize(
    ("floats", "reason"),
    [(ROUND_TO_NEAREST, "has no infinity or NaN"), (INF_NAN | ROUND_TO_ZERO, "does not round to nearest")],
)
def test_a_device_without_ieee_floats_is_left_out_by_name(gpu, floats, reason):
    assert reason in gpu("compute", code=1, CL_DEVICE_SINGLE_FP_CONFIG=floats)


def test_a_late_want_of_memory_is_reported_by_the_allocation(gpu):
    output = gpu("run_out", GPU_MEMORY=3 * MIB)
    assert "device: OPDOCK_OUT_OF_MEMORY" in output and "pinned: OPDOCK_OUT_OF_MEMORY" in output
    assert "freed by a busy stream: OPDOCK_OK" in output


@pytest.mark.parametrize(("setting", "kept_mib"), [("", 64), ("0", 0), ("1000", 160)])
def test_a_wait_gives_freed_memory_back_to_the_driver(gpu, setting, kept_mib):
    held = re.findall(r"gpu: holds (\d+) bytes", gpu("empty_cache", OPDOCK_OPENCL_KEEP_MIB=setting))
    assert int(held[-1]) == kept_mib * MIB


@pytest.mark.parametrize("manner", ["quietly", "loudly"])
def test_a_lost_device_is_neither_a_success_nor_a_want_of_memory(gpu, manner):
    output = gpu("lose_device", code=1, GPU_LOST=manner)
    assert "device: OPDOCK_DEVICE_ERROR" in output and "pinned: OPDOCK_DEVICE_ERROR" in output
    assert re.search("OPDOCK_DEVICE_ERROR: .*The device may have been reset", output)
