"""The nodes of src/ir/graph.hpp, made unique by structure, so that two derivations of one value are one object."""

import dataclasses
import math
import struct
import threading
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from postlude import _core
from postlude._core import Fault, NodeKind, Reduction

Shape: TypeAlias = tuple[int, ...]
Operand: TypeAlias = "Node | float"

_COMPARISONS = frozenset(_core.comparison_names())
_known: "weakref.WeakValueDictionary[Hashable, Node]" = weakref.WeakValueDictionary()
_interning = threading.Lock()


def _operator(name: str, reflected: bool = False) -> Callable[["Node", Operand], "Node"]:
    return lambda x, y: apply(name, y, x) if reflected else apply(name, x, y)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Node:
    """Make one with `make`, or with the functions and methods here."""

    kind: NodeKind
    dtype: str
    shape: Shape
    operands: tuple["Node", ...] = ()
    op: str = "add"
    reduction: Reduction = Reduction.SUM
    dims: tuple[int, ...] = ()
    start: int = 0
    step: int = 0
    index: Hashable = 0  # an argument's position in the call, or the name of a placeholder
    bits: int = 0
    fault: Fault = Fault.NONE

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __and__, __or__ = _operator("bitwise_and"), _operator("bitwise_or")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    eq = _operator("eq")

    def __neg__(self) -> "Node":
        return apply("neg", self)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def is_floating(self) -> bool:
        return "float" in self.dtype

    @property
    def is_detach(self) -> bool:
        return self.kind is NodeKind.RELABEL and self.dtype == self.operands[0].dtype

    @property
    def is_pick(self) -> bool:
        """A gather of one element from each line, which a kernel folds as it does a reduction."""
        return self.kind is NodeKind.GATHER and self.shape[self.dims[0]] == 1

    @property
    def reduces(self) -> bool:
        return (self.kind is NodeKind.REDUCE or self.is_pick) and self.count < self.operands[0].count

    def changed(self, **fields: Any) -> "Node":
        return make(**{**vars(self), **fields})

    def relabel(self, dtype: str) -> "Node":
        return self if dtype == self.dtype else make(NodeKind.RELABEL, dtype, self.shape, (self,))

    def detach(self) -> "Node":
        return make(NodeKind.RELABEL, self.dtype, self.shape, (self,)) if self.is_floating else self

    def unrounded(self) -> "Node":
        """With the dtype that a kernel holds it in, so that storing it loses nothing."""
        return self.relabel("float32") if self.is_floating and self.dtype != "float64" else self

    def reshape(self, shape: Sequence[int]) -> "Node":
        return self if tuple(shape) == self.shape else make(NodeKind.RESHAPE, self.dtype, tuple(shape), (self,))

    def permute(self, dims: Sequence[int]) -> "Node":
        return make(NodeKind.PERMUTE, self.dtype, tuple(self.shape[dim] for dim in dims), (self,), dims=tuple(dims))

    def broadcast(self, shape: Shape) -> "Node":
        padded = self.reshape((1,) * (len(shape) - len(self.shape)) + self.shape)
        return padded if padded.shape == shape else make(NodeKind.BROADCAST, self.dtype, shape, (padded,))

    def slice(self, dim: int, start: int, count: int, step: int = 1) -> "Node":
        if step == 1 and count == self.shape[dim]:
            return self
        shape = with_extent(self.shape, dim, count)
        return make(NodeKind.SLICE, self.dtype, shape, (self,), dims=(dim,), start=start, step=step if count > 1 else 1)

    def reduce(self, reduction: Reduction, dims: Sequence[int]) -> "Node":
        dtype = "int64" if reduction in (Reduction.ARGMAX, Reduction.ARGMIN) else self.dtype
        shape = tuple(1 if dim in dims else extent for dim, extent in enumerate(self.shape))
        return make(NodeKind.REDUCE, dtype, shape, (self,), reduction=reduction, dims=tuple(sorted(dims)))

    def sum(self, dims: Sequence[int]) -> "Node":
        return self.reduce(Reduction.SUM, dims) if dims else self


def make(*args: Any, **kwargs: Any) -> Node:
    node = Node(*args, **kwargs)
    with _interning:
        return _known.setdefault(tuple(vars(node).values()), node)


def with_extent(shape: Shape, dim: int, *extents: int) -> Shape:
    return (*shape[:dim], *extents, *shape[dim + 1 :])


def placeholder(name: Hashable, dtype: str, shape: Shape) -> Node:
    """A value that is supplied when the graph is run."""
    return make(NodeKind.ARGUMENT, dtype, shape, index=name)


def full(shape: Shape, fill: float, dtype: str) -> Node:
    (bits,) = struct.unpack("Q", struct.pack("d", fill))
    return make(NodeKind.CONSTANT, "float64", (), bits=bits).relabel(dtype).broadcast(shape)


def size(value: int) -> Node:
    """A number that comes from a shape. Kernels take it at run time, so a new one compiles nothing."""
    return make(NodeKind.SIZE, "int64", (), bits=value)


def iota(shape: Shape, dim: int) -> Node:
    """Each element's position along `dim`, in a shape that broadcasts to `shape`."""
    return make(NodeKind.IOTA, "int64", (shape[dim],)).reshape(with_extent((1,) * len(shape), dim, shape[dim]))


def concatenate(pieces: Sequence[Node], dim: int) -> Node:
    first, *others = filled = [piece for piece in pieces if piece.shape[dim]]
    shape = with_extent(first.shape, dim, sum(piece.shape[dim] for piece in filled))
    return make(NodeKind.CONCATENATE, first.dtype, shape, tuple(filled), dims=(dim,)) if others else first


def apply(name: str, *operands: Operand) -> Node:
    """A row of the operation table. Operands broadcast and numbers take their dtype, but nothing is promoted."""
    nodes = [x for x in operands if isinstance(x, Node)]
    rank = max(len(x.shape) for x in nodes)
    padded = [(1,) * (rank - len(x.shape)) + x.shape for x in nodes]
    shape = tuple(max(extents) if all(extents) else 0 for extents in zip(*padded, strict=True))
    dtype = nodes[-1].dtype
    spread = tuple(x.broadcast(shape) if isinstance(x, Node) else full(shape, x, dtype) for x in operands)
    return make(NodeKind.POINTWISE, "bool" if name in _COMPARISONS else dtype, shape, spread, op=name)


def where(condition: Node, x: Operand, y: Operand) -> Node:
    return apply("where", condition, x, y)


def peak_of(x: Node, dims: Sequence[int]) -> Node:
    return x.detach().reduce(Reduction.MAX, dims)


def shift_for(peak: Node) -> Node:
    """What a shifted reduction takes from its terms."""
    return where(apply("abs", peak).eq(math.inf), 0, peak)


def results_of(graph: _core.Graph) -> list[Node]:
    described, results = _core.simplified_nodes(graph)
    nodes: list[Node] = []
    for x in described:
        shape, operands, dims = tuple(x.shape), tuple(nodes[i] for i in x.operands), tuple(x.dims)
        fields = x.op, x.reduction, dims, x.start, x.step, x.index, x.bits, x.fault
        nodes.append(make(x.kind, x.dtype, shape, operands, *fields))
    return [nodes[i] for i in results]


def with_arguments(roots: Sequence[Node], arguments: Sequence[Node]) -> list[Node]:
    """`roots`, with one of `arguments` in the place of each of their own, and without their own detaches."""
    replaced: dict[Node, Node] = {}
    for node in ordered(roots):
        if node.kind is NodeKind.ARGUMENT and isinstance(node.index, int):
            replaced[node] = arguments[node.index]
        elif node.is_detach:
            replaced[node] = replaced[node.operands[0]]
        else:
            replaced[node] = node.changed(operands=tuple(replaced[operand] for operand in node.operands))
    return [replaced[root] for root in roots]


def ordered(roots: Iterable[Node], given: Container[Node] = ()) -> list[Node]:
    """What `roots` need, operands first, with no look behind the nodes that are `given`."""
    done: dict[Node, None] = {}
    pending = [(root, False) for root in roots][::-1]
    while pending:
        node, ready = pending.pop()
        if ready or node in given:
            done[node] = None
        elif node not in done:
            pending += [(node, True), *((operand, False) for operand in reversed(node.operands))]
    return list(done)


def reached(
    nodes: Iterable[Node], sources: Container[Node], passes: Callable[[Node], bool] = lambda _: True
) -> set[Node]:
    """Of `nodes`, which are in order, the sources and those that a path leads to through nodes that `passes`."""
    found: set[Node] = set()
    for node in nodes:
        if node in sources or (not found.isdisjoint(node.operands) and passes(node)):
            found.add(node)
    return found


def in_stages(targets: Sequence[Node], sources: Mapping[Node, Sequence[Node]]) -> list[list[Node]]:
    """Orders `targets` into runs, where each placeholder in `sources` is made between runs from the nodes listed."""
    levels: dict[Node, int] = {}
    stages: dict[int, dict[Node, None]] = {}

    def place(target: Node) -> int:
        for node in ordered([target], levels):
            if node in sources and node not in levels:
                levels[node] = 1 + max(map(place, sources[node]))
            elif node not in levels:
                levels[node] = max((levels[operand] for operand in node.operands), default=0)
        stages.setdefault(levels[target], {})[target] = None
        return levels[target]

    for target in targets:
        place(target)
    return [list(stages[level]) for level in sorted(stages)]
