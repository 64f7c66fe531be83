"""Puts a check on the meter wherever a template works without calling anything."""

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

# The names of two filters, which no template can spell.
MADE = "<made>"
WEIGHED = "<weighed>"

_SHORT = 100  # a constant of this size is quick to look for, however large the items are


class AddChecks(NodeTransformer):
    def visit(self, node: nodes.Node) -> nodes.Node:
        _break_once_idle(node)
        match self.generic_visit(node):
            case nodes.For() as loop:
                loop.body.insert(0, nodes.ExprStmt(_through(MADE, nodes.Const(None, lineno=loop.lineno))))
                loop.test = _through(MADE, loop.test) if isinstance(loop.test, nodes.Expr) else None
            case nodes.Output() as output:
                output.nodes = [
                    part if type(part) is nodes.TemplateData else _through("string", part) for part in output.nodes
                ]
            case nodes.Concat(nodes=parts):
                return _through("join", nodes.List(parts, lineno=node.lineno))
            case nodes.Compare() as comparison:
                _check_comparison(comparison)
            case nodes.Pair() as pair:
                pair.key = _through(WEIGHED, pair.key)
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load") | nodes.Getitem(arg=nodes.Slice()) as made:
                return _through(MADE, made)
            case nodes.Name(name="varargs" | "kwargs", ctx="load") as arguments:
                return _through(MADE, arguments)
        return node


def _check_comparison(comparison: nodes.Compare) -> None:
    match comparison:
        case nodes.Compare(ops=[nodes.Operand(op="eq" | "ne", expr=nodes.Const())]):
            pass
        case nodes.Compare(expr=nodes.Const(value=sought), ops=[operand]) if len(str(sought)) <= _SHORT:
            operand.expr = _through(MADE, operand.expr)
        case _:
            comparison.expr = _through(WEIGHED, comparison.expr)
            for operand in comparison.ops:
                operand.expr = _through(WEIGHED, operand.expr)


def _break_once_idle(loop: nodes.Node) -> None:
    """Ends a search such as `for ...: if not state.found: ...` once it has nothing left to do.

    Templates that are written without `break` search the conversation for each message, which is quadratic.
    """
    match loop:
        case nodes.For(target=nodes.Name(name=item), body=[nodes.If() as branch], else_=[], test=None):
            match branch:
                case nodes.If(test=nodes.Not(node=flag), elif_=[], else_=[]):
                    idle = branch.else_
                case nodes.If(test=flag, body=[]):
                    idle = branch.body
                case _:
                    return
            match flag:
                case nodes.Getattr(node=nodes.Name(name=state)) if state not in (item, "loop"):
                    idle.append(nodes.Break(lineno=loop.lineno))


def _through(name: str, node: nodes.Expr) -> nodes.Expr:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)
