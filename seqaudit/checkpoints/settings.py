"""Resolves the model settings that the weights do not determine, and tracks the source of each value."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, Literal

from pydantic import AliasChoices, Field

from seqaudit.core.errors import InputError
from seqaudit.core.formatting import quote_value
from seqaudit.core.validation import Id, Spec
from seqaudit.models.architectures import MAX_WINDOW, Activation
from seqaudit.models.signature import Index, PaddingSide

USER_SOURCE, CHECKPOINT_SOURCE, LIBRARY_SOURCE = "the caller", "the checkpoint", "the source library's code"

SettingValues = Mapping[str, Any]


class SettingOverrides(Spec):
    """The keys accepted by `--set`. The aliases are the source libraries' parameter names."""

    heads: int | None = Field(
        None, ge=1, validation_alias=AliasChoices("heads", "num_heads", "n_heads"), description="the attention heads"
    )
    max_len: int | None = Field(
        None,
        ge=1,
        le=MAX_WINDOW,
        validation_alias=AliasChoices("max_len", "maxlen"),
        description="the number of positions in the model's input",
    )
    activation: Activation | None = Field(None, description="the activation of the feed-forward layers")
    variant: Literal["original", "query_norm", "post_norm", "pre_norm"] | None = Field(
        None, description="pmixer: the version of the code"
    )
    first_item: Index | None = Field(None, description="Hugging Face and ONNX: the token id of the first item")
    mask_index: Index | None = Field(None, description="Hugging Face BERT: the token id of the mask")
    start_index: Index | None = Field(None, description="Hugging Face: the id of a token that starts every input")
    padding: PaddingSide | None = Field(None, description="Hugging Face and ONNX: the side on which input is padded")
    padding_index: Index | None = Field(None, description="ONNX: the token id of the padding")
    embedding: str | None = Field(None, description="ONNX: the name of the item table for similarity, or cooccurrence")
    state_dict: Id | None = Field(None, description="the key of the state dict to use, in a file that has several")


class SettingsResolver:
    def __init__(self, overrides: Mapping[str, Any]) -> None:
        valid_names = (*SettingOverrides.model_fields, "num_heads", "n_heads", "maxlen")
        if unknown_names := [name for name in overrides if name not in valid_names]:
            raise InputError(
                f"{quote_value(unknown_names[0])} is not a setting: "
                f"choose from {', '.join(SettingOverrides.model_fields)}"
            )
        self._resolved = {
            name: (value, USER_SOURCE) for name, value in SettingOverrides.parse(overrides) if value is not None
        }
        self._unused = set(self._resolved)
        self._unresolved: dict[str, Sequence[Any]] = {}
        self._hints: dict[str, str] = {}

    def get(self, name: str) -> Any:
        self._unused.discard(name)
        return self._resolved[name][0] if name in self._resolved else None

    def record(self, name: str, value: Any, source: str = CHECKPOINT_SOURCE) -> None:
        """Record `value` for `name`. Raise InputError if another source gave a different value."""
        if self.get(name) not in (None, value):
            other_value, other_source = self._resolved[name]
            raise InputError(
                f"{name} is {other_value} according to {other_source}, but {value} according to {source}. "
                "Remove whichever does not belong to this checkpoint"
            )
        if name not in self._resolved or source == CHECKPOINT_SOURCE:
            self._resolved[name] = value, source

    def set_default(self, name: str, value: Any, source: str) -> None:
        if self.get(name) is None and name not in self._unresolved:
            self._resolved[name] = value, source

    def require_one_of(self, name: str, options: Sequence[Any], hint: str) -> None:
        """Restrict `name` to `options`. If it has no value, mark it unresolved, with `hint` for error messages."""
        if (value := self.get(name)) is None:
            self._unresolved[name], self._hints[name] = options, hint
        elif value not in options:
            raise InputError(
                f"{name} is {value} according to {self._resolved[name][1]}, but this checkpoint supports only "
                f"{', '.join(map(str, options))}"
            )

    def require_all_used(self) -> None:
        if self._unused:
            raise InputError(f"the setting {min(self._unused)} does not apply to this model: omit it")

    def list_combinations(self) -> list[SettingValues]:
        resolved_values = {name: value for name, (value, _) in self._resolved.items()}
        return [
            resolved_values | dict(zip(self._unresolved, values, strict=True))
            for values in product(*self._unresolved.values())
        ]

    def describe_unresolved(self, candidates: Sequence[SettingValues]) -> str:
        """Describe the settings in which `candidates` differ, and the `--set` flags that resolve them."""
        differing = self._find_differing_settings(candidates)
        flags = " ".join(f"--set {name}={'|'.join(map(str, options))}" for name, options in differing.items())
        hints = "; ".join(f"{name} is {self._hints[name]}" for name in differing)
        return f"{' and '.join(differing)}. Pass {flags}, where {hints}"

    def list_assumptions(self) -> list[str]:
        assumed = {name: pair for name, pair in self._resolved.items() if pair[1] != CHECKPOINT_SOURCE}
        return [f"{name} = {value}, according to {source}" for name, (value, source) in assumed.items()]

    def describe_inferred(self, best: SettingValues, candidates: Sequence[SettingValues]) -> list[str]:
        """Return one assumption per unresolved setting, with the reason for its value in `best`."""
        differing = self._find_differing_settings(candidates)
        return [
            f"{name} = {best[name]}, "
            + ("which clearly predicts the log best" if name in differing else "the only one that fits")
            for name in self._unresolved
        ]

    def _find_differing_settings(self, candidates: Sequence[SettingValues]) -> dict[str, list[Any]]:
        values = {name: sorted({candidate[name] for candidate in candidates}) for name in self._unresolved}
        return {name: options for name, options in values.items() if len(options) > 1}


def list_head_counts(width: int) -> list[int]:
    return [heads for heads in range(1, min(width, 4096) + 1) if width % heads == 0]
