"""Every use of PyTorch's private names, so that a new version's changes show in one place.

A name in the table is imported when it is first asked for, since Dynamo and Inductor take seconds to import.
"""

import contextlib
import pkgutil
from typing import Any

import torch
from torch.autograd import forward_ad

# Where versions differ, the first place that exists is taken.
_PLACES = {
    # Modes, transforms and autograd.
    "DeviceContext": "torch.utils._device:DeviceContext",
    "DisableAutocast": "torch:_C._DisableAutocast",
    "DisableTorchFunction": "torch:_C.DisableTorchFunction",
    "DisableTorchFunctionSubclass": "torch:_C.DisableTorchFunctionSubclass",
    "EnableTorchFunction": "torch:_C._EnableTorchFunction",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "count_dispatch_modes": "torch:_C._len_torch_dispatch_stack",
    "count_function_modes": "torch:_C._len_torch_function_stack",
    "disable_dispatch_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "disable_transforms": "torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack",
    "disabled_torch_function": "torch:_C._disabled_torch_function_impl",
    "enter_autocast": "torch.amp.autocast_mode:_enter_autocast",
    "exit_autocast": "torch.amp.autocast_mode:_exit_autocast",
    "function_modes": "torch.overrides:_get_current_function_mode_stack",
    "is_autocasting": "torch:_C._is_any_autocast_enabled",
    "is_forward_grad_enabled": "torch:_C._is_fwd_grad_enabled",
    "is_jit_tracing": "torch:_C._is_tracing builtins:bool",  # TorchScript is on its way out
    "is_transformed": "torch:_C._functorch.is_functorch_wrapped_tensor",
    "is_transforming": "torch:_C._are_functorch_transforms_active",
    "pop_function_mode": "torch.overrides:_pop_mode_temporarily",
    "saved_tensor_hooks": "torch:_C._autograd._top_saved_tensors_default_hooks",
    # Tensors and operators.
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "FunctionalTensor": "torch._subclasses.functional_tensor:FunctionalTensor",
    "HigherOrderOperator": "torch._ops:HigherOrderOperator",
    "OpOverload": "torch._ops:OpOverload",
    "active_fake_mode": "torch._guards:active_fake_mode",
    "all_gather": "torch.distributed._functional_collectives:all_gather_single "
    "torch.distributed._functional_collectives:all_gather_tensor",
    "assert_async": "torch:_assert_async",
    "collectives": "torch.distributed._functional_collectives:",
    "decomposition_table": "torch._decomp:decomposition_table",
    "detect_fake_mode": "torch._guards:detect_fake_mode",
    "is_dense": "torch._prims_common:is_non_overlapping_and_dense_or_false "
    "torch._prims_common:is_non_overlapping_and_dense",
    "is_fake": "torch._subclasses.fake_tensor:is_fake",
    "is_legacy_batched": "torch:_C._functorch.is_legacy_batchedtensor",
    "make_contiguous_strides_for": "torch._prims_common:make_contiguous_strides_for",
    "make_wrapper_subclass": "torch:Tensor._make_wrapper_subclass",
    "raw_stream": "torch:_C._cuda_getCurrentRawStream",
    "tree_leaves": "torch.utils._pytree:tree_leaves",
    # Dynamo.
    "AttributeMutationExisting": "torch._dynamo.variables.base:AttributeMutationExisting",
    "GlobalStateSource": "torch._dynamo.source:GlobalStateSource",
    "GuardBuilder": "torch._dynamo.guards:GuardBuilder",
    "InstructionTranslator": "torch._dynamo.symbolic_convert:InstructionTranslator",
    "NewGlobalVariable": "torch._dynamo.variables:NewGlobalVariable",
    "ValueMutationExisting": "torch._dynamo.variables.base:ValueMutationExisting",
    "comptime": "torch._dynamo.comptime:comptime",
    "install_guard": "torch._dynamo.guards:install_guard",
    "tag_activation_checkpoint": "torch._higher_order_ops.wrap:tag_activation_checkpoint",
    # Inductor.
    "CustomGraphPass": "torch._inductor.custom_graph_pass:CustomGraphPass",
    "ExternKernel": "torch._inductor.ir:ExternKernel",
    "InductorWrapper": "torch:_TorchCompileInductorWrapper",
    "PythonReferenceAnalysis": "torch.utils._sympy.reference:PythonReferenceAnalysis",
    "V": "torch._inductor.virtualized:V",
    "auto_functionalized": "torch._higher_order_ops.auto_functionalize:auto_functionalized",
    "compile_fx": "torch._inductor.compile_fx:compile_fx",
    "compile_fx_inner": "torch._inductor.compile_fx:compile_fx_inner",
    "extern_codegen": "torch._inductor.codegen.custom_extern_kernel_codegen: builtins:None",
    "functorch_config": "torch._functorch.config:",
    "get_hash_for_files": "torch._inductor.custom_graph_pass:get_hash_for_files",
    "inductor_config": "torch._inductor.config:",
    "inductor_prims": "torch._inductor.inductor_prims:",
    "make_boxed_func": "torch._functorch.aot_autograd:make_boxed_func",
    "noop_registry": "torch._inductor.fx_passes.post_grad:noop_registry",
    "register_lowering": "torch._inductor.lowering:register_lowering",
    "stable_topological_sort": "torch._inductor.pattern_matcher:stable_topological_sort",
    "sympy_interp": "torch.utils._sympy.interp:sympy_interp",
}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def __getattr__(name: str) -> Any:
    if name not in _PLACES:
        raise AttributeError(name)
    *newer, last = _PLACES[name].split()
    for place in newer:
        with contextlib.suppress(ImportError, AttributeError):
            return globals().setdefault(name, pkgutil.resolve_name(place))
    return globals().setdefault(name, pkgutil.resolve_name(last))


def has_tangents() -> bool:
    """Whether forward-mode differentiation is under way."""
    return forward_ad._current_level >= 0


def release_saved_tensors(ctx: Any) -> None:
    """Lets a backward pass free what was saved for it before it ends, unless the graph is retained."""
    ctx.maybe_clear_saved_tensors()


def version_of(tensor: torch.Tensor) -> int:
    """A write under `vmap` is counted only by the tensor inside."""
    while torch._C._functorch.is_batchedtensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor._version


def children_of(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def has_backward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def schema_of(operation: Any) -> Any:
    return operation._schema


def is_composite(operation: Any) -> bool:
    """The operation's own method also counts kernels written in Python, and redispatching to one of those crashes."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(operation.name(), _COMPOSITE)


def call_composite(operation: Any, *args: Any, **kwargs: Any) -> Any:
    return operation._op_dk(_COMPOSITE, *args, **kwargs)


def variable_of(local: Any) -> Any:
    """Dynamo's own record of a variable that `comptime` shows."""
    return local._i_will_not_complain_if_bc_breaks_VariableTracker()


def output_of(frame: Any) -> Any:
    """Dynamo's own record of the frame that `comptime` shows."""
    return frame._i_will_not_complain_if_bc_breaks_InstructionTranslator().output


def early_backward() -> dict[str, bool]:
    """The settings that have AOTAutograd compile a backward graph with its forward one. PyTorch 2.9 has none."""
    name = "force_non_lazy_backward_lowering"
    return {name: True} if hasattr(__getattr__("functorch_config"), name) else {}
