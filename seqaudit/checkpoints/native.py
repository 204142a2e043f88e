"""The native checkpoint format: one safetensors file, with the settings and item ids as JSON metadata."""

import json
import math
from pathlib import Path
from typing import Annotated, Literal

import safetensors
import safetensors.torch
import torch
from pydantic import BaseModel, Field, ValidationError

from seqaudit.checkpoints.detection import IMPORTERS, convert_safetensors_errors
from seqaudit.checkpoints.importers import huggingface, s3rec
from seqaudit.checkpoints.importers.base import Weights, build_network, require_finite
from seqaudit.checkpoints.source_layout import SourceLayout, TensorInfo
from seqaudit.core.errors import InputError
from seqaudit.core.files import is_safetensors, replace_atomically
from seqaudit.core.records import ModelSummary
from seqaudit.core.validation import MAX_ID_LENGTH, describe_errors
from seqaudit.models.architectures import Settings
from seqaudit.models.black_box import OnnxRecommender
from seqaudit.models.item_map import ItemMap
from seqaudit.models.network import Network
from seqaudit.models.network_recommender import NetworkRecommender
from seqaudit.models.recommender import Recommender
from seqaudit.models.signature import Index, Signature

_METADATA_KEY = "seqaudit"
_RETAINED_PREFIX = "library/"  # key prefix of the tensors in SourceLayout.retained
_FORMAT_3_LIBRARIES = (huggingface.SOURCE, s3rec.SOURCE)


class LibraryLayout(BaseModel):
    library: str
    tensors: dict[str, TensorInfo]
    arguments: dict[str, Index] = {}  # since format 3


class Header(BaseModel):
    format: Literal[1, 2, 3]
    # With a Signature, the tensors are "graph" (the ONNX file's bytes) and "embeddings" (the similarity vectors).
    settings: Settings | Signature
    summary: ModelSummary
    ids: list[Annotated[str, Field(min_length=1, max_length=MAX_ID_LENGTH)]]
    origin: LibraryLayout | None = None  # since format 2


def is_native(path: Path) -> bool:
    """Return True if `path` is a safetensors file with seqaudit's metadata."""
    if not is_safetensors(path):
        return False
    with convert_safetensors_errors(), safetensors.safe_open(path, "pt") as file:
        return _METADATA_KEY in (file.metadata() or {})


def write_native(model: Recommender, path: Path) -> None:
    """Write `model` in the oldest format that can store it, so that older releases read it if they can."""
    settings: Settings | Signature
    layout = None
    if isinstance(model, NetworkRecommender):
        settings, tensors = model.network.settings, model.network.state_dict()
        if isinstance(source_layout := model.source_layout, SourceLayout):
            layout = LibraryLayout(
                library=source_layout.library,
                tensors=dict(source_layout.tensors),
                arguments=dict(source_layout.arguments),
            )
            tensors |= {_RETAINED_PREFIX + name: tensor for name, tensor in source_layout.retained.items()}
    elif isinstance(model, OnnxRecommender):
        graph = torch.frombuffer(bytearray(model.graph.data), dtype=torch.uint8)
        settings, tensors = model.signature, {"graph": graph, "embeddings": model.embeddings.contiguous()}
    else:
        raise InputError(
            "a model from from_module or from_function cannot be saved, because it requires code: export it to ONNX"
        )
    file_format = 3 if layout and layout.library in _FORMAT_3_LIBRARIES else settings.file_format
    header = Header(
        format=file_format, settings=settings, summary=model.summary, ids=list(model.items.ids), origin=layout
    )
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(safetensors.torch.save(tensors, {_METADATA_KEY: json.dumps(header.model_dump())}))


def read_native(path: Path, device: torch.device) -> Recommender:
    header, tensors = _read_header_and_tensors(path)
    items, settings = ItemMap(header.ids), header.settings
    retained = {
        name.removeprefix(_RETAINED_PREFIX): tensors.pop(name).clone()
        for name in list(tensors)
        if name.startswith(_RETAINED_PREFIX)
    }
    graph = tensors.pop("graph", None) if isinstance(settings, Signature) else None
    if any(tensor.dtype != torch.float32 for tensor in tensors.values()):
        raise InputError("the file is damaged: a weight's dtype is not float32")
    require_finite(tensors)
    model: Recommender
    if not isinstance(settings, Signature):
        # Copied, because the file is memory-mapped and may be replaced while the model is in use.
        tensors |= {"tokens": tensors["tokens"].clone()} if "tokens" in tensors else {}
        network = build_network(settings, tensors, len(items))
        source_layout = _restore_source_layout(header.origin, retained, network) if header.origin else None
        model, window = NetworkRecommender(network.to(device), items, header.summary, source_layout), network.window
    elif graph is not None and graph.dtype == torch.uint8 and list(tensors) == ["embeddings"]:
        from seqaudit.models.onnx_graph import OnnxGraph

        embeddings, window = tensors["embeddings"].to(device, copy=True), settings.max_len
        summary = header.summary.model_copy(update={"window": window})
        model = OnnxRecommender(OnnxGraph(graph.numpy().tobytes()), items, summary, embeddings, settings)
    else:
        raise InputError("the file is damaged: an ONNX model requires exactly the tensors 'graph' and 'embeddings'")
    if (header.summary.items, header.summary.window) != (len(items), window):
        raise InputError(
            f"the file is damaged: its summary has items={header.summary.items} and window={header.summary.window}, "
            f"but the model has items={len(items)} and window={window}"
        )
    return model


def _restore_source_layout(layout: LibraryLayout, retained: Weights, network: Network) -> SourceLayout:
    """Validate only the fields that bound the time and memory of an export. An audit never reads the layout."""
    importer = next((importer for importer in IMPORTERS if layout.library == importer.SOURCE), None)
    untied = {name: info for name, info in layout.tensors.items() if info.same_as is None}
    declared_element_count = sum(math.prod(info.shape) for name, info in untied.items() if name not in retained)
    if not (
        importer
        and all(info.same_as is None or info.same_as in untied for info in layout.tensors.values())
        and all(name in untied and untied[name] == TensorInfo.from_tensor(tensor) for name, tensor in retained.items())
        and declared_element_count <= sum(weight.numel() for weight in network.parameters())
    ):
        raise InputError("the file is damaged: the source layout in its header does not match its weights")
    require_finite(retained)
    return SourceLayout(layout.library, importer.convert_weights, layout.tensors, retained, layout.arguments)


def _read_header_and_tensors(path: Path) -> tuple[Header, Weights]:
    try:
        with convert_safetensors_errors(), safetensors.safe_open(path, "pt") as file:
            header = Header.model_validate_json(file.metadata()[_METADATA_KEY])
            return header, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except ValidationError as error:
        raise InputError(
            f"the header is damaged, or from a newer seqaudit ({describe_errors(error.errors())})"
        ) from None
