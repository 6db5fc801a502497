"""Hugging Face on two ranks of a device named `acme`: each fault without `opdock.huggingface`, and then with it.

`--model` names a GPT-2 to fine-tune, in place of the tiny one that the other checks use.
"""

import argparse
import contextlib
import io
import os
import sys
from pathlib import Path
from unittest import mock

import job
import opdock.huggingface
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, DistributedType
from accelerate.state import AcceleratorState
from huggingface_hub import snapshot_download
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

sys.path.append(str(Path(__file__).parents[1]))
import manual

RANK = int(os.environ["RANK"])
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
# The recipe's name for the model, which here is a folder.
TINY = "distilbert/distilgpt2"
MODEL_FILES = ["config.json", "model.safetensors"]
TOKENS = torch.randint(50, (16, 8), generator=torch.Generator().manual_seed(0))
DATASET = [{"input_ids": row, "labels": row} for row in TOKENS]


def forget_accelerators():
    AcceleratorState._reset_state(reset_partial_state=True)


@contextlib.contextmanager
def as_one_process():
    with mock.patch.dict(os.environ):
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            del os.environ[name]
        yield
    forget_accelerators()


def trainer_for(model, folder, batch=2, dropout=False, **changes):
    settings = {"max_steps": 4, "save_strategy": "no", "disable_tqdm": True, "per_device_train_batch_size": batch}
    # With Adam's usual epsilon, rounding decides the step of a weight whose gradient is zero, such as a key's bias.
    settings |= {"learning_rate": 1e-3, "adam_epsilon": 1e-5}
    arguments = TrainingArguments(str(options.folder / folder), **settings | changes)
    loaded = AutoModelForCausalLM.from_pretrained(model, **{} if dropout else NO_DROPOUT)
    return Trainer(loaded, arguments, train_dataset=DATASET)


def from_command_line(*flags):
    return transformers.HfArgumentParser(TrainingArguments).parse_args_into_dataclasses(list(flags))[0]


def weights_of(model):
    return {name: value.detach().cpu().clone() for name, value in model.named_parameters()}


def trained(trainer, checkpoint=None):
    steps = []
    trainer.model.register_forward_hook(lambda *_: steps.append(1))
    trainer.train(checkpoint and str(options.folder / checkpoint))
    # Every checkpoint here is from half way.
    assert len(steps) == trainer.args.max_steps // (2 if checkpoint else 1)
    return weights_of(trainer.model)


def step_on_own_data(accelerator):
    """Gives the layer, whose weight moves by the gradient, which is the rank's number plus one."""
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(layer.weight)
    model, optimizer = accelerator.prepare(layer, torch.optim.SGD(layer.parameters(), lr=1))
    accelerator.backward(model(torch.tensor([[RANK + 1.0]], device=accelerator.device)).sum())
    optimizer.step()
    return layer


def faults_without_the_helper():
    assert Accelerator().distributed_type == DistributedType.NO
    with job.raises(RuntimeError, r"2 ranks for one process.*opdock\.huggingface\.enable\(\)"):
        step_on_own_data(Accelerator())
    with job.raises(RuntimeError, "already chosen how to run"):
        opdock.huggingface.enable()
    arguments = TrainingArguments("unused")
    assert (arguments.device.type, Accelerator().device.type) == ("cpu", "acme")
    with job.raises(ValueError, "doesn't support bf16"):
        TrainingArguments("unused", bf16=True)
    with job.raises(SystemExit, "2"), contextlib.redirect_stderr(io.StringIO()):
        from_command_line("--ddp_backend=opdock")
    with job.raises(ValueError, "Unsupported device type 'acme'"):
        AutoModelForCausalLM.from_pretrained(TINY).to("acme").train()
    with job.raises(ValueError, "Unsupported device type 'acme'"):
        AutoModelForCausalLM.from_pretrained(TINY, device_map="acme")
    with job.raises(safetensors.SafetensorError, "acme:0 is invalid"):
        safetensors.torch.load_file(f"{TINY}/model.safetensors", device="acme:0")
    forget_accelerators()
    # accelerate has made one, though it does not use it.
    dist.barrier()
    dist.destroy_process_group()


def train_alone():
    """Rank 0 trains on the CPU and rank 1 on its device, each on the whole batch."""
    with as_one_process():
        trainer = trainer_for(options.model, f"alone{RANK}", batch=4, use_cpu=RANK == 0)
        weights = trained(trainer)
        assert trainer.model.device == [torch.device("cpu"), device][RANK]
    torch.save(weights, options.folder / f"alone{RANK}.pt")


def check_accelerator_synchronises_and_restores():
    forget_accelerators()
    accelerator = Accelerator()
    assert (accelerator.num_processes, accelerator.device, dist.get_backend()) == (2, device, "opdock")
    layer = step_on_own_data(accelerator)
    job.equal(layer.weight, [[-1.5]])
    job.equal(accelerator.gather(torch.tensor([RANK], device=device)), [0, 1])
    accelerator.save_state(options.folder / "state")
    accelerator.wait_for_everyone()
    torch.nn.init.zeros_(layer.weight)
    accelerator.load_state(options.folder / "state")
    job.equal(layer.weight, [[-1.5]])


def check_fine_tuning_and_resuming_match_one_cpu_process():
    on_cpu, on_device = (torch.load(options.folder / f"alone{rank}.pt", mmap=True) for rank in range(2))
    trainer = trainer_for(options.model, "ranks", save_strategy="steps", save_steps=2, ddp_backend="opdock")
    initial = weights_of(trainer.model)
    differences = [job.assert_same_training(it, on_cpu, initial, 2e-3) for it in (on_device, trained(trainer))]
    assert trainer.model.device == device
    del trainer
    resumed = trained(trainer_for(options.model, "resumed"), "ranks/checkpoint-2")
    differences.append(job.assert_same_training(resumed, on_cpu, initial, 2e-3))
    print(f"rank {RANK}: one device, two ranks and resuming differ from the CPU by {differences}", flush=True)


def check_dropout_resumes():
    whole = trained(trainer_for(TINY, "dropout", dropout=True, max_steps=2, save_strategy="steps", save_steps=1))
    resumed = trained(trainer_for(TINY, "resumed", dropout=True, max_steps=2), "dropout/checkpoint-1")
    assert_close(resumed, whole, rtol=0, atol=0)
    # Stored checkpoints have this name, and a missing file is passed over in silence.
    assert (options.folder / f"dropout/checkpoint-1/device_rng_state_{RANK}.pth").is_file()


def check_the_manuals_recipe_trains_in_bf16():
    [recipe] = manual.blocks("huggingface.md")
    dtypes = set()

    def note_dtype(module, _, output):
        if isinstance(module, torch.nn.Linear):
            dtypes.add(output.dtype)

    with torch.nn.modules.module.register_module_forward_hook(note_dtype):
        exec(recipe.replace('"opencl"', repr(options.device)), names := {"dataset": DATASET})
    assert dtypes == {torch.bfloat16}
    weights = names["trainer"].accelerator.gather(names["model"].lm_head.weight.detach()[None]).cpu()
    assert weights[0].equal(weights[1])
    assert not weights[0].equal(AutoModelForCausalLM.from_pretrained(TINY).lm_head.weight)


def check_training_and_predicting_in_f16():
    with_scaler = trainer_for(TINY, "f16", fp16=True, max_steps=1)
    with_scaler.train()
    assert with_scaler.accelerator.scaler.get_scale() > 1
    expected = with_scaler.model(TOKENS.to(device)).logits.cpu()
    assert_close(torch.from_numpy(with_scaler.predict(DATASET).predictions), expected, rtol=0, atol=1e-3)


def check_ways_of_loading_a_model():
    expected = AutoModelForCausalLM.from_pretrained(TINY)(TOKENS[:1]).logits
    models = [AutoModelForCausalLM.from_pretrained(TINY, device_map=it) for it in ("acme", device, device.index)]
    models.append(AutoModelForCausalLM.from_pretrained(TINY).to(device).train().eval())
    assert {model.device for model in models} == {device}
    spread = {
        "transformer.wte": 0,
        "lm_head": 0,
        "transformer.wpe": "cpu",
        "transformer.ln_f": 0,
        "transformer.h": "disk",
    }
    models += [AutoModelForCausalLM.from_pretrained(TINY, device_map=it, offload_folder=".") for it in ("auto", spread)]
    for model in models:
        assert model.device.type == "acme"
        assert_close(model(TOKENS[:1].to(model.device)).logits.cpu(), expected)


def check_safetensors():
    tensors = {"a": torch.arange(6.0, device=device).view(3, 2), "b": torch.ones(2, device=device).bfloat16()}
    safetensors.torch.save_file(tensors, "own.safetensors", {"by": "test"})
    for name in (str(device), "acme", device, device.index):
        assert_close(safetensors.torch.load_file("own.safetensors", device=name), tensors)
    assert safetensors.torch.load_file("own.safetensors")["a"].is_cpu
    with safetensors.safe_open("own.safetensors", "pt", device=str(device)) as file:
        assert (file.keys(), file.metadata(), file.get_slice("a").get_shape()) == (["a", "b"], {"by": "test"}, [3, 2])
        assert_close(file.get_slice("a")[1:, 0], tensors["a"][1:, 0])


def check_the_backend_is_a_choice_on_the_command_line_and_for_the_cpu():
    arguments = from_command_line("--ddp_backend=opdock", "--use_cpu")
    assert (arguments.device.type, arguments.world_size, arguments.distributed_state.backend) == ("cpu", 2, "opdock")


parser = argparse.ArgumentParser()
parser.add_argument("--device", required=True, help="an adapter's name or path")
parser.add_argument("--folder", type=Path, required=True, help="an empty one, for checkpoints")
parser.add_argument("--model", help="a GPT-2 on the Hub")
options = parser.parse_args()
options.model = snapshot_download(options.model, allow_patterns=MODEL_FILES) if options.model else TINY
transformers.logging.disable_progress_bar()

with job.raises(RuntimeError, "call opdock.register_device before"):
    opdock.huggingface.enable()
opdock.register_device(options.device, name="acme")
device = torch.device("acme", RANK % torch.acme.device_count())

(options.folder / str(RANK)).mkdir(parents=True)
os.chdir(options.folder / str(RANK))
torch.manual_seed(0)
sizes = {"vocab_size": 50, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
transformers.GPT2LMHeadModel(config).save_pretrained(TINY)

faults_without_the_helper()
opdock.huggingface.enable()
train_alone()
job.run(globals())
dist.destroy_process_group()
