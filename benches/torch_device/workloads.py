"""The two models whose training steps are timed. Each starts from the same weights and batch every time."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

IMAGES, SIDE, CLASSES = 16, 64, 1000
SEQUENCES, LENGTH, WORDS, WIDTH, HEADS, LAYERS = 8, 128, 4096, 256, 4, 4
RESNET_RATE, MOMENTUM, GPT_RATE = 0.001, 0.9, 0.001

RESNET = f"ResNet-18: {IMAGES} images of {SIDE}², SGD with momentum"
GPT = f"GPT: {LAYERS} layers of {WIDTH}, {SEQUENCES} sequences of {LENGTH}, AdamW"


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm2(x)), approximate="tanh"))


class Gpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Parameter(0.02 * torch.randn(WORDS, WIDTH))
        self.positions = nn.Parameter(0.02 * torch.randn(LENGTH, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.blocks(functional.embedding(tokens, self.words) + self.positions)
        return functional.linear(self.norm(x), self.words).flatten(0, 1)


def model_and_batch(name: str) -> tuple[nn.Module, Tensor, Tensor]:
    torch.manual_seed(0)
    if name == GPT:
        return Gpt(), torch.randint(WORDS, (SEQUENCES, LENGTH)), torch.randint(WORDS, (SEQUENCES * LENGTH,))
    import torchvision

    return torchvision.models.resnet18(), torch.randn(IMAGES, 3, SIDE, SIDE), torch.randint(CLASSES, (IMAGES,))


def torch_step(name: str, device: torch.device) -> Callable[[], Tensor]:
    """A function that queues one step, and gives its loss."""
    model, inputs, targets = model_and_batch(name)
    model, inputs, targets = model.to(device), inputs.to(device), targets.to(device)
    optimizer: torch.optim.Optimizer
    if name == GPT:
        optimizer = torch.optim.AdamW(model.parameters(), GPT_RATE, fused=True)
    else:
        optimizer = torch.optim.SGD(model.parameters(), RESNET_RATE, MOMENTUM, fused=True)

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step
