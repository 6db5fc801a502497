"""Counts the launches of a training step and times it: in eager mode, with the model compiled, and with both the model
and the optimizer's step compiled. Fallback is forbidden. Contenders take turns, and a time is a median.
"""

import argparse
import os
import re
from collections.abc import Callable
from functools import partial

import opdock
import torch
import workloads
from measuring import in_turn, medians, print_heading, print_row, wait
from torch import Tensor, nn
from torch.nn import functional

CONTENDERS = {"Eager": (False, False), "Model compiled": (True, False), "Both compiled": (True, True)}


class Scores(nn.Module):
    """A model from transformers, which gives what `workloads.Gpt` does."""

    def __init__(self, class_name: str, **settings: object) -> None:
        import transformers

        super().__init__()
        model_class = getattr(transformers, class_name)
        self.model = model_class(
            model_class.config_class(
                vocab_size=workloads.WORDS,
                hidden_size=workloads.WIDTH,
                num_hidden_layers=workloads.LAYERS,
                num_attention_heads=workloads.HEADS,
                max_position_embeddings=workloads.LENGTH,
                bos_token_id=0,
                eos_token_id=0,
                use_cache=False,
                **settings,
            )
        )

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens).logits.flatten(0, 1)


MODELS: dict[str, Callable[[], nn.Module]] = {
    "GPT-2": partial(Scores, "GPT2LMHeadModel", attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0),
    "Llama": lambda: Scores("LlamaForCausalLM", intermediate_size=3 * workloads.WIDTH),
    "GPT of torch.nn's layers": workloads.Gpt,
}


def make_step(name: str, fused: bool, compiles_model: bool, compiles_optimizer: bool) -> Callable[[], Tensor]:
    torch.manual_seed(0)
    device = torch.accelerator.current_accelerator()
    model = MODELS[name]().to(device)
    tokens, targets = torch.randint(workloads.WORDS, (2, workloads.SEQUENCES, workloads.LENGTH)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), workloads.GPT_RATE, fused=fused or None)
    forward = torch.compile(model) if compiles_model else model
    update = torch.compile(optimizer.step) if compiles_optimizer else optimizer.step

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = functional.cross_entropy(forward(tokens), targets.flatten())
        loss.backward()
        update()
        return loss.detach()

    return step


def launches_of(step: Callable[[], Tensor], report: bool) -> int:
    with opdock.device.profile() as profile:
        step()
    if report:
        print(profile.report())
    return sum(row.launches for row in profile.operators)


def measure(name: str, options: argparse.Namespace) -> list[str]:
    torch.compiler.reset()
    steps = [make_step(name, options.fused, *compiled) for compiled in CONTENDERS.values()]
    # This warms up too. The later losses show that the updates agree.
    losses = torch.tensor([[step().item() for step in steps] for _ in range(3)])
    torch.testing.assert_close(losses, losses[:, :1].expand_as(losses), rtol=1e-3, atol=0)
    counts = [launches_of(step, options.report) for step in steps]
    seconds = medians([partial(in_turn, step, wait) for step in steps], options.rounds)
    cells = [f"{count}, {time * 1e3:.0f} ms" for count, time in zip(counts, seconds, strict=True)]
    return [*cells, *(f"{seconds[0] / time:.2f}" for time in seconds[1:])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regular expression for the models to run")
    parser.add_argument("--adapter", default="opencl")
    parser.add_argument("--fused", action="store_true", help="gives AdamW `fused=True`")
    parser.add_argument("--report", action="store_true", help="prints each contender's profile")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tiny", action="store_true", help="the same launches on little data: the host's share")
    options = parser.parse_args()
    if options.tiny:
        workloads.SEQUENCES, workloads.LENGTH, workloads.WORDS, workloads.WIDTH = 2, 8, 32, 16
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    opdock.register_device(options.adapter)
    title = f"{workloads.LAYERS} layers of {workloads.WIDTH}, {workloads.SEQUENCES} sequences of {workloads.LENGTH}"
    columns = [*CONTENDERS, "Times as fast: model", "Times as fast: both"]
    print_heading(f"{title}: launches, time", columns)
    with opdock.device.forbid_fallback():
        for name in filter(re.compile(options.filter).search, MODELS):
            print_row(name, measure(name, options))


if __name__ == "__main__":
    main()
