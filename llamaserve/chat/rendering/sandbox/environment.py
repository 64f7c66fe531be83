"""A Jinja environment in which every step is on the meter."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FunctionType
from typing import Any

from jinja2 import Template, Undefined, nodes
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Joiner

from llamaserve.chat.rendering.sandbox import costs
from llamaserve.chat.rendering.sandbox.meter import Meter, TemplateTooCostly
from llamaserve.chat.rendering.sandbox.rewrite import MADE, WEIGHED, AddChecks

MOST_SOURCE = 2**18  # characters
MOST_NAMES = 1000  # Jinja's compiler takes time for each name at each branch

_NAMED = (nodes.Name, nodes.NSRef, nodes.Macro)
_JINJAS_OWN = ("_loop_vars", "_block_vars")  # added to each call


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "-", "*", "**", "%"})

    def __init__(self, filters: Mapping[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(optimized=False, **options)
        self._thread = threading.local()
        self.globals = {name: self.globals[name] for name in ("dict", "joiner", "namespace", "range")}
        known = {**self.filters, **filters}
        self.filters = {name: self._metered(known[name], cost) for name, cost in costs.FILTERS.items()}
        self.filters |= {name: self._shallow(known[name]) for name in costs.SHALLOW_FILTERS}
        self.filters |= {MADE: lambda value: self.meter.made(value), WEIGHED: self._weighed}
        tests: dict[str, Any] = self.tests
        tests |= {name: self._metered(tests[name]) for name in costs.DEEP_TESTS}
        # Jinja works these out with `%`, which formats a string.
        tests |= {name: self._numeric(tests[name]) for name in ("divisibleby", "even", "odd")}

    @property
    def meter(self) -> Meter:
        meter: Meter = self._thread.meter
        return meter

    def load(self, source: str) -> Template:
        if len(source) > MOST_SOURCE:
            raise TemplateTooCostly(f"is longer than {MOST_SOURCE} characters")
        tree = self.parse(source)
        names = frozenset(node.name for node in tree.find_all(_NAMED))  # type: ignore[attr-defined]
        if len(names) > MOST_NAMES:
            raise TemplateTooCostly(f"has more than {MOST_NAMES} names")
        AddChecks().visit(tree).set_environment(self)
        return self.from_string(tree)

    def run(self, template: Template, variables: dict[str, Any]) -> str:
        self._thread.meter = Meter(variables)
        return template.render(variables)

    def concat(self, pieces: Iterable[str]) -> str:
        """Joins the output of the template, and that of each macro and block."""
        kept, size = [], 0
        for piece in pieces:
            kept.append(piece)
            size += len(piece) + 1
            self.meter.allow(size)
        return str(self.meter.made("".join(kept)))

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return (isinstance(obj, list) and attr in costs.LIST_EDITS) or super().is_safe_attribute(obj, attr, value)

    def getitem(self, obj: Any, argument: Any) -> Any:
        self.meter.weigh(argument)
        return super().getitem(obj, argument)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        self.meter.spend(costs.operator_cost(self.meter, operator, left, right))
        return self.meter.made(self.binop_table[operator](left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(function, (Macro, LoopContext, Joiner, Undefined)):
            args = tuple(map(self._weighed, args))
            if not any(function is known for known in self.globals.values()):
                self._check_method(function, args, kwargs)
        self.meter.spend()
        result = super().call(context, function, *args, **kwargs)
        for part in result if isinstance(result, (list, tuple)) else ():  # those of a split can outlive it
            self.meter.made(part)
        return self.meter.made(result)

    def _check_method(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if isinstance(function, FunctionType):
            function = inspect.unwrap(function)  # Jinja wraps str.format
        name = getattr(function, "__name__", type(function).__name__)
        match getattr(function, "__self__", None):
            case str(text) if name in costs.STRING_METHODS:
                named = {key: self._weighed(value) for key, value in kwargs.items() if key not in _JINJAS_OWN}
                if cost := costs.STRING_METHODS[name]:
                    self.meter.spend(cost(self.meter, text, *args, **named))
            case list(items) | tuple(items) if name in costs.LIST_SEARCHES:
                self.meter.weigh(items)
            case list(items) if name in costs.LIST_EDITS:
                self.meter.spend(len(items))
            case dict() if name in costs.DICT_METHODS:
                pass
            case owner if not isinstance(owner, LoopContext):
                raise SecurityError(f"a template may not call {name}")

    def _weighed(self, value: Any) -> Any:
        value = list(value) if isinstance(value, Iterator) else value
        self.meter.weigh(value)
        return value

    def _metered(self, function: Callable[..., Any], cost: costs.Cost | None = None) -> Callable[..., Any]:
        given_by_jinja = int(hasattr(function, "jinja_pass_arg"))

        @functools.wraps(function)
        def metered(*args: Any, **kwargs: Any) -> Any:
            own = [self._weighed(value) for value in args[given_by_jinja:]]
            named = {key: self._weighed(value) for key, value in kwargs.items()}
            if cost:
                self.meter.spend(cost(self.meter, *own, **named))
            result = function(*args[:given_by_jinja], *own, **named)
            if isinstance(result, Iterator):  # runs now, while its input is still what was weighed
                return iter(self.meter.made(list(map(self.meter.made, result))))
            return self.meter.made(result)

        return metered

    def _shallow(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return functools.wraps(function)(lambda *args, **kwargs: self.meter.made(function(*args, **kwargs)))

    def _numeric(self, test: Callable[..., Any]) -> Callable[..., Any]:
        return lambda value, *args, **kwargs: test(value + 0, *args, **kwargs)
