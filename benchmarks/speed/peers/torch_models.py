"""The workloads in PyTorch. ResNet-50 and DETR are those of Hugging Face's `transformers`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional


class Workload(NamedTuple):
    model: nn.Module
    optimizer: Callable[..., torch.optim.Optimizer]
    images: tuple[int, int, int]
    loss: Callable[[nn.Module, Tensor], Tensor]
    clip_norm: float = 0


def mnist() -> Workload:
    model = nn.Sequential(
        nn.Conv2d(1, 32, 5, padding=2),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 5, padding=2),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(7 * 7 * 64, 1024),
        nn.ReLU(inplace=True),
        nn.Dropout(0.4),
        nn.Linear(1024, 10),
    )
    return Workload(model, torch.optim.Adam, (1, 28, 28), _classify)


def resnet20() -> Workload:
    widths = (16, 16, 16, 16, 32, 32, 32, 64, 64, 64)
    model = nn.Sequential(
        _conv_norm(3, 16),
        nn.ReLU(inplace=True),
        *map(_Block, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, 10),
    )
    return Workload(model, _momentum, (3, 32, 32), _classify)


def resnet9() -> Workload:
    """Its stem has the cost of our whitening, and its optimizer that of our Muon."""

    def stage(before: int, width: int, depth: int) -> nn.Module:
        first = nn.Conv2d(before, width, 3, padding=1, bias=False)
        pooled = first, nn.MaxPool2d(2), nn.BatchNorm2d(width), nn.ReLU(inplace=True)
        return nn.Sequential(*pooled, *(_Residual(width) for _ in range(depth)))

    stages = stage(24, 64, 1), stage(64, 128, 1), stage(128, 256, 2)
    head = nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(256, 10)
    return Workload(nn.Sequential(_Whitening(), *stages, *head), _Muon, (3, 32, 32), _classify)


def resnet50() -> Workload:
    import transformers

    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    return Workload(model, _momentum, (3, 224, 224), lambda m, x: m(x, _labels(x)).loss)


def unet() -> Workload:
    def loss(model: nn.Module, images: Tensor) -> Tensor:
        logits, masks = model(images), (images[:, 0] > 0.5).long()
        ours, theirs = logits.softmax(1), functional.one_hot(masks, 2).permute(0, 3, 1, 2)
        dice = 2 * (ours * theirs).sum([2, 3]) / (ours + theirs).sum([2, 3])
        return functional.cross_entropy(logits, masks) + 1 - dice.mean()

    return Workload(_UNet(), torch.optim.Adam, (3, 128, 128), loss, clip_norm=1)


def detr() -> Workload:
    import transformers

    backbone = transformers.ResNetConfig(out_features=["stage4"])
    config = transformers.DetrConfig(backbone_config=backbone, num_labels=7, auxiliary_loss=True)
    model = transformers.DetrForObjectDetection(config).requires_grad_(True)
    boxes = torch.tensor([[(i + 0.5) / 8, 0.5, 1 / 8, 1] for i in range(7)])

    def loss(model: nn.Module, images: Tensor) -> Tensor:
        target = {"class_labels": torch.arange(7), "boxes": boxes}
        target = {name: value.to(images.device) for name, value in target.items()}
        return model(images, labels=[target] * len(images)).loss

    return Workload(model, torch.optim.AdamW, (3, 320, 426), loss, clip_norm=0.1)


def _momentum(parameters: Any, **options: Any) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, momentum=0.9, weight_decay=1e-4, **options)


def _labels(images: Tensor) -> Tensor:
    return torch.randint(10, [len(images)], device=images.device)


def _classify(model: nn.Module, images: Tensor) -> Tensor:
    return functional.cross_entropy(model(images), _labels(images))


def _conv_norm(before: int, after: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after))


class _Block(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.margin = (after - before) // 2
        self.branch = nn.Sequential(
            _conv_norm(before, after, after // before),
            nn.ReLU(inplace=True),
            _conv_norm(after, after),
        )

    def forward(self, x: Tensor) -> Tensor:
        y = self.branch(x)
        if self.margin:
            x = functional.pad(x[:, :, ::2, ::2], [0, 0, 0, 0, self.margin, self.margin])
        return functional.relu(y + x, inplace=True)


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = _conv_norm(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + functional.relu(self.branch(x), inplace=True)


class _Whitening(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.components = _conv_norm(3, 12)
        self.components[0].requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        white = self.components(x)
        return functional.relu(torch.cat([white, -white], 1), inplace=True)


class _Muon(torch.optim.SGD):
    """Orthogonalizes the gradients of kernels. PyTorch's own Muon takes only matrices."""

    def __init__(self, parameters: Any, **options: Any) -> None:
        super().__init__(parameters, momentum=0.9, nesterov=True, weight_decay=1e-4, **options)

    def step(self) -> None:
        for parameter in self.param_groups[0]["params"]:
            if parameter.ndim == 4 and parameter.grad is not None:
                channels_last = parameter.grad.permute(0, 2, 3, 1)
                x = functional.normalize(channels_last.flatten(), dim=0).view(len(parameter), -1)
                for _ in range(3):
                    gram = x @ x.T
                    x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
                channels_last.copy_(x.view_as(channels_last))
        super().step()


class _PixelNormConv(nn.Conv2d):
    def __init__(self, before: int, after: int) -> None:
        super().__init__(before, after, 3)

    def forward(self, x: Tensor) -> Tensor:
        kernel = self.weight - self.weight.mean([1, 2, 3], keepdim=True)
        x = functional.conv2d(x, kernel, self.bias, padding=1)
        return functional.relu(x * torch.rsqrt(x.square().mean(1, keepdim=True) + 1e-5))


class _UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()

        def two(before: int, after: int) -> nn.Module:
            return nn.Sequential(_PixelNormConv(before, after), _PixelNormConv(after, after))

        widths = (3, 16, 32, 64, 128, 256)
        self.down = nn.ModuleList(map(two, widths, widths[1:]))
        self.widen = nn.ModuleList(
            nn.ConvTranspose2d(2 * w, w, 2, 2, bias=False) for w in widths[-2:0:-1]
        )
        self.up = nn.ModuleList(two(2 * w, w) for w in widths[-2:0:-1])
        self.head = nn.Conv2d(16, 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for down in self.down:
            skips.append(down(functional.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for widen, up in zip(self.widen, self.up, strict=True):
            x = up(torch.cat([skips.pop(), widen(x)], 1))
        return self.head(x)
