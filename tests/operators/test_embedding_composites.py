"""The embedding composites on more kinds of device, and when they wait and what they cost."""

import embedding_cases as cases
import pytest
import torch
from composite_routes import WaitSpy, cost, device_fixture
from embedding_reference import ADAGRAD, MEAN, NONE, SUM, Case, assert_close, assert_same, make_case
from opdock_ctypes import Call, OpdockError
from primitives_support import on

# `fixed` is synchronous, has no f64, and ends the process if a view leaves its allocation.
device = device_fixture("fixed")

test_empty_features_ranks_and_bags = cases.test_empty_features_ranks_and_bags
test_rows_up_to_the_limit = cases.test_rows_up_to_the_limit
test_the_noise_follows_seed_step_table_row_and_column = cases.test_the_noise_follows_seed_step_table_row_and_column
test_bad_offsets_are_named_and_change_nothing = cases.test_bad_offsets_are_named_and_change_nothing
test_apply_names_a_bad_row_and_changes_nothing = cases.test_apply_names_a_bad_row_and_changes_nothing


@pytest.mark.parametrize("seed", range(12))
def test_random_calls_match_embedding_bag(device, seed):
    cases.test_random_calls_match_embedding_bag(device, seed)


@on("opencl")
def test_a_driver_trains_and_names_a_bad_index(device):
    case = make_case([(5, 3), (6, 8)], batch=9)
    cases.check_forward_and_step(device, case)
    case.indices[-1], before = 6, [table.clone() for table in case.weights]
    with pytest.raises(OpdockError, match="holds 6, but table 1 has 6 rows"):
        case.step(device, case.gradient())
    assert_same(case.weights, before)


@on("sim")
def test_a_row_whose_lookups_fill_several_chunks_gets_one_update(device):
    # A chunk holds 4 rows of this width. Row 1 starts in the first, fills the second, and ends with the third.
    indices = torch.tensor([1, 2, 1, 1, 0, 1, 1, 1, 1, 0, 1, 1, 1, 3])
    case = Case([torch.randn(5, 2**18)], [0], indices, torch.tensor([0, 5, 14]))
    reference, states = case.reference(), [torch.zeros(5)]
    assert_close(case.forward(device), reference.output)
    expected, expected_states = reference.stepped(case.weights, states, eps=0.1)
    case.step(device, case.gradient(), optimizer=ADAGRAD, states=states, eps=0.1)
    assert_close(case.weights + states, expected + expected_states)


def waits_of(case):
    spy = WaitSpy()
    case.forward(spy)
    case.step(spy, case.gradient())
    return set(spy.waited.values())


@pytest.mark.parametrize("pooling", [SUM, MEAN, NONE])
def test_only_a_large_call_on_several_tables_waits(pooling):
    assert waits_of(make_case([(9, 64)] * 3, pooling=pooling)) == {False}
    assert waits_of(make_case([(9, 64)], [0, 0, 0], batch=900, pooling=pooling)) == {False}
    assert waits_of(make_case([(9, 64)] * 3, batch=900, pooling=pooling)) == {True}


def test_apply_never_waits():
    spy, rows = WaitSpy(), torch.arange(3000) % 9
    pieces = dict(rows=[rows] * 3, gradients=[torch.ones(3000, 64)] * 3)
    spy.call("embedding_bags_apply", weights=[torch.ones(9, 64) for _ in range(3)], **pieces)
    assert spy.waited == {"embedding_bags_apply": False}


@on("sim")
def test_a_later_fault_of_another_operator_is_not_blamed_on_an_embedding(device):
    bad = Case([torch.ones(5, 4)], [0], torch.tensor([7]), torch.tensor([0, 1]))
    call = Call(device, "embedding_bags_forward", dict(bad.arguments(), output=torch.ones(1, 4)))
    call.dispatch()
    with pytest.raises(OpdockError, match="position 0 holds 7"):
        device.synchronize()
    call.copy_back()
    with pytest.raises(OpdockError, match="holds 1, which is out of range"):
        device.call("gather", input=torch.ones(1), indices=[torch.tensor(1)], output=torch.ones(()))


def step_cost(tables, batch, width=64):
    case = make_case([(50, width)] * tables, batch=batch)
    measured = cost(lambda device: (case.forward(device), case.step(device, case.gradient())))
    return measured, len(case.indices) * width


def test_work_follows_the_lookups_however_many_tables_they_are_spread_over():
    (one, elements), (many, elements_of_many) = step_cost(1, 1600), step_cost(40, 40)
    assert one.work < 11 * elements and many.work < 11 * elements_of_many
    assert many.launches < one.launches + 40 * 16
    assert many.programs <= one.programs


def test_scratch_for_rows_is_bounded():
    def scratch(lookups):
        case = Case([torch.zeros(3, 2**14)], [0], torch.arange(lookups) % 3, torch.tensor([0, lookups]))
        return cost(lambda device: (case.forward(device), case.step(device, case.gradient()))).scratch

    assert scratch(200) - scratch(100) < 100 * 200
