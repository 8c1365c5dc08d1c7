"""Text for the examples, from packages that come with eigenspan."""

import ast
import importlib.util
import random
from pathlib import Path


def first_paragraphs(count):
    """Up to `count` distinct summaries of functions and classes, the shortest first.

    Batches of texts in that order need little padding.
    """
    roots = (
        Path(importlib.util.find_spec(name).origin).parent for name in ("numpy", "scipy", "sklearn")
    )
    files = [
        path for root in roots for path in sorted(root.rglob("*.py")) if "tests" not in path.parts
    ]
    random.Random(0).shuffle(files)
    texts = {}
    for path in files:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                words = (ast.get_docstring(node) or "").split("\n\n")[0].split()
                if 5 <= len(words) <= 60:
                    texts[" ".join(words)] = None
        if len(texts) >= count:
            break
    return sorted(list(texts)[:count], key=len)
