import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks the one-process tests of the CPU adapter, which `make test` repeats for each instruction set."""
    for item in items:
        if "cpu" in item.nodeid and item.function.__module__ not in ("batch_norm_rank_cases", "test_order"):
            item.add_marker(pytest.mark.each_instruction_set)
