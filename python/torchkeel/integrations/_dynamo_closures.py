"""Reads a function's name and closure under torch.compile, which before torch 2.16 cannot."""

from typing import Any

from torch._dynamo import variables
from torch._dynamo.comptime import comptime


def describe(function: Any) -> list[Any]:
    """Its module, its qualified name, and the names and the values of what it captured."""
    description: list[Any] = ["", "", (), ()]
    comptime(_fill_description)
    return description


def _fill_description(context: Any) -> None:
    function, description = (
        context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()
        for name in ("function", "description")
    )
    found: list[Any]
    if isinstance(function, variables.NestedUserFunctionVariable):  # Made while compiling.
        effects = (
            context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output.side_effects
        )
        cells = function.closure.items if function.closure else []  # type: ignore[attr-defined]
        name, names = function.fn_name.as_python_constant(), function.get_code().co_freevars
        found = [function.f_globals["__name__"], name, names]
        description.items[3] = variables.TupleVariable([*map(effects.load_cell, cells)])
    elif isinstance(function, variables.UserFunctionVariable) and not function.fn.__closure__:
        found = [function.fn.__module__, function.fn.__qualname__, ()]
    else:
        return
    description.items[:3] = map(variables.ConstantVariable.create, found)
