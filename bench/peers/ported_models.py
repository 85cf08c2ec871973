"""The originals of bench/ported_models.h."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, time_width: int) -> None:
        super().__init__()
        self.norm1 = nn.GroupNorm(2, inputs)
        self.norm2 = nn.GroupNorm(2, outputs)
        self.conv1 = nn.Conv2d(inputs, outputs, 3, padding=1)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1)
        self.time = nn.Linear(time_width, outputs)
        self.skip = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else None

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        h = self.conv1(F.silu(self.norm1(x))) + self.time(t)[:, :, None, None]
        return self.conv2(F.silu(self.norm2(h))) + (self.skip(x) if self.skip else x)


class UNet(nn.Module):
    def __init__(self, w: int) -> None:
        super().__init__()
        self.w = w
        self.time = nn.Sequential(nn.Linear(w, 4 * w), nn.SiLU(), nn.Linear(4 * w, 4 * w))
        self.stem = nn.Conv2d(3, w, 3, padding=1)
        self.down1 = ResidualBlock(w, w, 4 * w)
        self.shrink = nn.Conv2d(w, w, 3, stride=2, padding=1)
        self.down2 = ResidualBlock(w, 2 * w, 4 * w)
        self.middle = ResidualBlock(2 * w, 2 * w, 4 * w)
        self.up2 = ResidualBlock(4 * w, w, 4 * w)
        self.grow = nn.ConvTranspose2d(w, w, 4, stride=2, padding=1)
        self.up1 = ResidualBlock(2 * w, w, 4 * w)
        self.head = nn.Conv2d(w, 3, 1)

    def forward(self, images: Tensor, steps: Tensor) -> Tensor:
        angles = steps[:, None] * torch.exp(-9.2 * torch.arange(self.w // 2).to(images) / (self.w // 2))
        t = self.time(torch.cat([angles.sin(), angles.cos()], 1))
        large = self.down1(self.stem(images), t)
        small = self.down2(self.shrink(large), t)
        x = F.interpolate(self.middle(F.avg_pool2d(small, 2), t), scale_factor=2)
        x = self.grow(self.up2(torch.cat([x, small], 1), t))
        return self.head(self.up1(torch.cat([x, large], 1), t))


class Tagger(nn.Module):
    def __init__(self, words: int, width: int, tags: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(words, width, padding_idx=0)
        self.lstm = nn.LSTM(width, 2 * width, num_layers=2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(4 * width, tags)

    def forward(self, ids: Tensor) -> Tensor:
        packed = pack_padded_sequence(self.embed(ids), (ids != 0).sum(1).cpu(), batch_first=True, enforce_sorted=False)
        return self.head(pad_packed_sequence(self.lstm(packed)[0], batch_first=True, total_length=ids.size(1))[0])


class GraphAttention(nn.Module):
    def __init__(self, inputs: int, heads: int, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(inputs, heads * width, bias=False)
        self.of_source = nn.Parameter(0.1 * torch.randn(heads, width))
        self.of_target = nn.Parameter(0.1 * torch.randn(heads, width))

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        source, target = edges[0], edges[1]
        h = self.project(x).reshape(x.size(0), self.of_source.size(0), -1)
        a, b = torch.einsum("nhd,hd->nh", h, self.of_source), torch.einsum("nhd,hd->nh", h, self.of_target)
        scores = F.leaky_relu(a[source] + b[target], 0.2)
        index = target[:, None].expand(scores.shape)
        peak = torch.zeros_like(a).scatter_reduce(0, index, scores.detach(), "amax", include_self=False)
        weights = torch.exp(scores - peak[target]).to(a.dtype)  # CUDA's autocast makes it float32.
        weights = weights / torch.zeros_like(a).index_add(0, target, weights)[target]
        return torch.zeros_like(h).index_add(0, target, weights[..., None] * h[source])


class Gat(nn.Module):
    def __init__(self, features: int, heads: int, width: int, classes: int) -> None:
        super().__init__()
        self.first = GraphAttention(features, heads, width)
        self.second = GraphAttention(heads * width, heads, classes)

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        return self.second(F.elu(self.first(x, edges).flatten(1)), edges).mean(1)
