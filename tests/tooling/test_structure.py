"""Rules of the source's structure that import-linter can't express."""

import ast
import collections
from pathlib import Path

import tensorglass
from tensorglass.backends.selection import FAMILIES

PACKAGE = Path(tensorglass.__file__).parent
SOURCES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def test_no_two_classes_share_a_name():
    files_by_name = collections.defaultdict(list)
    for path, tree in SOURCES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                files_by_name[node.name].append(str(path))
    assert "Engine" in files_by_name
    assert {name: files for name, files in files_by_name.items() if len(files) > 1} == {}


def test_only_the_backends_test_the_type_of_a_target():
    target_types = {"CpuTarget", *(backend.__name__ for backend in FAMILIES.values())}

    def mentions_a_target_type(node):
        return any(isinstance(x, ast.Name) and x.id in target_types for x in ast.walk(node))

    def is_type_test(node):
        is_isinstance = isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass")
        return is_isinstance or isinstance(node, ast.Compare | ast.MatchClass)

    folders = {
        path.parts[0]
        for path, tree in SOURCES.items()
        if any(is_type_test(node) and mentions_a_target_type(node) for node in ast.walk(tree))
    }
    assert folders == {"backends"}
