"""Counts how many of the wrong gradients in tests/autograd/gradcheck_test.cpp PyTorch's gradcheck catches."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import FunctionCtx

Forward = Callable[[Tensor], Tensor]
Backward = Callable[[Tensor, Tensor], Tensor]

INDEX = torch.arange(16, dtype=torch.float64).reshape(4, 4)
MIXER = INDEX.sin()

PLANTED: list[tuple[str, float, Forward, Backward]] = [
    ("ignores what comes in", 1, lambda x: (x * x).sum(), lambda g, x: 2 * x),
    ("squares it", 1, lambda x: x * 3, lambda g, x: 3 * g * g),
    ("drops its sign", 1, torch.sin, lambda g, x: g.abs() * x.cos()),
    ("keeps only its sign", 1, torch.sin, lambda g, x: g.sign() * x.cos()),
    ("rectifies it", 1, torch.relu, lambda g, x: g.relu() * (x > 0)),
    ("clips it", 1, torch.exp, lambda g, x: g.clamp(-5, 5) * x.exp()),
    ("flushes it when tiny", 1, torch.exp, lambda g, x: torch.where(g.abs() < 1e-12, 0, g) * x.exp()),
    ("normalises it", 1, lambda x: x * 2, lambda g, x: 2 * g / (g.norm() + 1e-300)),
    ("takes its maximum for its sum", 1, lambda x: x.sum().repeat(3), lambda g, x: g.max() * torch.ones_like(x)),
    ("divides by it", 1, lambda x: x.sin().sum(), lambda g, x: torch.where(g == 0, 0, x.cos() / g)),
    ("overwrites it", 1, lambda x: x * 2, lambda g, x: g.mul_(2).clone()),
    ("wrong sign", 1, torch.cos, lambda g, x: g * x.sin()),
    ("wrong sign of a tiny slope", 1, lambda x: x * 1e-8, lambda g, x: g * -1e-8),
    ("zero at huge inputs", 1e11, lambda x: x * 2, lambda g, x: g * 0),
    ("halved at tiny inputs", 1e-6, lambda x: x * x, lambda g, x: g * x),
    ("forgets to divide a mean", 1, torch.mean, lambda g, x: g * torch.ones_like(x)),
    ("a thousandth off", 1, torch.exp, lambda g, x: g * x.exp() * 1.0005),
    ("a constant term", 1, lambda x: (x * x).sum(), lambda g, x: g * (2 * x + 0.25)),
    ("transposed", 1, lambda x: (x * MIXER).sum(), lambda g, x: g * MIXER.T),
    ("a transpose is missing", 1, lambda x: x @ MIXER, lambda g, x: g @ MIXER),
    ("cumsum not reversed", 1, lambda x: x.cumsum(1), lambda g, x: g.cumsum(1)),
    ("flip not undone", 1, lambda x: x.flip(0), lambda g, x: g),
    ("softmax without its sum", 1, lambda x: x.softmax(-1), lambda g, x: g * x.softmax(-1)),
    (
        "softmax with its diagonal alone",
        1,
        lambda x: x.softmax(-1),
        lambda g, x: g * x.softmax(-1) * (1 - x.softmax(-1)),
    ),
    ("centring taken for a constant", 1, lambda x: x - x.mean(), lambda g, x: g),
    ("the output for the input", 1, torch.tanh, lambda g, x: g * (1 - x * x)),
    ("one branch of two", 1, lambda x: F.leaky_relu(x, 1e-6), lambda g, x: g * (x > 0)),
    ("straight through a clamp", 1, lambda x: x.clamp(-0.5, 0.5), lambda g, x: g),
    (
        "the exact gelu for the tanh form",
        1,
        lambda x: F.gelu(x, approximate="tanh"),
        lambda g, x: g * (0.5 + 0.5 * (x * 0.5**0.5).erf() + x * (-0.5 * x * x).exp() * 0.3989422804014327),
    ),
    ("a stray epsilon", 1e-2, lambda x: (x * x + 1e-8).sqrt(), lambda g, x: g * x / (x * x + 2e-8).sqrt()),
    ("the wrong correction", 1, torch.var, lambda g, x: g * 2 * (x - x.mean()) / 16),
    ("the last element left out", 1, lambda x: x * 2, lambda g, x: 2 * g * (INDEX < 15)),
    ("rounded to bfloat16", 1, torch.exp, lambda g, x: g * x.exp().bfloat16().double()),
    ("NaN behind a guard", 1, lambda x: x.relu().sqrt(), lambda g, x: g * (x > 0) * 0.5 / x.relu().sqrt()),
    ("a tiny term left out", 1, lambda x: x * 1e-6 + x.sin() * 1e-7, lambda g, x: g * 1e-6),
    ("the wrong dimension", 1, lambda x: x.sum(0), lambda g, x: g[:, None].expand_as(x)),
]


def is_caught(scale: float, forward_of: Forward, backward_of: Backward, fast: bool) -> bool:
    class Op(torch.autograd.Function):
        @staticmethod
        def forward(ctx: FunctionCtx, x: Tensor) -> Tensor:
            ctx.save_for_backward(x)
            return forward_of(x)

        @staticmethod
        def backward(ctx: FunctionCtx, *grads: Tensor) -> Tensor:
            return backward_of(grads[0], ctx.saved_tensors[0])

    x = (1.5 * scale * (INDEX * 2.4).cos()).requires_grad_()
    return not torch.autograd.gradcheck(Op.apply, (x,), raise_exception=False, fast_mode=fast)


def main() -> None:
    for fast in (False, True):
        missed = [name for name, scale, forward, backward in PLANTED if not is_caught(scale, forward, backward, fast)]
        print(f"PyTorch {torch.__version__}, fast_mode={fast}: catches {len(PLANTED) - len(missed)} of {len(PLANTED)}")
        print("  passes: " + "; ".join(missed))


if __name__ == "__main__":
    main()
