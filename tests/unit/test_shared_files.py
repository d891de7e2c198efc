import ast
from importlib.util import resolve_name
from pathlib import Path

import vllm

(FOLDER,) = map(Path, vllm.__path__)


def test_they_import_nothing_of_upstreams():
    """Imports inside functions count too."""
    imported = set()
    for path in FOLDER.rglob("*.py"):
        package = ".".join(path.relative_to(FOLDER.parent).parent.parts)
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                imported.add(
                    resolve_name("." * node.level + (node.module or ""), package)
                )
    ours = {name for name in imported if name.partition(".")[0] == "vllm"}
    assert "vllm.logits_specs.spec" in ours
    paths = {name: FOLDER.parent / name.replace(".", "/") for name in ours}
    assert not [
        name
        for name, path in paths.items()
        if not (path.with_suffix(".py").exists() or (path / "__init__.py").exists())
    ]
