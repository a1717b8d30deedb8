"""Has Inductor's generated code call Postlude itself. Going through the dispatcher would double a call's host time."""

import hashlib
from collections.abc import Callable
from typing import Any

from postlude._torch import private
from postlude._torch.dynamo import operators
from postlude._torch.private import V


def _write_call(node: Any, writeline: Callable[[str], None]) -> None:
    layouts = [x.get_layout() for x in node.inputs]
    arguments = node.codegen_args()
    function: Callable[..., Any] = operators.call
    if not any(x.get_free_symbol_uses() for x in layouts):
        # Inductor guarantees these, so a name can stand for them.
        described = repr([(x.device, x.dtype, x.size, x.stride) for x in layouts])
        arguments.insert(0, repr(hashlib.sha256(described.encode()).hexdigest()[:16]))
        function = operators.call_on_known_layouts
    V.graph.wrapper_code.add_import_once(f"import {operators.__name__} as postlude_operators")
    writeline(f"{node.get_name()} = postlude_operators.{function.__name__}({', '.join(arguments)})")


def register() -> None:
    if (
        codegen := private.extern_codegen
    ) is not None:  # an older PyTorch reaches the same function through the operator
        codegen.CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{operators.CALL}"] = codegen.CustomCodegen(python=_write_call)
