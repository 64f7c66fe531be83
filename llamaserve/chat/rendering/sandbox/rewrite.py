"""Puts a check on the meter wherever a template works without calling anything."""

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

# The names of two filters, which no template can spell.
MADE = "<made>"
WEIGHED = "<weighed>"

_SHORT = 100  # a constant of this size is quick to look for, however large the items are


class AddChecks(NodeTransformer):
    def visit_For(self, node: nodes.For) -> nodes.Node:
        _break_once_idle(node)
        self.generic_visit(node)
        node.body.insert(0, nodes.ExprStmt(_through(MADE, nodes.Const(None, lineno=node.lineno))))
        if isinstance(node.test, nodes.Expr):
            node.test = _through(MADE, node.test)
        return node

    def visit_Output(self, node: nodes.Output) -> nodes.Node:
        self.generic_visit(node)
        node.nodes = [_weighed(child) for child in node.nodes]
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        return _through("join", nodes.List(node.nodes, lineno=node.lineno))

    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        self.generic_visit(node)
        first = node.ops[0]
        if len(node.ops) == 1 and isinstance(first.expr, nodes.Const) and first.op in ("eq", "ne"):
            return node
        if len(node.ops) == 1 and isinstance(node.expr, nodes.Const) and len(str(node.expr.value)) <= _SHORT:
            first.expr = _through(MADE, first.expr)
            return node
        node.expr = _weighed(node.expr)
        for operand in node.ops:
            operand.expr = _weighed(operand.expr)
        return node

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        self.generic_visit(node)
        return _through(MADE, node) if isinstance(node.arg, nodes.Slice) else node

    def visit_Pair(self, node: nodes.Pair) -> nodes.Node:
        self.generic_visit(node)
        node.key = _weighed(node.key)
        return node


def _break_once_idle(loop: nodes.For) -> None:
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


def _weighed(node: nodes.Expr) -> nodes.Expr:
    return node if isinstance(node, (nodes.Const, nodes.TemplateData)) else _through(WEIGHED, node)


def _through(name: str, node: nodes.Expr) -> nodes.Expr:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)
