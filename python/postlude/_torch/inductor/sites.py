"""Makes the back end's functions and sites from their recipes, whether this process wrote those or an earlier one.

They hold code and nothing of the user's, so they are kept for good, and a model's layers share them.
"""

import functools
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from postlude._fused import Fused
from postlude._options import Options
from postlude._torch.dynamo import operators, recipes
from postlude._torch.dynamo.compiled_call import as_operator
from postlude._torch.dynamo.graph_call import GraphCall, Modes
from postlude._torch.dynamo.operators import Placeholder, Site

_NAMES = {"torch": torch, "Modes": Modes, "Options": Options, "Placeholder": Placeholder}


def recipe_of(graph: Graph, options: Options) -> str:
    module = GraphModule({}, graph)
    _, (_, imports) = module.__reduce__()  # type: ignore[no-untyped-call]
    source = module.code.replace("def forward(self, ", "def forward(")
    return recipes.key_of("\n".join([*sorted(imports.splitlines()), source]), options)


@functools.cache
def fused_of(recipe: str) -> Fused:
    source, options = recipes.values_of(recipe, _NAMES)
    names: dict[str, Any] = {"__name__": "postlude_region"}
    exec(compile(source, "<region>", "exec"), names)
    return Fused(names["forward"], False, options, {})


@functools.cache
def graph_call_of(recipe: str) -> GraphCall:
    return GraphCall(fused_of(recipe), recipe)


def call_layer(recipe: str, *arguments: Any) -> Any:
    """What Dynamo's graph calls in the place of a layer. AOTAutograd traces into it."""
    return as_operator(graph_call_of(recipe).number, (arguments, {}), None)


@functools.cache
def _site_from_key(key: str) -> Site:
    recipe, arguments, results, modes, requires_grad = recipes.values_of(key, _NAMES)
    return Site(fused_of(recipe), arguments, results, graph_call_of(recipe) if modes else None, modes, requires_grad)


def register() -> None:
    operators.site_from_key = _site_from_key
