"""SyncBatchNorm on two ranks, over opdock's backend and over gloo, against torch in f64 on the whole batch."""

import job
import opdock
import torch
import torch.distributed as dist
from torch import nn

CHANNELS = 5
# Without the trial compilations that find the processor's vector instructions.
QUICK_INDUCTOR = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False, "compile_threads": 1}
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def compare(group, batches, dtype=torch.float32, wrap=lambda layer: layer, layout=torch.contiguous_format, **options):
    torch.manual_seed(0)
    reference = nn.BatchNorm2d(CHANNELS, dtype=torch.float64, **options)
    for parameter in reference.parameters():
        parameter.data = torch.randn(CHANNELS).double()
    layer = opdock.nn.SyncBatchNorm(CHANNELS, process_group=group, **options)
    layer.to(torch.float64 if dtype == torch.float64 else torch.float32).load_state_dict(reference.state_dict())
    call = wrap(layer)

    def close(actual, expected):
        torch.testing.assert_close(actual.to(expected.dtype), expected, rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype])

    for sizes in batches:
        whole, gradient = ((torch.randn(sum(sizes), CHANNELS, 3, 2) + 1).to(dtype) for _ in range(2))

        def mine(tensor, sizes=sizes):
            return tensor.detach().split(sizes)[dist.get_rank()]

        input, exact = mine(whole).clone(memory_format=layout).requires_grad_(), whole.double().requires_grad_()
        output, expected = call(input), reference(exact)
        output.backward(mine(gradient))
        expected.backward(gradient.double())
        assert output.dtype == dtype and output.is_contiguous(memory_format=layout)
        close(output, mine(expected))
        close(input.grad, mine(exact.grad))
    for actual, expected in zip(layer.parameters(), reference.parameters(), strict=True):
        dist.all_reduce(actual.grad)
        close(actual.grad, expected.grad)
    for actual, expected in zip(layer.buffers(), reference.buffers(), strict=True):
        close(actual, expected)
        first = actual.clone()
        dist.broadcast(first, 0)
        assert torch.equal(first, actual)


def check_uneven_and_empty_batches(group):
    for dtype in TOLERANCES:
        compare(group, [(1, 3), (0, 2), (4, 0)], dtype)
    compare(group, [(2, 3)], layout=torch.channels_last)


def check_options(group):
    for options in [{"affine": False}, {"track_running_stats": False}, {"momentum": None}, {"eps": 0.5}]:
        compare(group, [(1, 3), (2, 2)], **options)


def check_every_rank_is_empty(group):
    layer = opdock.nn.SyncBatchNorm(CHANNELS, process_group=group)
    layer(torch.empty(0, CHANNELS, requires_grad=True)).sum().backward()
    job.equal(layer.running_var, [1] * CHANNELS)
    job.equal(layer.weight.grad, [0] * CHANNELS)


def check_autocast(group):
    compare(group, [(1, 3)], torch.bfloat16, torch.autocast("cpu", torch.bfloat16))


def check_one_graph_under_compile(group):
    # Inductor takes long, and the operator is as opaque to it over either backend.
    how = {"options": QUICK_INDUCTOR} if group is None else {"backend": "aot_eager"}
    torch.compiler.reset()
    compare(group, [(2, 3), (2, 3)], wrap=lambda layer: torch.compile(layer, fullgraph=True, **how))
    compare(group, [(0, 3)], wrap=lambda layer: torch.compile(layer, backend="aot_eager", fullgraph=True), affine=False)


def check_a_rank_that_wants_no_input_gradient_still_takes_part(group):
    torch.manual_seed(0)
    whole, gradient = torch.randn(2, 4, CHANNELS)
    (expected,) = torch.autograd.grad(nn.BatchNorm1d(CHANNELS)(whole.requires_grad_()), whole, gradient)
    rank = dist.get_rank()
    input = whole.detach().chunk(2)[rank].requires_grad_(rank == 0)
    opdock.nn.SyncBatchNorm(CHANNELS, process_group=group)(input).backward(gradient.chunk(2)[rank])
    if rank == 0:
        torch.testing.assert_close(input.grad, expected[:2], rtol=1e-4, atol=1e-4)


def check_a_refused_call_ends_no_group_of_another_backend(group):
    if group is None:
        return
    with job.raises(ValueError, "weight"):
        opdock.nn.SyncBatchNorm(CHANNELS, process_group=group)(torch.ones(2, CHANNELS + 1))
    compare(group, [(1, 3)])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.BatchNorm2d(CHANNELS), nn.BatchNorm2d(CHANNELS)

    def forward(self, x):
        return (self.second(self.first(x).relu()) + x).relu()


def compare_fused(block, call, sizes):
    torch.manual_seed(0)
    reference = Block().double()
    whole, gradient = torch.randn(2, sum(sizes), CHANNELS, 3, 2, dtype=torch.float64)
    expected = reference(whole.requires_grad_())
    expected.backward(gradient)
    mine = slice(sum(sizes[: dist.get_rank()]), sum(sizes[: dist.get_rank() + 1]))
    layout = [torch.contiguous_format, torch.channels_last][dist.get_rank()]
    input = whole.detach()[mine].clone(memory_format=layout).requires_grad_()
    output = call(input)
    output.backward(gradient[mine])
    for parameter in block.parameters():
        dist.all_reduce(parameter.grad)
    actual = output, input.grad, [parameter.grad for parameter in block.parameters()], block.state_dict()
    wanted = expected[mine], whole.grad[mine], [it.grad for it in reference.parameters()], reference.state_dict()
    torch.testing.assert_close(actual, wanted)


def fused_block(group):
    return opdock.nn.convert_sync_batchnorm(opdock.nn.fuse_batchnorm_relu(Block().double()), group)


def check_fused_layers(group):
    for sizes in (1, 3), (0, 2):
        block = fused_block(group)
        compare_fused(block, block, sizes)
    block = fused_block(group)
    block.first, block.second = (opdock.nn.BatchNormReLU(CHANNELS).double() for _ in range(2))
    opdock.nn.convert_sync_batchnorm(block, group)
    compare_fused(block, lambda x: block.second(block.first(x), x), (2, 1))


def check_a_rank_that_cannot_fuse_still_agrees(group):
    block = fused_block(group)
    if dist.get_rank() == 0:
        block.second.register_forward_hook(lambda *_: None)
    compare_fused(block, block, (1, 3))


def check_fused_layers_under_compile(group):
    how = {"options": QUICK_INDUCTOR} if group is None else {"backend": "aot_eager"}
    block = fused_block(group)
    compare_fused(block, torch.compile(block, fullgraph=True, **how), (2, 3))


def check_an_unsynchronised_fused_layer_needs_no_other_rank(group):
    if dist.get_rank() == 0:
        input = torch.randn(4, CHANNELS, 3, 2)
        torch.testing.assert_close(opdock.nn.fuse_batchnorm_relu(Block())(input), Block()(input))
        torch.testing.assert_close(opdock.nn.BatchNormReLU(CHANNELS)(input), nn.BatchNorm2d(CHANNELS)(input).relu())


def check_evaluation_needs_no_other_rank(group):
    if dist.get_rank() == 0:
        layer, input = opdock.nn.SyncBatchNorm(CHANNELS, process_group=group).eval(), torch.randn(2, CHANNELS)
        torch.testing.assert_close(layer(input), nn.BatchNorm1d(CHANNELS).eval()(input))


job.start()
for group in [None, dist.new_group(backend="gloo")]:
    job.run(globals(), group)
dist.destroy_process_group()
print("all checks passed", flush=True)
