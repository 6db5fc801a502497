from launch import torchrun


def test_ddp_on_two_ranks(adapter):
    assert torchrun("compiled.py", "--device", adapter).count("passed check_") == 2
