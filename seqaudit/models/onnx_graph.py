"""An ONNX graph, validated before the runtime loads it: no external data, standard operators and bounded FLOPs."""

import math
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from seqaudit.core.errors import InputError
from seqaudit.core.formatting import quote_value

try:
    import onnx
    import onnxruntime
except ImportError:
    raise InputError(
        "reading ONNX requires seqaudit's optional extra `onnx`: pip install onnx onnxruntime"
        if sys.version_info < (3, 15)
        else "reading ONNX requires onnxruntime, which has no build for Python 3.15: "
        "install seqaudit with its optional extra `onnx` on Python 3.14"
    ) from None

MAX_MEMORY = 8 << 30

_INDEX_TYPES = {onnx.TensorProto.INT64: np.int64, onnx.TensorProto.INT32: np.int32}
# float32 would round an epoch time to 128 seconds.
_TIME_TYPES = {onnx.TensorProto.INT64: np.int64, onnx.TensorProto.DOUBLE: np.float64}
_TIME_INPUT_RANKS = {"timestamps": 2, "query_timestamps": 1}
# The output of these operators holds values of the given inputs, unchanged.
_VALUE_PRESERVING_INPUTS = {
    **dict.fromkeys(
        ("Cast", "Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"), slice(1)
    ),
    **dict.fromkeys(("Gather", "GatherElements", "GatherND", "Pad", "Slice"), slice(1)),
    **dict.fromkeys(("ScatterElements", "ScatterND"), slice(0, 3, 2)),
    "Concat": slice(None),
    "Where": slice(1, None),
}
_LOOP_OPERATORS = {"Loop", "Scan", "SequenceMap"}
_RANDOM_OPERATORS = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}
_MATMUL_OPERATORS = {"MatMul", "MatMulInteger", "QLinearMatMul", "Gemm", "Einsum"}
# These use each input element at most once per position.
_SEQUENCE_OPERATORS = {"Attention", "Conv", "ConvInteger", "ConvTranspose", "QLinearConv", "DFT", "GRU", "LSTM", "RNN"}
_FLOPS_PER_VALUE = 10


class OnnxGraph:
    def __init__(self, data: bytes) -> None:
        self.data = data
        try:
            self._model = onnx.load_model_from_string(data)
        except Exception:  # protobuf's own errors
            raise InputError("it is not a checkpoint, or is a truncated or damaged ONNX file") from None
        _check_contents(self._model)
        self._tables = {tensor.name: tensor for tensor in self._model.graph.initializer}
        inputs = [value for value in self._model.graph.input if value.name not in self._tables]
        self._inputs = [value for value in inputs if value.name not in _TIME_INPUT_RANKS]
        self._time_types = {value.name: _get_time_type(value) for value in inputs if value.name in _TIME_INPUT_RANKS}
        _check_interface(self._inputs, self._model.graph.output)
        self.takes_lengths, self.takes_timestamps = len(self._inputs) == 2, bool(self._time_types)
        self.max_len = self._inputs[0].type.tensor_type.shape.dim[1].dim_value or None
        self._session = _create_session(data, optimize=True)
        self._flops: dict[int, float] = {}  # by input length

    def run(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        """`inputs` are the ids, the lengths if `takes_lengths`, and both timestamp arrays if `takes_timestamps`."""
        return self._run_session(self._session, inputs)[0]

    def find_input_tables(self) -> dict[str, int]:
        """Return the row count of each matrix that a Gather node indexes with the input ids, by its name."""
        id_tensors, sizes = {self._inputs[0].name}, {}
        for node in self._model.graph.node:  # in topological order
            if node.op_type == "Gather" and node.input[1] in id_tensors and node.input[0] in self._tables:
                if len(dimensions := self._tables[node.input[0]].dims) == 2:
                    sizes[node.input[0]] = dimensions[0]
            elif id_tensors.intersection(node.input[_VALUE_PRESERVING_INPUTS.get(node.op_type, slice(0))]):
                id_tensors.update(node.output)
        return sizes

    def read_table(self, name: str) -> torch.Tensor:
        if name not in self._tables or len(self._tables[name].dims) != 2:
            matrices = sorted(
                (tensor for tensor in self._tables.values() if len(tensor.dims) == 2),
                key=lambda tensor: -max(tensor.dims),
            )
            largest_names = ", ".join(quote_value(tensor.name) for tensor in matrices[:3])
            raise InputError(f"it has no table named {quote_value(name)}; its largest are {largest_names}")
        try:
            return torch.from_numpy(onnx.numpy_helper.to_array(self._tables[name]).astype(np.float32))
        except (ValueError, TypeError, KeyError):
            raise InputError(f"its table {quote_value(name)} is damaged") from None

    def estimate_flops(self, inputs: Sequence[np.ndarray]) -> float:
        """Return an upper bound on the FLOPs for one row, from the tensor sizes in a run on `inputs`."""
        # Cached because counting opens a second session, and this is called for every candidate signature.
        if (input_length := inputs[0].shape[1]) not in self._flops:
            self._flops[input_length] = self._count_flops(inputs)
        return self._flops[input_length]

    def _count_flops(self, inputs: Sequence[np.ndarray]) -> float:
        instrumented = onnx.ModelProto()
        instrumented.CopyFrom(self._model)
        names = [name for node in instrumented.graph.node for name in node.output if name]
        del instrumented.graph.output[:]
        instrumented.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        values = self._run_session(_create_session(instrumented.SerializeToString(), optimize=False), inputs)
        sizes = {name: math.prod(tensor.dims) for name, tensor in self._tables.items()}
        sizes |= {name: getattr(value, "size", 1) for name, value in zip(names, values, strict=True)}
        total = 0.0
        for node in instrumented.graph.node:
            input_sizes = [sizes.get(name, 1) for name in node.input]
            output_size = sum(sizes.get(name, 0) for name in node.output)
            if node.op_type in _MATMUL_OPERATORS:
                # Exact for two matrices, and a bound for any other product.
                total += 2 * math.sqrt(math.prod(sorted(input_sizes)[-2:]) * output_size)
            elif node.op_type in _SEQUENCE_OPERATORS:
                total += 2 * inputs[0].shape[1] * sum(input_sizes)
            # Nodes that depend only on initializers are constant-folded when the graph is loaded.
            if node.op_type != "Constant" and not all(name in self._tables for name in node.input):
                total += _FLOPS_PER_VALUE * output_size
        return total

    def _run_session(self, session: Any, inputs: Sequence[np.ndarray]) -> list[Any]:
        feed: dict[str, np.ndarray] = {
            value.name: array.astype(_INDEX_TYPES[value.type.tensor_type.elem_type])
            for value, array in zip(self._inputs, inputs, strict=False)
        }
        times = dict(zip(_TIME_INPUT_RANKS, inputs[len(self._inputs) :], strict=False))
        feed |= {name: times[name].astype(dtype) for name, dtype in self._time_types.items()}
        try:
            return session.run(None, feed)
        except Exception as error:  # The runtime's errors share no other base class.
            raise InputError(
                f"the ONNX graph fails on its input ({quote_value(error, 300)}). Check the ids, max_len, "
                "first_item and padding_index, and that it accepts any number of rows and "
                f"needs under {MAX_MEMORY >> 30} GiB"
            ) from None


@cache
def _register_limited_allocator() -> None:
    """Limit allocations to MAX_MEMORY, because a graph of a few bytes can request a tensor of any size."""
    arena, default = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, onnxruntime.OrtMemType.DEFAULT
    onnxruntime.create_and_register_allocator(
        onnxruntime.OrtMemoryInfo("Cpu", arena, 0, default), onnxruntime.OrtArenaCfg({"max_mem": MAX_MEMORY})
    )


def _create_session(data: bytes, optimize: bool) -> Any:
    _register_limited_allocator()
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.log_severity_level = 4
    options.intra_op_num_threads = torch.get_num_threads()
    # Spinning threads would compete with torch for the cores between calls.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.load_model_format", "ONNX")
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        return onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"], enable_fallback=False)
    except Exception as error:
        raise InputError(f"onnxruntime cannot load it ({quote_value(error, 300)})") from None


def _check_contents(model: Any) -> None:
    for message in _walk_messages(model):
        if isinstance(message, onnx.TensorProto) and (
            message.data_location != message.DEFAULT or message.external_data
        ):
            raise InputError("its weights are stored in another file. Export it again with external_data=False")
        if isinstance(message, onnx.NodeProto):
            if message.domain not in ("", "ai.onnx"):
                name = quote_value(f"{message.domain}.{message.op_type}")
                raise InputError(f"it uses the custom operator {name}. Export it with standard operators only")
            if message.op_type in _RANDOM_OPERATORS:
                raise InputError("it draws random numbers. Call eval() on the module before exporting it")
            nested_operators = {node.op_type for node in _walk_messages(message) if isinstance(node, onnx.NodeProto)}
            if message.op_type in _LOOP_OPERATORS or nested_operators & (_MATMUL_OPERATORS | _SEQUENCE_OPERATORS):
                raise InputError(
                    f"it has control flow ({quote_value(message.op_type)}). Export it for a fixed input length"
                )
    if model.functions:
        raise InputError("it defines local functions. Inline them with onnx.inliner.inline_local_functions")


def _walk_messages(message: Any) -> Iterator[Any]:
    """Yield every nested protobuf message. Tensors and nodes also occur in attributes, subgraphs and functions."""
    for field in message.DESCRIPTOR.fields:
        if field.message_type is not None:
            value = getattr(message, field.name)
            is_single = hasattr(value, "DESCRIPTOR")
            for child in ([value] if message.HasField(field.name) else []) if is_single else value:
                yield child
                yield from _walk_messages(child)


def _get_time_type(value: Any) -> type[np.generic]:
    tensor, rank = value.type.tensor_type, _TIME_INPUT_RANKS[value.name]
    if tensor.elem_type not in _TIME_TYPES or len(tensor.shape.dim) != rank:
        raise InputError(f"its input {value.name} must be an int64 or float64 tensor of rank {rank}")
    return _TIME_TYPES[tensor.elem_type]


def _check_interface(inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    types = [value.type.tensor_type for value in inputs]
    ranks = [len(tensor.shape.dim) for tensor in types]
    if ranks not in ([2], [2, 1]) or len(outputs) != 1 or any(tensor.elem_type not in _INDEX_TYPES for tensor in types):
        raise InputError(
            "an ONNX model must take integer ids [rows, positions], optionally followed by lengths [rows], and return "
            "only scores [rows, items]. Other inputs must be named timestamps [rows, positions] or query_timestamps "
            "[rows]. Wrap the module so that it does, and export it again"
        )
    if types[0].shape.dim[0].dim_value:
        raise InputError(
            "it requires a fixed number of rows. Export it again with dynamic_shapes=({0: 'rows'},) * len(inputs)"
        )
