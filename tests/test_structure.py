"""The package's imports run one way, and each public type has one definition."""

import ast
import graphlib
from collections import defaultdict
from pathlib import Path

import grimp
import pytest

import tensorop_cli
from tensorop_cli.ops import OPS


def test_no_modules_import_each_other_in_a_circle():
    # The graph has the imports inside functions and under TYPE_CHECKING too.
    graph = grimp.build_graph("tensorop_cli", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert any(imports.values())
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])), pytrace=False)


def test_no_public_class_name_is_defined_twice():
    package = Path(tensorop_cli.__file__).parent
    files = defaultdict(list)
    for path in sorted(package.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                files[node.name].append(str(path.relative_to(package)))
    assert files
    twice = [f"{name}: {', '.join(paths)}" for name, paths in files.items() if len(paths) > 1]
    assert not twice, "\n".join(twice)


def test_only_ops_and_native_code_name_an_op():
    package = Path(tensorop_cli.__file__).parent
    # reference/ names the functions of PyTorch and NumPy.
    # The layout ops are named by everyday verbs, which other messages use too.
    names = {op.name.partition("-")[0] for op in OPS.values() if not op.layout_only}
    names |= {side.name for op in OPS.values() for side in op.inputs}
    names |= {param.name for op in OPS.values() for param in op.params}
    # Also a word, a style or a statistic in reports.
    names -= {"axis", "bias", "copy", "dim", "mean", "scale"}
    names -= {"format", "k", "mask", "precision", "target", "transposed", "up", "v"}
    found = {
        f"{path.relative_to(package)}: {node.value}"
        for path in package.rglob("*.py")
        if path.relative_to(package).parts[0] not in ("ops", "native", "reference")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and node.value in names
    }
    assert found == set()
