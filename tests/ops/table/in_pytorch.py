"""Evaluates the op table's PyTorch expressions, for tests/fixtures/ops.py and bench/peers/ops.py."""

from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


def wide(x: Tensor) -> Tensor:
    return x.float() if x.dtype == torch.bfloat16 else x


def rope_tables(positions: Tensor, frequencies: list[float], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    angles = positions[..., None, None] * torch.tensor(frequencies, dtype=torch.float64)
    return angles.cos().to(dtype), angles.sin().to(dtype)


@cache
def usual_rope_tables(offset: int, time: int, size: int, base: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Cached, as a model would keep them, so that the benchmark does not time them."""
    return rope_tables(torch.arange(offset, offset + time), [base ** (-i / size) for i in range(0, size, 2)], dtype)


def rotate(x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cosines - second * sines, first * sines + second * cosines], -1)


def rotary(x: Tensor, offset: int = 0, base: float = 10000) -> Tensor:
    return rotate(x, *usual_rope_tables(offset, x.size(1), x.size(3), base, x.dtype))


def rotary_at(x: Tensor, positions: Tensor, frequencies: list[float]) -> Tensor:
    return rotate(x, *rope_tables(positions, frequencies, x.dtype))


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool = False, scale: float | None = None) -> Tensor:
    queries, keys = q.size(2), k.size(2)
    mask = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries) if causal else None
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)


def cached_attention(qkv: Tensor, heads: int, stored: Tensor, position: int, rope: bool = True) -> Tensor:
    q, k, v = qkv.transpose(1, 2).split([heads, stored.size(2), stored.size(2)], 1)
    if rope:
        q, k = (rotary(x.transpose(1, 2), position).transpose(1, 2) for x in (q, k))
    stored[0, :, :, position : position + 1], stored[1, :, :, position : position + 1] = k, v
    keys, values = stored[:, :, :, : position + 1]
    return F.scaled_dot_product_attention(q, keys, values, enable_gqa=True).transpose(1, 2)


def swiglu(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, -1)
    return F.silu(gate) * value


def norms(x: Tensor, orders: list[float], dims: int | list[int], keepdim: bool = False) -> Tensor:
    return torch.stack([torch.linalg.vector_norm(x, order, dims, keepdim) for order in orders])


@cache
def layer_of(kind: str, size: int, hidden: int, directions: int) -> nn.Module:
    return getattr(nn, kind)(size, hidden, batch_first=True, bidirectional=directions == 2)


@cache
def cells_of(kind: str, size: int, hidden: int, directions: int) -> nn.ModuleList:
    return nn.ModuleList(getattr(nn, kind + "Cell")(size, hidden) for _ in range(directions))


def layer_pass(kind: str, directions: int, x: Tensor, incoming: Tensor, last_steps: Tensor | None) -> Tensor:
    """Forward and backward through a fused recurrent layer, on packed sequences if they have lengths."""
    layer = layer_of(kind, x.size(2), incoming.size(2) // directions, directions)
    if last_steps is None:
        output = layer(x)[0]
    else:
        packed = pack_padded_sequence(x, last_steps + 1, batch_first=True, enforce_sorted=False)
        output = pad_packed_sequence(layer(packed)[0], batch_first=True, total_length=x.size(1))[0]
    return torch.autograd.grad(output, [x, *layer.parameters()], incoming)[0]


def cells_pass(kind: str, directions: int, x: Tensor, incoming: Tensor, last_steps: Tensor | None) -> Tensor:
    """The same as a loop over cells, in which a row keeps its state past its end."""
    hidden = incoming.size(2) // directions
    cells = cells_of(kind, x.size(2), hidden, directions)
    counts = None if last_steps is None else torch.arange(x.size(1))[:, None, None] <= last_steps[:, None]
    steps, halves = x.unbind(1), []
    for direction, cell in enumerate(cells):
        state = [x.new_zeros(len(x), hidden)] * (2 if kind == "LSTM" else 1)
        outputs = list(steps)
        for t in reversed(range(len(steps))) if direction else range(len(steps)):
            after = cell(steps[t], state) if kind == "LSTM" else [cell(steps[t], state[0])]
            state = (
                after if counts is None else [new.where(counts[t], old) for new, old in zip(after, state, strict=True)]
            )
            outputs[t] = state[0]
        halves.append(torch.stack(outputs, 1))
    output = torch.cat(halves, 2) if directions == 2 else halves[0]
    output = output if counts is None else output * counts.transpose(0, 1)
    return torch.autograd.grad(output, [x, *cells.parameters()], incoming)[0]


HELPERS = (wide, rotary, attention, cached_attention, swiglu, norms, layer_pass, cells_pass)
NAMES = vars(torch) | vars(F) | {helper.__name__: helper for helper in HELPERS}
NAMES |= {"true": True, "false": False, "turn": rotary_at}  # the stored fixture's keys say `turn`


def function_of(expression: str) -> Callable[..., Tensor]:
    return eval("lambda a, b=None, c=None, d=None: " + expression, NAMES)
