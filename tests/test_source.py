"""Rules about the source that neither mypy nor import-linter can check."""

import ast
import inspect
import pkgutil
from importlib.util import find_spec
from pathlib import Path

import pytest

import llamaserve
from llamaserve.core import errors

PACKAGE = Path(llamaserve.__file__).parent
NODES = [(path, node) for path in sorted(PACKAGE.rglob("*.py")) for node in ast.walk(ast.parse(path.read_bytes()))]


def calls_of(name):
    calls = [node for _, node in NODES if isinstance(node, ast.Call) and getattr(node.func, "id", None) == name]
    literal = [call for call in calls if isinstance(call.args[0], ast.Constant)]
    assert literal
    return pytest.mark.parametrize("call", literal, ids=lambda call: call.args[0].value)


def assert_can_be_called(call, package=""):
    target, *arguments = call.args
    progress = {keyword.arg: None for keyword in call.keywords if keyword.arg == "on_progress"}
    assert inspect.signature(pkgutil.resolve_name(package + target.value)).bind(*arguments, **progress)


@calls_of("run_in_child")
def test_a_child_s_function_exists_and_takes_its_arguments(call):
    assert_can_be_called(call)


@calls_of("_dry_load")
def test_a_dry_load_s_function_exists_and_takes_its_arguments(call):
    assert_can_be_called(call, "llamaserve.llama.loading.")


@calls_of("child_command")
def test_a_child_s_module_can_be_run(call):
    spec = find_spec(name := ast.literal_eval(call.args[0]))
    spec = find_spec(f"{name}.__main__") if spec.submodule_search_locations else spec
    assert 'if __name__ == "__main__":' in Path(spec.origin).read_text(encoding="utf-8")


def test_a_worker_s_errors_are_defined_in_core():
    """The front unpickles them, which would import their module, and with it the engine."""
    classes = [(path, node) for path, node in NODES if isinstance(node, ast.ClassDef)]
    in_worker = [
        node for path, node in classes if path.relative_to(PACKAGE).parts[0] in ("worker", "llama", "scheduler")
    ]
    assert [node.name for node in in_worker if any(hasattr(errors, ast.unparse(base)) for base in node.bases)] == []
