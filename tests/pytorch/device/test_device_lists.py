"""The parts of torch that choose their behaviour from a fixed list of device types, and that a training script meets.

Each works as on CUDA, or raises. docs/pytorch-device.md lists the differences.
"""

import copy
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint
import torch.multiprocessing
import torch.nn.functional as F
from torch import nn, optim
from torch.distributed import fsdp
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.utils import rnn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.sim_only


class Recorded(TorchDispatchMode):
    """Notes the names of the operators that are called inside."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.add(operator.overloadpacket.__name__)
        return operator(*args, **(kwargs or {}))


def new_layer():
    torch.manual_seed(0)
    return nn.Linear(3, 2)


def train(model, optimizer, device, scaler=None):
    """Three steps, with clipping. Gives the outputs."""
    scaler = scaler or torch.amp.GradScaler(enabled=False)
    outputs = []
    for _ in range(3):
        optimizer.zero_grad()
        outputs.append(model(torch.linspace(-1, 2, 12).view(4, 3).to(device)))
        scaler.scale(outputs[-1].sin().sum()).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    return [output.detach().cpu() for output in outputs]


def train_on_the_cpu(optimizer=optim.Adam):
    layer = new_layer()
    return train(layer, optimizer(layer.parameters(), lr=0.125), "cpu")


@pytest.mark.parametrize(
    "name", ["Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"]
)
def test_optimizers_and_clipping_default_to_lists(device, name):
    layer = new_layer().to(device)
    optimizer = getattr(optim, name)(layer.parameters(), lr=0.125)
    assert_close(train(layer, optimizer, device), train_on_the_cpu(getattr(optim, name)))
    with Recorded() as clipping:
        nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
    with Recorded() as stepping:
        optimizer.step()
    assert "_foreach_norm" in clipping.names
    assert stepping.names & {"_foreach_addcdiv_", "_foreach_addcmul_", "_foreach_add_"}


@pytest.mark.parametrize("optimizer", [optim.Adam, optim.SGD, optim.Adagrad])
@pytest.mark.parametrize("lr", [0.125, torch.tensor(0.125), torch.tensor([0.125])], ids=["number", "0-d", "1-d"])
def test_fused_optimizers_under_a_gradient_scaler(device, optimizer, lr):
    layer = new_layer().to(device)
    outputs = train(layer, optimizer(layer.parameters(), lr=lr, fused=True), device, torch.amp.GradScaler("opdock"))
    assert_close(outputs, train_on_the_cpu(optimizer))


def test_a_capturable_optimizer_keeps_its_step_on_the_device(device):
    layer = new_layer().to(device)
    optimizer = optim.Adam(layer.parameters(), lr=0.125, capturable=True)
    # It computes the bias correction in f32.
    assert_close(train(layer, optimizer, device), train_on_the_cpu(), atol=1e-4, rtol=1e-4)
    assert optimizer.state[layer.weight]["step"].device == device


def test_autocast_reaches_attention_and_recurrent_layers_in_evaluation(device):
    """Attention's fast path would ignore autocast."""
    data = torch.ones(2, 3, 8, device=device)
    with torch.autocast("opdock", torch.bfloat16), torch.no_grad():
        attention = nn.MultiheadAttention(8, 2, batch_first=True).to(device).eval()
        outputs = [attention(data, data, data), *(layer(8, 2).to(device)(data) for layer in (nn.LSTM, nn.GRU, nn.RNN))]
    assert [output.dtype for output, _ in outputs] == [torch.bfloat16] * 4


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_replays_autocast_and_random_numbers(device, reentrant):
    layer = new_layer().to(device)

    def block(data):
        return F.dropout(layer(data), 0.5).square()

    def gradient(function):
        torch.manual_seed(1)
        data = torch.full((20, 3), 0.3, device=device, requires_grad=True)
        with torch.autocast("opdock", torch.bfloat16):
            output = function(data)
        output.sum().backward()
        return data.grad.tolist()

    assert gradient(lambda data: checkpoint(block, data, use_reentrant=reentrant)) == gradient(block)


def test_saved_tensors_can_wait_in_pinned_memory(device):
    data = torch.tensor([1.0, 2.0], device=device, requires_grad=True)
    with torch.autograd.graph.save_on_cpu(pin_memory=True, device_type="opdock"):
        loss = (data + data).square().sum()
    loss.backward()
    assert data.grad.tolist() == [8, 16]


def test_a_generator_can_be_copied_and_pickled(device):
    generator = torch.Generator("opdock:1").manual_seed(3)
    torch.rand(2, device="opdock:1", generator=generator)
    generators = [generator, copy.deepcopy(generator), pickle.loads(pickle.dumps(generator))]
    first, *others = ((it.device, torch.rand(4, device="opdock:1", generator=it).tolist()) for it in generators)
    assert others == [first, first]
    assert copy.deepcopy(torch.Generator().manual_seed(4)).initial_seed() == 4
    with pytest.raises(NotImplementedError, match="has no offset; use get_state"):
        generator.get_offset()


def test_packed_sequences_keep_their_lengths_on_the_cpu(device):
    torch.manual_seed(0)
    layer = nn.LSTM(3, 4, proj_size=2)
    packed = rnn.pack_padded_sequence(torch.randn(3, 2, 3), [2, 3], enforce_sorted=False)
    expected = rnn.pad_packed_sequence(layer(packed)[0])
    assert_close(rnn.pad_packed_sequence(layer.to(device)(packed.to(device))[0]), expected, check_device=False)


def test_checkpoints_load_onto_the_device(device, tmp_path):
    torch.save(torch.arange(3.0), tmp_path / "data.pt")
    for options in {"map_location": "opdock:1", "mmap": True}, {"map_location": {"cpu": "opdock:1"}}:
        loaded = torch.load(tmp_path / "data.pt", **options)
        assert (str(loaded.device), loaded.tolist()) == ("opdock:1", [0, 1, 2])


def test_what_only_cuda_has_raises(device):
    data = torch.ones(4, 3, device=device)
    with pytest.raises(RuntimeError, match="only available on CPU"):
        ForkingPickler.dumps(data)
    with pytest.raises(NotImplementedError, match=r"aten::mm\.dtype"):
        torch.mm(data.half(), data.half().t(), out_dtype=torch.float32)
    # The message, which is about CUDA, depends on the machine and on how torch was built.
    with pytest.raises((RuntimeError, AttributeError)):
        nn.DataParallel(new_layer().to(device))(data)


@pytest.fixture
def one_rank(device):
    dist.init_process_group("opdock", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


WRAPPERS = {
    "DDP": lambda layer, device: nn.parallel.DistributedDataParallel(layer.to(device), device_ids=[device]),
    "FSDP": lambda layer, device: fsdp.FullyShardedDataParallel(layer, device_id=device),
    "FSDP, offloaded": lambda layer, device: fsdp.FullyShardedDataParallel(
        layer, device_id=device, cpu_offload=fsdp.CPUOffload(True)
    ),
    "fully_shard": lambda layer, device: fsdp.fully_shard(layer),
}


@pytest.mark.filterwarnings("ignore:FSDP is switching", "ignore:The AccumulateGrad node's stream")
@pytest.mark.parametrize("name", WRAPPERS)
def test_data_parallel_wrappers(device, one_rank, name):
    """FSDP moves parameters by assigning to `data`."""
    model = WRAPPERS[name](new_layer(), device)
    assert_close(train(model, optim.Adam(model.parameters(), lr=0.125), device), train_on_the_cpu())


def test_sharded_optimizer_and_scaler(device, one_rank):
    layer = new_layer().to(device)
    optimizer = ZeroRedundancyOptimizer(layer.parameters(), optim.Adam, lr=0.125)
    assert_close(train(layer, optimizer, device, ShardedGradScaler("opdock")), train_on_the_cpu())


def test_distributed_checkpoints(device, one_rank, tmp_path):
    dist.checkpoint.async_save({"weight": torch.arange(3.0, device=device)}, checkpoint_id=tmp_path).result()
    state = {"weight": torch.zeros(3, device=device)}
    dist.checkpoint.load(state, checkpoint_id=tmp_path)
    assert state["weight"].tolist() == [0, 1, 2]
