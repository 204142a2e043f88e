"""Exports a model's weights as its source library's state dict, so that the library can serve the model."""

from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from seqaudit.checkpoints.detection import IMPORTERS
from seqaudit.checkpoints.importers import paper
from seqaudit.checkpoints.importers.base import Weights, require_finite
from seqaudit.checkpoints.side_files import write_ids
from seqaudit.checkpoints.source_layout import SourceLayout, TensorInfo
from seqaudit.core.errors import InputError
from seqaudit.core.files import replace_atomically
from seqaudit.models.architectures import PAPER_ARCHITECTURES, Settings, build_preset_settings
from seqaudit.models.network import Network
from seqaudit.models.network_recommender import NetworkRecommender

IDS_SUFFIX = ".items.txt"

_NATIVE_SOURCE = "seqaudit"
# The settings that are arguments of build_preset_settings.
_PAPER_ARGUMENTS = {"width", "max_len", "layers", "heads", "local_heads", "kernel"}
# Subtracting a constant from a weight and adding it back introduces rounding error.
_ROUND_TRIP_TOLERANCE = 1e-5
_COMPARISON_CHUNK_SIZE = 1024  # in rows; torch.isclose allocates several temporary copies


def get_frozen_masks(model: NetworkRecommender) -> dict[str, Tensor]:
    """Return, by parameter name, a broadcastable mask of the entries that training must not update."""
    network, layout = model.network, _get_source_layout(model)
    if layout is None:
        return {}
    masks = layout.find_unmapped_entries(network)
    # The source libraries never train the padding rows, even when they store them.
    masks["tokens"][network.padding_token] = True
    if not network.mask_length:
        masks["tokens"][network.mask_token] = True
    if "encoder.positions" in masks:
        masks["encoder.positions"][0] = True
    return {name: _compress_row_mask(mask).to(model.device) for name, mask in masks.items() if mask.any()}


def get_export_error(model: NetworkRecommender) -> str | None:
    """Return the reason why `write_library_weights` cannot export `model`, or None if it can."""
    if _get_source_layout(model) is not None:
        return None
    if (source := model.summary.source) in [importer.SOURCE for importer in IMPORTERS]:
        return (
            f"the weights cannot be written back for {source}, because an older seqaudit converted this model and did "
            f"not record that library's layout. Start again from the checkpoint that {source} saved"
        )
    return "the weights cannot be written for another library, because none that seqaudit knows builds this model"


def write_library_weights(model: NetworkRecommender, path: Path) -> list[Path]:
    """Write the source library's state dict to `path`, and return the paths of the files written.

    A model trained by seqaudit also gets an item ids file. Nothing is written if `model` has no source layout.
    """
    layout = _get_source_layout(model)
    if layout is None:
        return []
    require_finite(model.network.state_dict())
    source_weights = layout.export_weights(model.network)
    _validate_round_trip(model.network, layout.import_weights(source_weights, model.network), layout.library)
    written_paths = [path]
    with replace_atomically(path) as temporary_path:
        with temporary_path.open("wb") as file:
            torch.save(source_weights, file)
        if model.source_layout is None:
            written_paths.append(path.with_name(path.stem + IDS_SUFFIX))
            write_ids(model.items.ids, written_paths[-1])
    return written_paths


def _get_source_layout(model: NetworkRecommender) -> SourceLayout | None:
    """Return the model's layout. A model trained by seqaudit with a paper preset uses the paper's layout."""
    if isinstance(model.source_layout, SourceLayout):
        return model.source_layout
    if model.summary.source != _NATIVE_SOURCE or not _matches_paper_preset(model.network.settings):
        return None
    tensors = {name: TensorInfo(shape=list(shape)) for name, shape in paper.get_tensor_shapes(model.network).items()}
    return SourceLayout(paper.SOURCE, paper.convert_weights, tensors, {})


def _matches_paper_preset(settings: Settings) -> bool:
    arguments = settings.model_dump(include=_PAPER_ARGUMENTS)
    for architecture in PAPER_ARCHITECTURES:
        with suppress(InputError):
            if settings == build_preset_settings(architecture, **arguments):
                return True
    return False


def _compress_row_mask(mask: Tensor) -> Tensor:
    """Reduce `mask` to one column if every row is uniform, to save memory for a large item table."""
    return mask[:, :1].clone() if mask.ndim == 2 and torch.equal(mask.all(1), mask.any(1)) else mask


def _validate_round_trip(network: Network, reimported: Weights, library: str) -> None:
    """Raise InputError unless `reimported` equals the weights of `network` within _ROUND_TRIP_TOLERANCE."""
    for name, weight in network.state_dict().items():
        chunk_pairs = zip(
            weight.cpu().split(_COMPARISON_CHUNK_SIZE), reimported[name].split(_COMPARISON_CHUNK_SIZE), strict=True
        )
        is_close = torch.cat(
            [torch.isclose(*pair, rtol=_ROUND_TRIP_TOLERANCE, atol=_ROUND_TRIP_TOLERANCE) for pair in chunk_pairs]
        )
        if name == "tokens" and not network.mask_length:
            is_close[network.mask_token] = True  # unused, because the model has no mask token in its input
        if not is_close.all():
            raise InputError(
                f"the weights cannot be written for {library}: it has no way to hold {int((~is_close).sum()):,} "
                f"values of {name}, so its model would differ from this one"
            )
