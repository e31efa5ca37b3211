"""Real passages that every machine has: the docstrings of Python's own library, by the Python Software Foundation."""

import ast
import json
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_DOCUMENTED = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_MIN_CHARACTERS = 40


def _passages_in(node: ast.AST, name: str) -> Iterator[dict[str, Any]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, _DOCUMENTED) and not child.name.startswith("_"):
            key = f"{name}.{child.name}"
            first_paragraphs = (ast.get_docstring(child) or "").split("\n\n")[:2]
            text = " ".join(" ".join(first_paragraphs).split())
            if len(text) >= _MIN_CHARACTERS:
                kind = "class" if isinstance(child, ast.ClassDef) else "function"
                tags = [kind, "member"] if isinstance(node, ast.ClassDef) else [kind]
                yield {"key": key, "text": text, "tags": tags}
            yield from _passages_in(child, key)


def passages() -> Iterator[dict[str, Any]]:
    library = Path(sysconfig.get_path("stdlib"))
    for file in sorted([*library.glob("[a-z]*.py"), *library.glob("[a-z]*/[a-z]*.py")]):
        parts = file.relative_to(library).with_suffix("").parts
        if parts[0] not in ("idlelib", "lib2to3", "site-packages", "test"):
            yield from _passages_in(ast.parse(file.read_bytes()), ".".join(parts))


def write_passages(path: Path) -> None:
    path.write_text("".join(json.dumps(passage) + "\n" for passage in passages()))
