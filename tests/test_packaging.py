import ast
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
# A package imports only from those in earlier rows.
ROOMS = [
    {"quant", "text"},
    {"models", "launching"},
    {"checkpoints", "lens"},
    {"planning", "experiments"},
    {"report"},
    {"cli"},
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_python_version_can_get_the_jaxlib_that_miscompiles_gradients():
    requirements = [
        Requirement(line)
        for line in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    ]
    for python in ("3.11", "3.12", "3.14"):
        applying = [
            each
            for each in requirements
            if each.name in ("jax", "jaxlib") and each.marker.evaluate({"python_version": python})
        ]
        assert applying
        assert not any("0.10.2" in each.specifier for each in applying)
        # jax 0.10.1 alone would accept a newer jaxlib.
        assert python != "3.11" or {each.name for each in applying} == {"jax", "jaxlib"}


def test_imports_point_one_way_and_never_to_torch():
    level = {room: number for number, row in enumerate(ROOMS) for room in row}
    for path in (ROOT / "jaxfill").rglob("*.py"):
        room = path.relative_to(ROOT).parts[1]
        for name in imports(path):
            package, other, *_ = *name.split("."), None
            assert package not in ("torch", "transformers"), path
            if package == "jaxfill" and room in level and other in level and other != room:
                assert level[other] < level[room], f"{path} imports {name}"
