"""Every model of the zoo trains and predicts as it does on the CPU."""

import copy

import opdock
import pytest
import torch
import zoo
from training import assert_same_run, moved, train

QUICK = {"resnet", "gpt2", "llama", "bert", "lstm", "dlrm"}


@pytest.mark.parametrize("name", [pytest.param(it, marks=[pytest.mark.quick] * (it in QUICK)) for it in zoo.TASKS])
def test_training(device, name):
    task = zoo.task(name)
    assert_same_run(train(task, device), train(task, "cpu"), 2e-3)


@pytest.mark.parametrize("name", zoo.TASKS)
def test_inference(device, name):
    model, batch, loss = zoo.task(name)
    with torch.inference_mode():
        expected = loss(model.eval(), batch)
    model.to(device)
    with torch.inference_mode():
        torch.testing.assert_close(loss(model, moved(batch, device)).cpu(), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.quick
@pytest.mark.parametrize("name", ["resnet", "unet", "dlrm", "transformer", "vit", "gpt2", "llama"])
def test_a_steady_step_never_waits(device, name):
    model, batch, loss = zoo.task(name)
    # Transformers itself reads back a padding mask, and the tokens if they could be padding.
    if batch.pop("attention_mask", None) is not None:
        model.config.pad_token_id = None
    model, batch = model.to(device), moved(batch, device)
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        optimizer.zero_grad()
        loss(model, batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()

    step()
    waits = opdock._C.device.wait_count()
    step()
    assert opdock._C.device.wait_count() == waits
    next(model.parameters()).cpu()
    assert opdock._C.device.wait_count() > waits


@pytest.mark.quick
def test_dlrm_with_our_embeddings(device):
    torch.manual_seed(0)
    rate, samples = 0.1, 4
    bags = torch.nn.ModuleList(torch.nn.EmbeddingBag(20, 8, mode="sum", include_last_offset=True) for _ in range(2))
    top = torch.nn.Linear(11, 1)
    indices, offsets = torch.randint(20, (16,)), torch.tensor([0, 3, 3, 4, 8, 9, 13, 16, 16])
    dense, labels = torch.randn(samples, 8), torch.rand(samples, 1)
    tables = opdock.nn.TableBatchedEmbeddingBags([(20, 8)] * 2, lr=rate).to(device)
    for weight, bag in zip(tables.split_embedding_weights(), bags, strict=True):
        weight.copy_(bag.weight.detach())
    device_top = copy.deepcopy(top).to(device)

    for _ in range(2):
        pooled = tables(indices.to(device), offsets.to(device)).split(8, 1)
        zoo.dlrm_loss(pooled, dense.to(device), device_top, labels.to(device)).backward()
        pooled = [bags[0](indices[:8], offsets[:5]), bags[1](indices[8:], offsets[4:] - 8)]
        bags.zero_grad()
        zoo.dlrm_loss(pooled, dense, top, labels).backward()
        torch.optim.SGD(bags.parameters(), rate).step()
    for weight, bag in zip(tables.split_embedding_weights(), bags, strict=True):
        torch.testing.assert_close(weight.cpu(), bag.weight.detach())
    torch.testing.assert_close(device_top.weight.grad.cpu(), top.weight.grad)
