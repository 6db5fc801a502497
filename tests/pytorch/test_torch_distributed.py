"""The `opdock` backend and what trains on it, on real processes under torchrun."""

import subprocess
import sys
from pathlib import Path

import pytest
from launch import TIMEOUT_SECONDS, agent, output_of, torchrun


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_collectives_messages_metrics_and_faults(device):
    assert torchrun("backend.py", "--device", device, ranks=3).count("all checks passed") == 3


def test_meshes_fsdp_dtensor_and_checkpoints_on_two_devices(tmp_path):
    assert torchrun("sharding.py", tmp_path).count("all checks passed") == 2


def test_torchs_own_distributed_tests():
    done = subprocess.run([sys.executable, Path(__file__).parent / "torch_suite/run.py"], timeout=2 * TIMEOUT_SECONDS)
    assert done.returncode == 0


def test_sync_batch_norm_over_opdock_and_gloo():
    assert torchrun("sync_batch_norm.py").count("all checks passed") == 2


def test_resnet_matches_one_process():
    assert torchrun("resnet.py").count("matches one process") == 4


def test_recommender_matches_one_process_under_torchs_debug_wrapper():
    assert torchrun("recommender.py", env={"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}).count("matches one process") == 2


def test_a_killed_rank_is_named_and_the_restart_finishes(tmp_path):
    output = torchrun("restart.py", tmp_path / "error", options=["--max-restarts=1"])
    assert output.count("finished with 4.0") == 2
    assert "rank 1" in (tmp_path / "error").read_text()


@pytest.fixture
def hosts():
    """For each of two hosts, the command that runs a program there."""
    command = [sys.executable, Path(__file__).parents[1] / "support/two_hosts.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as keeper:
        entrances = [keeper.stdout.readline().split() for _ in range(2)]
        assert all(entrances)
        yield entrances


def test_two_hosts_with_uneven_ranks(hosts):
    def start(node, ranks):
        options = ["--nnodes=2", f"--node-rank={node}", f"--nproc-per-node={ranks}", "--master-addr=10.0.0.1"]
        return agent(options, "backend.py", "--hosts", prefix=hosts[node], env={"GLOO_SOCKET_IFNAME": "wire"})

    with start(0, 2) as first, start(1, 1) as second:
        assert (output_of(first) + output_of(second)).count("all checks passed") == 3


def test_the_example_learns_the_digits():
    assert "2 ranks on cpu" in torchrun(Path(__file__).parents[2] / "examples/pytorch/train.py")
