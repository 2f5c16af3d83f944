"""Assorted operators, each a function of two 32 x 32 matrices of normal random numbers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional as f

Operator = Callable[[Any, Any], Any]

OF_ONE = """abs neg exp expm1 sin cos tanh sinh cosh atan erf erfc sigmoid relu floor ceil round
    trunc sign square reciprocal sum mean std var max min argmax argmin median norm trace tril triu
    diag flatten t nonzero unique isfinite count_nonzero argsort sinc i0 lgamma asinh"""
OF_TWO = """add sub mul div maximum minimum atan2 hypot fmod remainder matmul kron gt le eq
    logaddexp copysign dist inner"""
ALONG_ROWS = "softmax log_softmax cumsum cumprod logsumexp amax prod logcumsumexp"
ACTIVATIONS = "gelu silu elu softplus mish hardswish leaky_relu glu normalize"


def images(x: Any) -> Any:
    return x.view(2, 2, 16, 16)


def weights(x: Any, *shape: int) -> Any:
    return x.flatten()[: torch.Size(shape).numel()].view(shape)


def through(make: Callable[[], Any]) -> Operator:
    """A layer's output, and the gradients of its input and its weights."""

    def run(a: Any, b: Any) -> Any:
        torch.manual_seed(1)
        layer, x = make().to(a.device), a.view(4, 8, 32).clone().requires_grad_()
        output = layer(x)
        output = output[0] if isinstance(output, tuple) else output
        (output.flatten()[:64] * b.flatten()[:64]).sum().backward()
        gradients = [part.grad.flatten() for part in (x, *layer.parameters())]
        return torch.cat([output.flatten(), *gradients])

    return run


class Packed(nn.LSTM):
    """Takes its input as sequences of different lengths."""

    def forward(self, x: Any) -> Any:  # type: ignore[override]
        packed = nn.utils.rnn.pack_padded_sequence(x, [4, 4, 3, 3, 3, 2, 1, 1])
        return super().forward(packed)[0].data


def ctc_loss(a: Any, b: Any) -> Any:
    """With labels in host memory, which is when PyTorch uses cuDNN's."""
    labels = b[0, :7].cpu().argsort().int() + 1
    return f.ctc_loss(a.view(32, 2, 16).log_softmax(2), labels, [32, 32], [3, 4])


def named(
    owner: Any, names: str, call: Callable[[Any, Any, Any], Any]
) -> dict[str, Operator]:
    def operator(name: str) -> Operator:
        return lambda a, b: call(getattr(owner, name), a, b)

    return {name: operator(name) for name in names.split()}


OPERATORS: dict[str, Operator] = {
    **named(torch, OF_ONE, lambda op, a, b: op(a)),
    **named(torch, OF_TWO, lambda op, a, b: op(a, b)),
    **named(torch, ALONG_ROWS, lambda op, a, b: op(a, 1)),
    **named(f, ACTIVATIONS, lambda op, a, b: op(a)),
    "sort": lambda a, b: a.sort().values,
    "topk": lambda a, b: a.topk(5).values,
    "where": lambda a, b: torch.where(a > 0, a, b),
    "masked_select": lambda a, b: a[b > 0],
    "gather": lambda a, b: a.gather(1, b.argsort()),
    "scatter_add": lambda a, b: a.scatter_add(1, b.argsort(), b),
    "cat": lambda a, b: torch.cat([a, b, a], 1),
    "roll": lambda a, b: a.roll(3, 1),
    "bincount": lambda a, b: a.abs().long().flatten().bincount(),
    "cdist": torch.cdist,
    "dot": lambda a, b: a[0] @ b[0],
    "mv": lambda a, b: a @ b[0],
    "addmm": lambda a, b: torch.addmm(a[0], a, b),
    "bmm": lambda a, b: a.view(4, 16, 16) @ b.view(4, 16, 16),
    "matmul of doubles": lambda a, b: a.double() @ b.double(),
    "matmul of halves": lambda a, b: a.round().half() @ b.round().half(),
    "matmul of complex": lambda a, b: torch.complex(a, b) @ torch.complex(b, a),
    "solve_triangular": lambda a, b: torch.linalg.solve_triangular(
        a.triu() + 20 * torch.eye(32, device=a.device), b, upper=True
    ),
    "conv3d": lambda a, b: f.conv3d(a.view(1, 2, 8, 8, 8), weights(b, 2, 2, 3, 3, 3)),
    "conv_transpose2d": lambda a, b: f.conv_transpose2d(
        images(a), weights(b, 2, 4, 3, 3)
    ),
    "max_pool2d": lambda a, b: f.max_pool2d(images(a), 2),
    "interpolate": lambda a, b: f.interpolate(
        images(a), scale_factor=2, mode="bilinear"
    ),
    "grid_sample": lambda a, b: f.grid_sample(
        images(a), b.view(2, 16, 16, 2).tanh(), align_corners=True
    ),
    "cross_entropy": lambda a, b: f.cross_entropy(a, b.argmax(1)),
    "ctc_loss": ctc_loss,
    "attention": lambda a, b: f.scaled_dot_product_attention(
        images(a), images(b), images(a)
    ),
    "Conv1d": through(lambda: nn.Conv1d(8, 4, 3)),
    "BatchNorm1d": through(lambda: nn.BatchNorm1d(8)),
    "GroupNorm": through(lambda: nn.GroupNorm(2, 8)),
    "LayerNorm": through(lambda: nn.LayerNorm(32)),
    "LSTM": through(lambda: nn.LSTM(32, 16, 2)),
    "packed LSTM": through(lambda: Packed(32, 16, bidirectional=True, proj_size=8)),
    "GRU": through(lambda: nn.GRU(32, 16)),
}
