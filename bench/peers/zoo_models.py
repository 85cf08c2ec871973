"""The models of bench/zoo_models.h, line for line."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


def rms(x: Tensor) -> Tensor:
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, width: int, time: int) -> None:
        super().__init__()
        self.qkv, self.mix = linear(width, 3 * width), linear(width, width)
        self.register_buffer("angles", torch.arange(time)[:, None] * torch.exp(torch.arange(32) * -0.2878))

    def heads(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.qkv(x).unflatten(2, (-1, 64)).transpose(1, 2).chunk(3, 1)

    def rope(self, x: Tensor) -> Tensor:
        c, s = self.angles.cos().to(x.dtype), self.angles.sin().to(x.dtype)
        a, b = x.chunk(2, -1)
        return torch.cat([a * c - b * s, a * s + b * c], -1)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self.mix(
            F.scaled_dot_product_attention(self.rope(q), self.rope(k), v, is_causal=True).transpose(1, 2).flatten(2)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.attend(*self.heads(x))


class LlamaBlock(nn.Module):
    def __init__(self, width: int, time: int) -> None:
        super().__init__()
        self.attention = Attention(width, time)
        self.gate, self.up, self.down = linear(width, 3 * width), linear(width, 3 * width), linear(3 * width, width)
        self.gain1, self.gain2 = nn.Parameter(torch.ones(width)), nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor, _: Tensor) -> Tensor:
        x = x + self.attention(rms(x) * self.gain1)
        h = rms(x) * self.gain2
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class SpeedrunBlock(nn.Module):
    def __init__(self, width: int, time: int) -> None:
        super().__init__()
        self.attention, self.up, self.down = Attention(width, time), linear(width, 4 * width), linear(4 * width, width)
        self.mixes = nn.Parameter(torch.full((3,), 0.5))

    def forward(self, x: Tensor, first: Tensor) -> Tensor:
        m = self.mixes.to(x.dtype).unbind()
        x = m[0] * x + m[1] * first
        q, k, v = self.attention.heads(rms(x))
        embedded = first.unflatten(2, (-1, 64)).transpose(1, 2)
        x = x + self.attention.attend(rms(q), rms(k), v + m[2] * embedded)
        return x + self.down(F.relu(self.up(rms(x))).square())


class ExpertsBlock(nn.Module):
    def __init__(self, width: int, time: int) -> None:
        super().__init__()
        self.attention, self.router = Attention(width, time), linear(width, 8)
        self.up = nn.Parameter(0.02 * torch.randn(8, width, 2 * width))
        self.down = nn.Parameter(0.02 * torch.randn(8, 2 * width, width))

    def forward(self, x: Tensor, _: Tensor) -> Tensor:
        x = x + self.attention(rms(x))
        rows = rms(x).flatten(0, 1)
        shares, picks = self.router(rows).float().softmax(-1).mT.topk(rows.size(0) // 4)
        taken = rows.index_select(0, picks.flatten()).unflatten(0, (8, -1))
        made = F.gelu(taken @ self.up, approximate="tanh") @ self.down
        weighed = (made * shares[..., None].to(made.dtype)).flatten(0, 1)
        return x.flatten(0, 1).scatter_add(0, picks.reshape(-1, 1).expand_as(weighed), weighed).view_as(x)


class GruBlock(nn.Module):
    def __init__(self, width: int, _: int) -> None:
        super().__init__()
        self.input, self.past = linear(width, 3 * width), linear(width, 3 * width)

    def forward(self, x: Tensor, _: Tensor) -> Tensor:
        states = [torch.zeros_like(x[:, 0])]
        for now in self.input(x).unbind(1):
            a, b = now.chunk(3, -1), self.past(states[-1]).chunk(3, -1)
            keep = (a[0] + b[0]).sigmoid()
            states.append(keep * states[-1] + (1 - keep) * (a[1] + (a[2] + b[2]).sigmoid() * b[1]).tanh())
        return x + torch.stack(states[1:], 1)


def delayed(x: Tensor, steps: int, value: float = 0) -> Tensor:
    return F.pad(x[:, :-steps], [0, 0] * (x.dim() - 2) + [steps, 0], value=value)


class MambaBlock(nn.Module):
    state = 4

    def __init__(self, width: int, _: int) -> None:
        super().__init__()
        self.into, self.out = linear(width, 2 * width), linear(width, width)
        self.select = linear(width, width + 2 * self.state)
        self.taps = nn.Parameter(0.3 * torch.randn(4, width))
        self.log_decay = nn.Parameter(torch.rand(width, self.state))
        self.skip = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor, _: Tensor) -> Tensor:
        values, gate = self.into(rms(x)).chunk(2, -1)
        u = values * self.taps[0]
        for back in range(1, 4):
            u = u + delayed(values, back) * self.taps[back]
        u = F.silu(u)
        raw_step, b, c = self.select(u).split([x.size(2), self.state, self.state], -1)
        step = F.softplus(raw_step).unsqueeze(-1)
        decay = torch.exp(step * -torch.exp(self.log_decay))
        h = step * u.unsqueeze(-1) * b.unsqueeze(2)
        span = 1
        while span < x.size(1):
            h = h + decay * delayed(h, span)
            if 2 * span < x.size(1):
                decay = decay * delayed(decay, span, 1)
            span *= 2
        return x + self.out(((h * c.unsqueeze(2)).sum(-1) + self.skip * u) * F.silu(gate))


class Language(nn.Module):
    def __init__(
        self, block: type[nn.Module], layers: int, width: int, time: int, vocabulary: int, cap: float = 0
    ) -> None:
        super().__init__()
        self.tokens, self.head, self.cap = nn.Embedding(vocabulary, width), linear(width, vocabulary), cap
        self.blocks = nn.ModuleList(block(width, time) for _ in range(layers))

    def forward(self, ids: Tensor) -> Tensor:
        x = first = self.tokens(ids).to(torch.bfloat16 if ids.is_cuda else torch.float32)  # as flashgrad's Autocast
        for block in self.blocks:
            x = block(x, first)
        logits = self.head(rms(x))
        return self.cap * torch.tanh(logits / self.cap) if self.cap else logits


class VitBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(2, (-1, 64)).transpose(1, 2).chunk(3, 1)
        x = x + self.mix(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.down(F.dropout(F.gelu(self.up(self.norm2(x))), 0.1))


class Vit(nn.Module):
    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.patches, self.head = nn.Conv2d(3, width, 4, 4), nn.Linear(width, 10)
        self.blocks = nn.Sequential(*(VitBlock(width) for _ in range(layers)))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.patches(x).flatten(2).mT).mean(1))


class KanLayer(nn.Module):
    centres: Tensor

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.bumps, self.base = linear(8 * inputs, outputs), nn.Linear(inputs, outputs)
        self.register_buffer("centres", torch.linspace(-2, 2, 8))

    def forward(self, x: Tensor) -> Tensor:
        normal = (x - x.mean(-1, keepdim=True)) / torch.sqrt(x.var(-1, keepdim=True) + 1e-5)
        basis = torch.exp(-torch.square((normal.unsqueeze(-1) - self.centres) * 1.75))
        return self.bumps(basis.flatten(-2)) + self.base(F.silu(x))


class Kan(nn.Module):
    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(KanLayer(48, width), *(KanLayer(width, width) for _ in range(layers - 1)))
        self.head = KanLayer(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.layers(x.reshape(x.size(0), -1, 48)).mean(1))


def convolution(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


class Stage(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.down = nn.Sequential(convolution(inputs, outputs), nn.MaxPool2d(2))
        self.branch = nn.Sequential(convolution(outputs, outputs), convolution(outputs, outputs))

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        return x + self.branch(x)


def resnet(width: int) -> nn.Module:
    stages = [convolution(3, width), Stage(width, 2 * width), Stage(2 * width, 4 * width)]
    return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4 * width, 10))
