"""Makes one call of each layer of experts and each loss in Dynamo's graph, before AOTAutograd differentiates it."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import torch
from torch.fx import GraphModule, Node

from postlude import _core
from postlude._options import Options
from postlude._torch import private
from postlude._torch.autograd.gradients import Gradients
from postlude._torch.inductor import vendor
from postlude._torch.inductor.function import REFUSALS, Function
from postlude._torch.inductor.layers import experts, losses
from postlude._torch.inductor.layers.effects import effects_of, is_plain
from postlude._torch.inductor.layers.experts import EffectsOf, is_grouped_product, is_view, operands_of
from postlude._torch.inductor.layers.replace import replace, results_of
from postlude._torch.inductor.log import describe, log, log_fused, reason_of, warn_or_raise
from postlude._torch.inductor.nodes import tensors_of, value_of
from postlude._torch.meta_tensors import hint


def fuse_layers(module: GraphModule, options: Options, rounds_as_eager: bool, title: str = "model") -> Node | None:
    """Returns the call that is best run after the rest of the graph, if there is one."""
    graph = module.graph
    for node in graph.nodes:
        if node.target is private.tag_activation_checkpoint:
            with _autocast_at(node):
                fuse_layers(getattr(module, node.args[0].target), options, rounds_as_eager, "checkpointed")
    grouped, heads = [*filter(is_grouped_product, graph.nodes)], [*filter(losses.is_head, graph.nodes)]
    if not grouped and not heads:
        return None
    counts = [f"{len(grouped)} grouped products"] * bool(grouped) + [f"{len(heads)} heads"] * bool(heads)
    log(f"postlude: {title} graph with {' and '.join(counts)}")
    if rounds_as_eager:
        log("  left all: emulate_precision_casts is on, and a fused layer would skip roundings")
        return None
    obstacles = {x: why for x in (*grouped, *heads) if (why := _obstacle(x, options))}
    returned = [*filter(losses.is_returned, heads)]
    last = returned.pop() if returned and title == "model" else None
    obstacles |= dict.fromkeys(returned, "its logits are kept, as the graph returns them")
    known_effects = functools.cache(effects_of)
    calls: dict[Node, Node] = {}  # for each node that has been replaced
    for node in (*grouped, *heads):
        if node in obstacles:
            log(f"  left {describe([node])}: {obstacles[node]}")
        elif node not in calls:
            with _autocast_at(node):
                calls.update(_fuse(node, options, known_effects, dict(obstacles)))
    graph.lint()
    module.recompile()
    return calls.get(last) if last else None


@contextlib.contextmanager
def _autocast_at(node: Node) -> Iterator[None]:
    """Enters the autocast blocks that the graph has opened by then."""
    opened: dict[Node, None] = {}
    for earlier in node.graph.nodes:
        if earlier is node:
            break
        if earlier.target is private.enter_autocast:
            opened[earlier] = None
        elif earlier.target is private.exit_autocast:
            opened.pop(earlier.all_input_nodes[0], None)
    with contextlib.ExitStack() as stack:
        for block in opened:
            stack.enter_context(torch.autocast(*block.args))  # type: ignore[arg-type]
        yield


def _obstacle(product: Node, options: Options) -> str | None:
    """Why the vendor's product is to be kept, whatever surrounds it."""
    if not all(is_plain(x) for node in (product, *product.all_input_nodes) for x in tensors_of(node)):
        return "its operands are not plain tensors, or their shapes depend on data"
    operands = operands_of(product) if is_grouped_product(product) else [product]
    if not operands:
        return "it does not multiply groups of rows by a matrix each"
    if not vendor.can_match(device := value_of(product).device):
        return f"the vendor's kernels may be faster on {device}, which is neither a CPU nor a Hopper GPU"
    if vendor.is_for_gpu(product, options) and value_of(operands[0]).itemsize > 2:
        return "on a GPU, the back end derives the backward pass of only 16-bit products"
    return None if all(hint(value_of(x).numel()) for x in operands) else "it is empty"


def _fuse(product: Node, options: Options, known_effects: EffectsOf, refused: dict[Node, str]) -> dict[Node, Node]:
    """Gives each replaced node's call. Each node that `jit` refuses is left out, and the region grown again."""
    order, notes = list(product.graph.nodes), list[str]()
    grow = experts.grow if is_grouped_product(product) else losses.grow
    while product not in refused:
        region = grow(product, order, known_effects, refused)
        if isinstance(region, str):
            refused[product] = f"its logits are kept, as {region}"
            break
        nodes, results = region.nodes, results_of(region.nodes, known_effects)
        products = [x for x in nodes if x is product or is_grouped_product(x)]
        work = [x for x in nodes if x not in products and not is_view(x, known_effects)]
        if not work or not results:
            refused[product] = f"fusing it would save nothing; it stops at {region.stop}"
            break
        try:
            function = Function(nodes, results, options)
            gradients = function.trace()
            with torch.set_grad_enabled(function.needs_gradients()):
                plan = function.plan(function.examples())
        except REFUSALS as error:
            culprit = _first_refused(nodes, options) or nodes[-1]
            refused[culprit] = "jit refuses it"
            notes.append(f"not with {culprit.name}, as {reason_of(error)}")
            continue
        except Exception as error:
            warn_or_raise(error, product.name)
            refused[product] = f"fusing it raised {error!r}"
            break
        if not is_grouped_product(product) and (why := _drawback(product, function, plan, gradients)):
            refused[product] = f"its logits are kept, as {why}"
            break
        log_fused(products, ", ".join(x.name for x in work), plan.kernels, [f"it stops at {region.stop}", *notes])
        return dict.fromkeys(nodes, replace(nodes, function, known_effects))
    log(f"  left {describe([product])}: {'; '.join([refused[product], *notes])}")
    return {}


def _drawback(head: Node, function: Function, plan: _core.Plan, gradients: Gradients | None) -> str | None:
    """Why a head's call would be no better than what Inductor makes of it."""
    if plan.splits:
        return f"the call would store them: {plan.splits[0]}"
    if losses.is_returned(head):
        return "the graph returns them, and the loss reads a number that varies" if function.numbers else None
    return None if gradients and gradients.is_early else "multiplying them again would be slower"


def _first_refused(nodes: Sequence[Node], options: Options) -> Node | None:
    for count, node in enumerate(nodes, 1):
        tensors = [x for x in nodes[:count] if isinstance(value_of(x), torch.Tensor)]
        try:
            function = Function(nodes[:count], tensors, options)
            if function.tensors:  # a call runs where its tensors are, so zeros alone cannot be traced
                function.trace()
        except REFUSALS:
            return node
    return None
