"""The derivatives of composite nodes.

Differentiating an operation's decomposition is wrong at its kinks, and gives `0 * inf` where it selects between
formulas. So a composite node holds the decomposition only as its value, and names the rule that gives its gradient.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from postlude._core import NodeKind
from postlude._graphs.node import Node, make

# From the operands, the result's gradient and the positions of the operands that want one, to the gradients at those
# positions. It gives None if the framework has no derivative, and the decomposition's is then the only one there is.
Rule: TypeAlias = Callable[[Sequence[Node], Node, Sequence[int]], Mapping[int, Node] | None]

_RULES: dict[int, Rule] = {}
_NUMBERS: dict[Rule, int] = {}


def number_of(rule: Rule) -> int:
    """What a node holds in the place of the rule."""
    if rule not in _NUMBERS:
        _RULES[id(rule)] = rule
    return _NUMBERS.setdefault(rule, id(rule))


def rule_of(node: Node) -> Rule:
    return _RULES[node.bits]


# The value is computed in one way, and differentiated as if it were the only operand.
SURROGATE = number_of(lambda operands, gradient, wanted: {0: gradient})


def with_surrogate(value: Node, surrogate: Node) -> Node:
    return make(NodeKind.COMPOSITE, value.dtype, value.shape, (value.detach(), surrogate), bits=SURROGATE)
