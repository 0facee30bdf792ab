"""No module of the package imports itself through others, and no family does."""

import ast
import graphlib
from pathlib import Path

import torchkeel

PACKAGE = Path(torchkeel.__file__).parent
MODULES = {
    path.relative_to(PACKAGE).with_suffix("").parts: path
    for path in PACKAGE.rglob("*.py")
    if path.parent != PACKAGE or path.stem != "__init__"
}


def imported_by(module):
    """Also inside functions. A package is named by its `__init__`."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if not isinstance(node, ast.ImportFrom):
            continue
        names = tuple(node.module.split(".")) if node.module else ()
        if node.level == 0 and names[0] != "torchkeel":
            continue
        base = module[: -node.level] + names if node.level else names[1:]
        for alias in node.names:
            places = (*base, alias.name), (*base, alias.name, "__init__"), base, (*base, "__init__")
            yield from [place for place in places if place in MODULES][:1]


def test_imports_form_no_circle():
    modules = {module: set(imported_by(module)) for module in MODULES}
    assert ("_native",) in modules[("_library",)]
    families = {}
    for module, imported in modules.items():
        families.setdefault(module[0], set()).update({other[0] for other in imported} - {module[0]})
    graphlib.TopologicalSorter(modules).prepare()
    graphlib.TopologicalSorter(families).prepare()
