"""Linear, dropout and normalization layers shared by the encoders."""

import math
from collections.abc import Callable
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqaudit.models.architectures import Activation

ACTIVATIONS: dict[Activation | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "swish": F.silu,
    # Three times faster than torch.tanh on a CPU.
    "tanh": lambda x: 2 * torch.sigmoid(2 * x) - 1,
    "sigmoid": torch.sigmoid,
    "hardsigmoid": F.hardsigmoid,
}


def _apply_gelu_tanh_(x: Tensor) -> Tensor:
    """Return x * sigmoid(2u), which equals x (1 + tanh u) / 2. On a CPU, exp2 is several times faster than tanh."""
    if x.numel() < _MIN_EXP2_ELEMENTS:
        return F.gelu(x, approximate="tanh")
    exponents = torch.addcmul(x.new_tensor(_GELU_SCALE), x, x, value=_GELU_SCALE * 0.044715).mul_(x)
    return x.div_(exponents.exp2_().add_(1))


_IN_PLACE_ACTIVATIONS: dict[Activation | None, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu_,
    "gelu_tanh": _apply_gelu_tanh_,
    "tanh": lambda x: x.mul_(2).sigmoid_().mul_(2).sub_(1),
    "sigmoid": torch.sigmoid_,
    "hardsigmoid": partial(F.hardsigmoid, inplace=True),
}
_GELU_SCALE = -2 * math.sqrt(2 / math.pi) * math.log2(math.e)
_MIN_EXP2_ELEMENTS = 8192
_MIN_IN_PLACE_NORM_ELEMENTS = 1 << 17


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None) -> Tensor:
    """Return activation(x @ weight.T + bias), in float32."""
    return apply_activation_(activation, F.linear(x, weight, bias))


def apply_activation_(activation: Activation | None, x: Tensor) -> Tensor:
    """Return `activation` of `x`, and possibly overwrite `x`."""
    if activation in _IN_PLACE_ACTIVATIONS and x.is_cpu and not x.requires_grad:
        return _IN_PLACE_ACTIVATIONS[activation](x)
    return ACTIVATIONS[activation](x)


def can_overwrite(x: Tensor) -> bool:
    """Return whether in-place operations on `x` are valid and faster: on a CPU, they keep it in the cache."""
    return x.is_cpu and not torch.is_grad_enabled() and x.is_contiguous() and x.dtype == torch.float32


def apply_norm_(norm: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Return `norm(x)`, and possibly overwrite `x`."""
    if not isinstance(norm, nn.LayerNorm) or x.numel() < _MIN_IN_PLACE_NORM_ELEMENTS or not can_overwrite(x):
        return norm(x)
    width = x.shape[-1]
    lengths = torch.linalg.vector_norm(x.sub_(x.sum(-1, True), alpha=1 / width), dim=-1, keepdim=True)
    if isinstance(norm, UnbiasedNorm):
        scales = lengths.mul_((width - 1) ** -0.5).add_(norm.eps).reciprocal_()
    else:
        scales = lengths.square_().div_(width).add_(norm.eps).rsqrt_()
    return torch.addcmul(norm.bias, x.mul_(scales), norm.weight, out=x)


class Dense(nn.Linear):
    def __init__(self, in_features: int, out_features: int, activation: Activation | None = None, bias: bool = True):
        super().__init__(in_features, out_features, bias)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias, self.activation)


class Dropout(nn.Dropout):
    """On a CPU, torch draws one random double per element. One 64-bit draw per four is several times faster."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p):
            return x
        if not x.is_cpu:
            return super().forward(x)
        random_values = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
        keep_mask = torch.ge(
            random_values[: x.numel()].view(x.shape), int(self.p * 2**16) - 2**15, out=torch.empty_like(x)
        )
        return x * keep_mask.div_(1 - self.p)


class UnbiasedNorm(nn.LayerNorm):
    """Divides by the unbiased standard deviation plus epsilon."""

    @cached_property
    def _bessel_factor(self) -> Tensor:
        """A CPU scalar is valid on any device. A Python float would be converted to one in each call."""
        width = self.normalized_shape[0]
        return torch.tensor(math.sqrt(width / (width - 1)), dtype=torch.float64, device="cpu").to(self.weight.dtype)

    def forward(self, x: Tensor) -> Tensor:
        scaled, _, inverse_deviation = torch.native_layer_norm(x, self.normalized_shape, self.weight, None, 1e-30)
        # The fused kernel divided by the biased standard deviation. `ratio` is the required divisor over that one.
        ratio = torch.add(self._bessel_factor, inverse_deviation, alpha=self.eps)
        if torch.is_grad_enabled():
            return scaled / ratio + self.bias  # the backward pass of addcdiv takes four operations instead of one
        return torch.addcdiv(self.bias, scaled, ratio, out=scaled)
