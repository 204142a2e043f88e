"""An unpickler that imports and calls nothing: every global in the pickle resolves to an inert Stub class."""

import io
import pickle
import pickletools
from dataclasses import dataclass
from typing import Any, BinaryIO, ClassVar

from seqaudit.core.errors import InputError
from seqaudit.core.formatting import quote_value

MAX_VALUE_COUNT = 30_000_000
MAX_GLOBAL_COUNT = 2000
MAX_TUPLE_SIZE = 5000  # elements, including those of nested tuples

# No global is ever executed. These are rejected because a legitimate checkpoint never references them.
_UNSAFE_MODULES = {
    *("os", "posix", "nt", "sys", "subprocess", "socket", "shutil", "runpy", "importlib", "pty", "ctypes"),
    *("marshal", "pickle", "_pickle", "code", "webbrowser", "urllib", "http", "requests", "pip"),
}
_UNSAFE_BUILTINS = {"eval", "exec", "compile", "open", "__import__", "apply", "execfile", "breakpoint"}


class Stub:
    """A placeholder for an unpickled object: its class name, constructor arguments, state and contents."""

    name: ClassVar[str]
    args: tuple[Any, ...]
    state: Any
    entries: dict[Any, Any]
    elements: list[Any]

    def __new__(cls, *args: Any, **_: Any) -> "Stub":
        stub = super().__new__(cls)
        stub.args, stub.state, stub.entries, stub.elements = args, None, {}, []
        return stub

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def extend(self, values: list[Any]) -> None:
        self.elements.extend(values)


@dataclass(frozen=True, eq=False)
class PersistentReference:
    """A reference to data that is stored outside the pickle."""

    reference: Any


class _InertUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, references: list[Any]) -> None:
        super().__init__(io.BytesIO(data), encoding="latin1")
        self._references = references
        self._classes: dict[str, type] = {}

    def find_class(self, module: str, name: str) -> type:
        qualified_name, is_builtin = f"{module}.{name}", module in ("builtins", "__builtin__")
        if module.partition(".")[0] in _UNSAFE_MODULES or (is_builtin and name in _UNSAFE_BUILTINS):
            raise InputError(
                f"the pickle references the unsafe global {quote_value(qualified_name)}; no code was executed"
            )
        if qualified_name not in self._classes:
            _require_within_limit("global count", len(self._classes), MAX_GLOBAL_COUNT)
            self._classes[qualified_name] = type("Stub", (Stub,), {"name": qualified_name})
        return self._classes[qualified_name]

    def persistent_load(self, reference: Any) -> PersistentReference:
        self._references.append(reference)
        return PersistentReference(reference)


def load_inert(file: BinaryIO, references: list[Any] | None = None) -> Any:
    """Read one pickle and leave `file` positioned after it. Append its persistent references to `references`."""
    start = file.tell()
    try:
        _validate_size_limits(file)
        length = file.tell() - start
        file.seek(start)
        return _InertUnpickler(file.read(length), [] if references is None else references).load()
    except InputError:
        raise
    except Exception as error:  # A corrupt pickle can raise almost any exception type.
        raise InputError(f"the pickle is truncated or damaged ({quote_value(error)})") from None


def _validate_size_limits(file: BinaryIO) -> None:
    """Simulate the pickle's stack using only value sizes, and raise InputError if a limit is exceeded.

    A tuple that references the same subtuple twice at each depth takes exponential time to hash.
    """
    stack: list[int] = []
    marks: list[int] = []
    memo: dict[Any, int] = {}
    value_count = 0
    for opcode, argument, _ in pickletools.genops(file):
        value_count += 1
        if opcode.name == "MARK":
            marks.append(len(stack))
        elif opcode.name.endswith(("PUT", "MEMOIZE")):
            # The unpickler resizes its memo to the index, so a large index would exhaust memory.
            _require_within_limit("memo index", argument or 0, value_count)
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif opcode.name.endswith(("GET", "DUP")):
            stack.append(stack[-1] if argument is None else memo[argument])
            value_count += stack[-1]
        else:
            operands = opcode.stack_before
            has_mark = pickletools.markobject in operands
            operand_start = (
                marks.pop() - operands.index(pickletools.markobject) if has_mark else len(stack) - len(operands)
            )
            size = 1 + sum(stack[operand_start:]) if "TUPLE" in opcode.name else 1
            _require_within_limit("tuple size", size, MAX_TUPLE_SIZE)
            stack[operand_start:] = [size] * len(opcode.stack_after)
        _require_within_limit("value count", value_count, MAX_VALUE_COUNT)


def _require_within_limit(quantity: str, value: int, limit: int) -> None:
    if value > limit:
        raise InputError(f"the pickle is too large, or damaged: its {quantity} exceeds {limit:,}")


def as_dict(value: Any) -> dict[Any, Any]:
    """Return the entries of a dict, or of a stubbed subclass such as OrderedDict. Return {} for other values."""
    return value if isinstance(value, dict) else value.entries if isinstance(value, Stub) else {}


def get_attributes(value: Any) -> dict[Any, Any]:
    """Return the instance attributes of a stubbed object, or {} for other values."""
    return as_dict(value.state) if isinstance(value, Stub) else {}


def get_qualified_name(value: Any) -> str:
    """Return the qualified name of a stubbed class or function, or an empty string for other values."""
    return value.name if isinstance(value, type) and issubclass(value, Stub) else ""
