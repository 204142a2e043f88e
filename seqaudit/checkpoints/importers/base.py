"""The importers' input and output types, and the helpers that map a library's state dict to a Network."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from pydantic import BaseModel, ConfigDict, ValidationError
from torch import Tensor
from torch.overrides import TorchFunctionMode

from seqaudit.checkpoints.settings import SettingsResolver, SettingValues
from seqaudit.checkpoints.torch_file import EXPORT_ADVICE
from seqaudit.core.errors import InputError
from seqaudit.core.formatting import quote_value
from seqaudit.core.validation import describe_errors
from seqaudit.data.lazy_log import LazyLog
from seqaudit.models.architectures import NormSite, Settings
from seqaudit.models.network import Network
from seqaudit.models.recommender import Recommender

Weights = dict[str, Tensor]
# The key prefixes added by DataParallel and torch.compile.
_WRAPPER_PREFIXES = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")
QUERY_NORM: list[NormSite] = ["query", "attention"]
PRE_NORM: list[NormSite] = ["input", "feed_forward_input"]
_PARAMETER_NAMES = ("weight", "bias")
# Published code that has no importer, by the suffix of a distinctive state dict key.
_UNSUPPORTED_SOURCES = {
    "multihead_attention.val_proj.weight": "gSASRec",
    "filterlayer.complex_weight": "FMLP-Rec",
    "filter_layer.sqrt_beta": "BSARec",
    "._uvqk": "Meta's generative-recommenders (HSTU)",
}
_MODIFIED_CODE_ADVICE = f"The file is incomplete, or from other code with similar keys. {EXPORT_ADVICE}"


def strip_wrapper_prefix(name: str) -> str:
    return _WRAPPER_PREFIXES.sub("", name)


class StateDict:
    """A source library's weights. Each must be consumed by `take`: an unused weight implies a wrong import.

    `take` returns floating-point tensors as float32, and all others as int64.
    """

    def __init__(self, raw_tensors: Mapping[str, Tensor]) -> None:
        self._raw_keys = {strip_wrapper_prefix(name): name for name in raw_tensors}
        if len(self._raw_keys) < len(raw_tensors):
            raise InputError("the state dict has duplicate keys, with and without a wrapper prefix")
        self._tensors = {
            strip_wrapper_prefix(name): tensor.float() if tensor.is_floating_point() else tensor.long()
            for name, tensor in raw_tensors.items()
        }
        require_finite(self._tensors)
        self._unconsumed_names = set(self._tensors)
        # Used for export, and keyed as in the file (with any wrapper prefix).
        self.raw_tensors = dict(raw_tensors)
        self.retained: set[str] = set()
        self.ties: dict[str, str] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def find_matches(self, pattern: str) -> list[re.Match[str]]:
        return [match for name in self._tensors if (match := re.fullmatch(pattern, name))]

    def take(self, name: str, dimensions: int | None = None, dtype: torch.dtype = torch.float32) -> Tensor:
        if name not in self._tensors:
            raise InputError(f"the weight {quote_value(name, 120)} is missing. {_MODIFIED_CODE_ADVICE}")
        tensor = self._tensors[name]
        if tensor.dtype != dtype or not tensor.ndim or dimensions not in (None, tensor.ndim):
            raise InputError(
                f"the weight {quote_value(name, 120)} has the wrong type or number of dimensions "
                f"(dtype={tensor.dtype}, ndim={tensor.ndim})"
            )
        self._unconsumed_names.discard(name)
        return tensor

    def retain(self, name: str, dimensions: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Take a tensor that the Network will not store in full, and retain it for export."""
        tensor = self.take(name, dimensions, dtype)
        self.retained.add(self._raw_keys[name])
        return tensor

    def retain_matches(self, pattern: str) -> None:
        """Retain the weights that match `pattern`. They must have no effect on the scores."""
        for match in self.find_matches(pattern):
            self.retain(match[0], self._tensors[match[0]].ndim)

    def restore_tie(self, name: str, original: str) -> None:
        """Like `tie`, for a file that may omit either key. An export then has both."""
        for missing, present in (name, original), (original, name):
            if missing not in self and present in self:
                self._tensors[missing], self._raw_keys[missing] = self._tensors[present], missing
                self.raw_tensors[missing] = self.raw_tensors[self._raw_keys[present]]
        self.tie(name, original)

    def tie(self, name: str, original: str) -> None:
        """Validate and record that `name` and `original` are tied weights."""
        if not torch.equal(self.take(name), self.take(original)):
            raise InputError(
                f"the weight {quote_value(name, 120)} differs from its tied weight {quote_value(original, 120)}"
            )
        self.ties[self._raw_keys[name]] = self._raw_keys[original]

    def count_layers(self, pattern: str) -> int:
        """Return the number of consecutive indices from 0 for which `pattern.format(index)` is a key."""
        return next(index for index in range(len(self._tensors) + 1) if pattern.format(index) not in self)

    def require_all_taken(self) -> None:
        if self._unconsumed_names:
            raise build_unsupported_error(
                f"{len(self._unconsumed_names)} weights that this architecture does not use, such as "
                f"{quote_value(min(self._unconsumed_names), 120)}"
            )


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    saved: dict[Any, Any]  # the whole unpickled object, with Stubs for class instances
    state: StateDict
    resolver: SettingsResolver
    listed_item_count: int | None = None  # the length of the ids file, if one was given


@dataclass(frozen=True)
class ItemIds:
    values: list[str]
    source: str | None = None  # provenance for the report; None if the checkpoint stores the ids
    is_inferred: bool = False  # if True, validation on the log must pass for all ids


@dataclass(frozen=True)
class ImportedModel:
    architecture: str
    item_count: int
    settings: Callable[[SettingValues], Settings]
    # The ids stored in the checkpoint, or a function that derives them when no ids file is given.
    ids: list[str] | Callable[[LazyLog | None], ItemIds]
    # The keyword arguments of `convert_weights`, for the parts of a layout that Settings does not determine.
    arguments: Callable[[SettingValues], dict[str, int]] = lambda _: {}
    assumptions: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ModelCandidates:
    """The setting combinations that are compatible with a checkpoint, and a factory for their models."""

    ids: ItemIds
    settings: list[SettingValues]
    build: Callable[[SettingValues], Recommender]

    @property
    def is_ambiguous(self) -> bool:
        return len(self.settings) > 1


class SavedConfig(BaseModel):
    """Base class for the subset of a source library's saved configuration that an importer reads."""

    model_config = ConfigDict(strict=True, protected_namespaces=())

    @classmethod
    def parse(cls, fields: Mapping[Any, Any]) -> Self:
        try:
            return cls.model_validate({name: value for name, value in fields.items() if isinstance(name, str)})
        except ValidationError as error:
            raise build_unsupported_error(
                f"settings that are not supported ({describe_errors(error.errors())})"
            ) from None


def create_one_based_ids(item_count: int) -> Callable[[LazyLog | None], ItemIds]:
    return lambda _: ItemIds([str(index) for index in range(1, item_count + 1)], "an item's id is its index")


def build_unsupported_error(feature: str) -> InputError:
    return InputError(f"the checkpoint has {feature}, so seqaudit's scores would be wrong. {EXPORT_ADVICE}")


def build_unrecognized_error(names: Sequence[str]) -> InputError:
    """Return the error for a checkpoint whose tensors, called `names`, match no importer."""
    if not names:
        return InputError("the file was written by torch.save, but has no state dict. Save module.state_dict()")
    sources = (source for suffix, source in _UNSUPPORTED_SOURCES.items() if any(n.endswith(suffix) for n in names))
    examples = ", ".join(quote_value(name, 80) for name in names[:3])
    return InputError(
        f"the file is a state dict from {next(sources, 'code')} that seqaudit has no importer for "
        f"({len(names):,} tensors, such as {examples}). {EXPORT_ADVICE}"
    )


def require_finite(tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        # amin and amax propagate NaN and infinity without allocating a mask.
        if (
            tensor.is_floating_point()
            and tensor.numel()
            and not (tensor.amin().isfinite() and tensor.amax().isfinite())
        ):
            raise InputError(f"the weight {quote_value(name, 120)} holds NaN or infinite values")


class _SkipInitialization(TorchFunctionMode):
    """Skips the functions of `torch.nn.init`. On the meta device they import SymPy, which takes half a second."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_initializer = getattr(func, "__module__", None) == torch.nn.init.__name__
        return kwargs["tensor"] if is_initializer else func(*args, **kwargs or {})


def build_network(settings: Settings, weights: Mapping[str, Tensor], item_count: int) -> Network:
    """Build a Network from `weights`. The token table, which can dominate memory, is shared; the rest is copied."""
    if item_count < 2:
        raise InputError(f"the checkpoint has fewer than 2 items ({item_count=})")
    # The meta device allocates no memory, however large the sizes in `settings` are.
    with torch.device("meta"), _SkipInitialization():
        network = Network(settings, item_count)
    expected = {name: tuple(tensor.shape) for name, tensor in network.state_dict().items()}
    actual = {name: tuple(tensor.shape) for name, tensor in weights.items()}
    for name in sorted(expected.keys() | actual.keys()):
        if name not in actual:
            raise InputError(f"the weight for {quote_value(name, 120)} is missing. {_MODIFIED_CODE_ADVICE}")
        if expected.get(name) != actual[name]:
            raise InputError(
                f"the weight {quote_value(name, 120)} has shape {actual.get(name)}, "
                f"but the model's settings need {expected.get(name)}. {_MODIFIED_CODE_ADVICE}"
            )
    # Cloned so that no parameter shares storage with another, or with a memory-mapped file.
    copies = {
        name: weight.clone(memory_format=torch.contiguous_format)
        for name, weight in weights.items()
        if name != "tokens"
    }
    network.load_state_dict(copies | {"tokens": weights["tokens"].contiguous()}, assign=True)
    return network


@dataclass(frozen=True)
class BlockKeys:
    """The state dict keys of a transformer's blocks. Each starts with `prefix`, and `{}` is the block index."""

    prefix: str
    layers: Mapping[str, str]  # Network layer name -> source layer name
    # The names of the query, key and value layers, or of a MultiheadAttention that packs all three.
    attention: tuple[str, str, str] | str

    def count_blocks(self, state: StateDict) -> int:
        return state.count_layers(f"{self.prefix}{self.layers['expand']}.weight")

    def get_feed_forward_width(self, state: StateDict) -> int:
        return len(state.take(f"{self.prefix}{self.layers['expand']}.weight".format(0)))

    def get_layer_names(self, index: int) -> dict[str, str]:
        return {
            f"encoder.blocks.{index}.{network_name}": (self.prefix + source_name).format(index)
            for network_name, source_name in self.layers.items()
        }

    def take(self, state: StateDict) -> Weights:
        weights: Weights = {}
        for index in range(self.count_blocks(state)):
            block_prefix = f"encoder.blocks.{index}."
            weights |= take_layers(state, self.get_layer_names(index))
            first_layer = f"{self.prefix}{self.attention[0]}".format(index)
            is_packed = isinstance(self.attention, str)
            for parameter in _PARAMETER_NAMES if is_packed else _list_parameters(state, first_layer):
                query, key, value = self.take_projections(state, index, parameter)
                weights |= {
                    f"{block_prefix}query.{parameter}": query,
                    f"{block_prefix}value_key.{parameter}": torch.cat([value, key]),
                }
        return weights

    def take_projections(self, state: StateDict, index: int, parameter: str) -> Sequence[Tensor]:
        if isinstance(self.attention, str):
            return state.take(f"{self.prefix}{self.attention}.in_proj_{parameter}".format(index)).tensor_split(3)
        return [state.take(f"{self.prefix}{name}.{parameter}".format(index)) for name in self.attention]


def map_norm_layers(sites: Sequence[NormSite], first: str, second: str) -> dict[str, str]:
    return {f"{sites[0]}_norm": first, f"{sites[1]}_norm": second}


def build_listed_block_keys(prefix: str, norms: Sequence[NormSite]) -> BlockKeys:
    """Return the keys of the layout used by pmixer and RePlay, which has one ModuleList per layer type."""
    layers = {
        **map_norm_layers(norms, "attention_layernorms.{}", "forward_layernorms.{}"),
        "projection": "attention_layers.{}.out_proj",
        "expand": "forward_layers.{}.conv1",
        "contract": "forward_layers.{}.conv2",
    }
    return BlockKeys(prefix, layers, "attention_layers.{}")


def _list_parameters(state: StateDict, layer: str) -> Sequence[str]:
    """A missing bias is not an error here. `build_network` rejects it if the settings require one."""
    return _PARAMETER_NAMES if f"{layer}.bias" in state else ("weight",)


def take_layers(state: StateDict, names: Mapping[str, str]) -> Weights:
    """Take each layer's weight and any bias. Convolutions with kernel size 1 are converted to linear layers."""
    weights = {
        f"{network_name}.{parameter}": state.take(f"{source_name}.{parameter}")
        for network_name, source_name in names.items()
        for parameter in _list_parameters(state, source_name)
    }
    return {name: tensor.squeeze(2) if tensor.ndim == 3 else tensor for name, tensor in weights.items()}


def take_gru(state: StateDict, name: str, layer_count: int, has_bias: bool) -> Weights:
    return {
        f"encoder.layers.{index}.{network_name}.{parameter}": state.take(f"{name}.{parameter}_{source_suffix}_l{index}")
        for index in range(layer_count)
        for network_name, source_suffix in (("from_input", "ih"), ("from_state", "hh"))
        for parameter in _PARAMETER_NAMES[: 1 + has_bias]
    }


def build_token_table(table: Tensor, items: slice, padding: int | None, mask: int | None = None) -> Tensor:
    """Return rows of `table` in Network order: `items`, `mask`, `padding`. An index of None gives a zero row."""
    special_rows = [torch.zeros_like(table[0]) if row is None else table[row] for row in (mask, padding)]
    return torch.cat([table[items], torch.stack(special_rows)])


def convert_padding_first_table(table: Tensor, has_mask: bool) -> Tensor:
    """Convert a table whose rows are padding, the items and, if `has_mask`, the mask token."""
    return build_token_table(table, slice(1, len(table) - has_mask), 0, -1 if has_mask else None)


def prepend_padding_row(positions: Tensor) -> Tensor:
    """Prepend a zero row, because Network reserves position 0 for padding."""
    return F.pad(positions, (0, 0, 1, 0))
