"""A ResNet that is narrow enough for an adapter that interprets its programs."""

from torch import nn


def small_resnet(num_classes):
    from torchvision.models.resnet import BasicBlock

    stem = [nn.Conv2d(3, 8, 7, 2, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    shortcut = nn.Sequential(nn.Conv2d(8, 16, 1, 2, bias=False), nn.BatchNorm2d(16))
    stages = [BasicBlock(8, 8), BasicBlock(8, 16, 2, shortcut)]
    return nn.Sequential(*stem, *stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, num_classes))
