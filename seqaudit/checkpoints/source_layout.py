"""The layout of a source library's state dict, and the inverse mapping from Network weights to it.

An importer's `convert_weights` may only rearrange values and add constants. The vector-Jacobian product of such a
function maps each Network entry back to its source index, so no importer has to implement an inverse.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal, Self

import torch
from pydantic import Field
from torch import Tensor

from seqaudit.checkpoints.importers.base import StateDict, Weights
from seqaudit.core.errors import InputError
from seqaudit.core.formatting import quote_value
from seqaudit.core.validation import Spec
from seqaudit.models.network import Network

WeightConverter = Callable[..., Weights]  # (state, settings, **SourceLayout.arguments)

_HALF_PRECISION_DTYPES = ("float16", "bfloat16")


class TensorInfo(Spec):
    """The shape, dtype and weight tying of one tensor in a source library's state dict."""

    shape: list[Annotated[int, Field(ge=1)]] = Field(max_length=8)
    dtype: Literal["float32", "float64", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8"] = "float32"
    same_as: str | None = None  # key of the tensor that this one is tied to

    @classmethod
    def from_tensor(cls, tensor: Tensor, same_as: str | None = None) -> Self:
        dtype = str(tensor.dtype).removeprefix("torch.")
        return cls.parse({"shape": list(tensor.shape), "dtype": dtype, "same_as": same_as})


@dataclass(frozen=True)
class SourceLayout:
    library: str
    convert_weights: WeightConverter
    tensors: Mapping[str, TensorInfo]
    retained: Mapping[str, Tensor]  # source tensors that cannot be fully recovered from the Network
    arguments: Mapping[str, int] = field(default_factory=dict)

    def import_weights(self, source_weights: Mapping[str, Tensor], network: Network) -> Weights:
        """Map `source_weights` to Network weights. Raise InputError if their shapes differ from those of `network`."""
        state = StateDict(source_weights)
        try:
            network_weights = self.convert_weights(state, network.settings, **self.arguments)
        # A corrupt native checkpoint can combine any tensors with any library and settings.
        except (InputError, RuntimeError, IndexError, ValueError, AttributeError, TypeError) as error:
            raise self._build_mismatch_error(quote_value(error, 200)) from None
        if _get_shapes(network_weights) != _get_shapes(network.state_dict()):
            raise self._build_mismatch_error("the shapes differ")
        return network_weights

    def export_weights(self, network: Network) -> Weights:
        """Return the source library's state dict, on the CPU. Unmapped entries of `network` are dropped."""
        constant_part = self._create_template() | {
            name: self.retained[name].masked_fill(mask != 0, 0)
            for name, mask in self._compute_usage_masks(network).items()
            if name in self.retained
        }
        network_weights = network.state_dict()
        deltas = {
            name: network_weights[name].cpu() - constant
            for name, constant in self.import_weights(constant_part, network).items()
        }
        source_deltas = self._map_to_source(deltas, network)
        source_weights = constant_part | {
            name: constant_part[name] + values.to(constant_part[name].dtype) for name, values in source_deltas.items()
        }
        return {name: source_weights[info.same_as or name].contiguous() for name, info in self.tensors.items()}

    def find_unmapped_entries(self, network: Network) -> Weights:
        """Return, by parameter name, a mask of the entries that have no counterpart in the source state dict."""
        masks, template = self._compute_usage_masks(network), self._create_template()
        with_zeros = self.import_weights(
            template | {name: torch.zeros_like(mask) for name, mask in masks.items()}, network
        )
        with_ones = self.import_weights(template | masks, network)
        return {name: with_zeros[name] == with_ones[name] for name in with_zeros}

    def round_weights(self, network: Network) -> Network:
        """Return a copy of `network` rounded to the source dtypes if any has 16 bits, otherwise `network` itself."""
        if not any(info.dtype in _HALF_PRECISION_DTYPES for info in self.tensors.values()):
            return network
        reimported = self.import_weights(self.export_weights(network), network)
        unmapped = self.find_unmapped_entries(network)
        rounded = copy.deepcopy(network)
        rounded.load_state_dict(
            {
                name: weight.cpu().where(unmapped[name], reimported[name])
                for name, weight in network.state_dict().items()
            }
        )
        return rounded

    def _create_template(self) -> Weights:
        """Return the untied source tensors: the retained ones unchanged, and zeros for the others."""
        return {
            name: self.retained[name]
            if name in self.retained
            else _create_constant(0, info.shape, getattr(torch, info.dtype))
            for name, info in self.tensors.items()
            if info.same_as is None
        }

    def _compute_usage_masks(self, network: Network) -> Weights:
        """Return, by source key, a mask that is 1 for entries that map to a Network entry and 0 elsewhere."""
        return self._map_to_source(
            {name: _create_constant(1, shape) for name, shape in _get_shapes(network.state_dict()).items()}, network
        )

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _map_to_source(self, values: Weights, network: Network) -> Weights:
        """Map `values` from the Network layout to the source layout, as a vector-Jacobian product."""
        template = self._create_template()
        leaves = {
            name: (
                tensor.float().clone() if name in self.retained else _create_constant(0, tensor.shape)
            ).requires_grad_()
            for name, tensor in template.items()
            if tensor.is_floating_point()
        }
        network_weights = self.import_weights(template | leaves, network)
        mapped_names = [name for name in network_weights if network_weights[name].requires_grad]
        gradients = torch.autograd.grad(
            [network_weights[name] for name in mapped_names],
            list(leaves.values()),
            [values[name] for name in mapped_names],
            allow_unused=True,
        )
        return {name: gradient for name, gradient in zip(leaves, gradients, strict=True) if gradient is not None}

    def _build_mismatch_error(self, cause: str) -> InputError:
        return InputError(f"the model's {self.library} source layout does not match its weights ({cause})")


def create_source_layout(state: StateDict, library: str, convert_weights: WeightConverter) -> SourceLayout:
    """Create the layout of `state`. `convert_weights` must already have been called on `state`."""
    tensors = {name: TensorInfo.from_tensor(tensor, state.ties.get(name)) for name, tensor in state.raw_tensors.items()}
    retained = {name: state.raw_tensors[name].clone(memory_format=torch.contiguous_format) for name in state.retained}
    return SourceLayout(library, convert_weights, tensors, retained)


def _create_constant(value: int, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """Return a constant tensor as a broadcast view of one element."""
    return torch.tensor(value, dtype=dtype).expand(tuple(shape))


def _get_shapes(weights: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in weights.items()}
