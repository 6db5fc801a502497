"""The shapes that batch norm has in real models."""

import random

import torch
import torchvision
from torch import nn

Shape = tuple[int, int, int, int]

IMAGE_SIDES = {"resnet50": 224, "efficientnet_b0": 224, "inception_v3": 299}
MLP_WIDTHS = [256, 1024, 4096]
BATCHES = [2, 16, 64]
# Where the blocks of ResNet-50 add their residuals.
BLOCK_OUTPUTS = [(2048, 7, 7), (1024, 14, 14), (512, 28, 28), (256, 56, 56)]


def sample_shapes(name: str) -> set[tuple[int, ...]]:
    """The channels, height and width at each of a model's batch-norm layers."""
    shapes: set[tuple[int, ...]] = set()
    options = {"init_weights": False} if name == "inception_v3" else {}
    with torch.device("meta"):
        model = torchvision.models.get_model(name, **options)
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.register_forward_pre_hook(lambda _, inputs: shapes.add(tuple(inputs[0].shape[1:])))
        model(torch.empty(2, 3, IMAGE_SIDES[name], IMAGE_SIDES[name]))
    return shapes


def model_layers(count: int) -> list[Shape]:
    """A seeded sample of the distinct layers at each batch size, smallest first. A count of 0 gives them all."""
    samples = {(width, 1, 1) for width in MLP_WIDTHS}.union(*map(sample_shapes, IMAGE_SIDES))
    shapes = [(batch, channels, height, width) for channels, height, width in sorted(samples) for batch in BATCHES]
    if 0 < count < len(shapes):
        shapes = random.Random(0).sample(shapes, count)
    return sorted(shapes, key=lambda shape: torch.Size(shape).numel())


def residual_layers(every_batch: bool) -> list[Shape]:
    """The layers that an addition and ReLU follow, at every batch size or at all but the largest."""
    return [(batch, *sample) for batch in (BATCHES if every_batch else BATCHES[:-1]) for sample in BLOCK_OUTPUTS]
