"""Reads from a function's code what it can see besides its arguments.

Only instructions that compute with local values are understood. Code with any other, such as a
store to a global or an import, gets no summary, so a newer Python is at worst slower.
"""

import dis
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

from .reductions import SHAPE_CHANGING
from .registry import ELEMENTWISE

# By how their names start.
_LOCAL_INSTRUCTIONS = tuple(
    """
    BINARY_ BUILD_CONST_KEY_MAP BUILD_LIST BUILD_MAP BUILD_SLICE BUILD_TUPLE CALL COMPARE_OP
    CONTAINS_OP COPY DUP_TOP END_FOR EXTENDED_ARG FOR_ITER GEN_START GET_ITER INPLACE_ IS_OP JUMP_
    KW_NAMES LIST_ LOAD_ASSERTION_ERROR LOAD_CLOSURE LOAD_COMMON_CONSTANT LOAD_CONST LOAD_SMALL_INT
    MAKE_CELL MAKE_FUNCTION NOP NOT_TAKEN POP_ITER POP_JUMP_ POP_TOP PRECALL PUSH_NULL RAISE_VARARGS
    RERAISE RESUME RETURN_ ROT_ SET_FUNCTION_ATTRIBUTE SWAP TO_BOOL UNARY_ UNPACK_ YIELD_VALUE
    """.split()  # noqa: SIM905
)
_VARIABLE_INSTRUCTIONS = "LOAD_FAST", "LOAD_DEREF", "STORE_FAST", "STORE_DEREF"
_SIZE_ATTRIBUTES = frozenset(("numel", "shape", "size"))
_PLAIN_ATTRIBUTES = _SIZE_ATTRIBUTES.union(
    """
    bfloat16 bool byte char device dim double dtype eps float half int is_floating_point long ndim
    new_full new_ones new_tensor new_zeros short tiny to type type_as
    """.split()  # noqa: SIM905
)

GLOBAL, RECEIVER = -1, -2


def is_known_attribute(name: str) -> bool:
    """Whether it runs an operator on a real tensor, or shows at most its type and its sizes."""
    name = name.removesuffix("_")
    return name in ELEMENTWISE or name in SHAPE_CHANGING or name in _PLAIN_ATTRIBUTES


class Read(NamedTuple):
    """A variable and the attributes that follow it, as in `config.window.size`."""

    source: int  # GLOBAL, RECEIVER for a method's first argument, or the number of a cell.
    name: str
    attributes: tuple[str, ...] = ()


class Summary:
    """What a function reads, or None. It stands for the code in a key, and hashes faster."""

    __slots__ = ("code", "reads", "reads_sizes")

    def __init__(self, code: CodeType, is_method: bool) -> None:
        self.code = code
        self.reads_sizes = _names_a_size(code)
        outer = {name: number for number, name in enumerate(code.co_freevars)}
        self.reads: tuple[Read, ...] | None = None
        if is_method:
            if code.co_argcount == 0:
                return
            outer[code.co_varnames[0]] = RECEIVER
        reads = dict.fromkeys(_reads(code, outer))
        if None not in reads:
            self.reads = tuple(filter(None, reads))


def _nested(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def _names_a_size(code: CodeType) -> bool:
    return not _SIZE_ATTRIBUTES.isdisjoint(code.co_names) or any(map(_names_a_size, _nested(code)))


def _reads(code: CodeType, outer: dict[str, int]) -> Iterator[Read | None]:
    """None stands for what is not understood. `outer` has the source of each outer variable."""
    read = None  # It is on top of the stack, and may yet get an attribute.
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        is_attribute = operation in ("LOAD_ATTR", "LOAD_METHOD")
        if read is not None:
            if is_attribute and not instruction.is_jump_target:
                read = read._replace(attributes=(*read.attributes, name))
                continue
            yield read
            read = None
        if operation == "LOAD_GLOBAL":
            read = Read(GLOBAL, name)
        elif operation.startswith(_VARIABLE_INSTRUCTIONS):
            # One instruction may handle two variables.
            *first, last = name if isinstance(name, tuple) else (name,)
            if "STORE" in operation and not outer.keys().isdisjoint((*first, last)):
                yield None
            yield from [Read(outer[other], other) for other in first if other in outer]
            read = Read(outer[last], last) if last in outer else None
        elif not (is_known_attribute(name) if is_attribute else _is_local(operation)):
            yield None
    for inner in _nested(code):
        yield from _reads(inner, {name: outer[name] for name in inner.co_freevars if name in outer})


def _is_local(operation: str) -> bool:
    return operation.startswith(_LOCAL_INSTRUCTIONS)
