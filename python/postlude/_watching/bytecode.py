"""Works out what one line reads, from its instructions and the variables as they are just before it runs.

Python shows a trace function no values from its stack. So this keeps a stack of its own, which mirrors the top of the
real one. At a jump, or at an instruction that it does not know, all that is on it escapes. Such an instruction, as a
new version of Python may bring, thus makes a guard check more than it needs to.
"""

import _random
import builtins
import collections
import collections.abc
import contextvars
import dis
import functools
import importlib
import importlib.util
import inspect
import re
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from postlude._watching import kinds
from postlude._watching.guard import ABSENT
from postlude._watching.state import UNKNOWN, Ref, State

# One name for each kind of instruction, across Python 3.10 to 3.14.
_ALIASES = {
    **dict.fromkeys(("LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_FAST_AND_CLEAR"), "LOAD_FAST"),
    **dict.fromkeys(("LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"), "LOAD_DEREF"),
    **dict.fromkeys(("LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"), "LOAD_GLOBAL"),
    **dict.fromkeys(("CALL_FUNCTION", "CALL_METHOD"), "CALL"),
    "CALL_FUNCTION_KW": "CALL_KW",
    "LOAD_SMALL_INT": "LOAD_CONST",
    "LOAD_METHOD": "LOAD_ATTR",
    "DELETE_ATTR": "STORE_ATTR",
    "DELETE_GLOBAL": "STORE_GLOBAL",
    "DELETE_DEREF": "STORE_DEREF",
}
_SKIPPED = frozenset({"PUSH_NULL", "PRECALL", "EXTENDED_ARG", "NOP", "NOT_TAKEN", "RESUME", "KW_NAMES"})
_ONE_RESULT = re.compile(r"(BINARY|INPLACE|UNARY|BUILD|FORMAT|CONVERT)_\w+|COMPARE_OP")
_TRUTH_TEST = re.compile(r"POP_JUMP_\w*IF_(TRUE|FALSE)")
_NONE_TEST = re.compile(r"POP_JUMP_\w*NONE")
_LOADS_ASSERTION_ERROR = "LOAD_COMMON_CONSTANT", "AssertionError"  # from Python 3.14
_VARIADIC = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_SUPER = Ref(object())  # what `super()` gives
_SUPER_GETATTRIBUTE = Ref(object())


class _Step(NamedTuple):
    operation: str
    argument: Any = None


@functools.lru_cache(maxsize=1024)
def _steps_by_line(code: types.CodeType, _lines: bytes) -> dict[int | None, list[_Step]]:
    """`_lines` is for the cache: in Python 3.10, code that differs only in its line breaks is equal."""
    line_at = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
    found: dict[int | None, list[_Step]] = collections.defaultdict(list)
    line, is_message = None, False
    for instruction in dis.get_instructions(code):
        before, line = line, line_at.get(instruction.offset) or line
        steps, name, argument = found[line], instruction.opname, instruction.argval
        if line != before or instruction.is_jump_target:
            steps.append(_Step("UNKNOWN"))
        # An assertion's message is computed only on the way to an error, which ends the trace.
        loads_error = name == "LOAD_ASSERTION_ERROR" or (name, instruction.argrepr) == _LOADS_ASSERTION_ERROR
        is_message = loads_error or (is_message and name != "RAISE_VARARGS")
        if is_message:
            continue
        if pair := re.fullmatch(r"(\w+_FAST)(?:_BORROW)?_(\w+_FAST)(?:_BORROW)?", name):
            steps += map(_Step, pair.groups(), argument)
        elif name == "BINARY_SUBSCR" or (name == "BINARY_OP" and instruction.argrepr == "[]"):
            steps.append(_Step("SUBSCRIPT"))
        elif _ONE_RESULT.fullmatch(name):
            steps.append(_Step("COMPUTE", 1 - dis.stack_effect(instruction.opcode, instruction.arg)))
        elif _TRUTH_TEST.fullmatch(name) or _NONE_TEST.fullmatch(name):
            steps += _Step("POP_TOP" if "NONE" in name else "TO_BOOL"), _Step("UNKNOWN")
        elif name not in _SKIPPED:
            steps.append(_Step(_ALIASES.get(name, name), argument))
    return dict(found)


class Line:
    """`on_type` is told of each value whose exact type the line asks for, or UNKNOWN's.

    `on_identity` is told of each two arrays that it compares with `is`.
    """

    def __init__(
        self,
        state: State,
        frame: types.FrameType,
        on_type: Callable[[Any], None],
        on_identity: Callable[[Any, Any], None],
    ) -> None:
        self._state = state
        self._frame = frame
        self._on_type = on_type
        self._on_identity = on_identity
        self._locals = frame.f_locals
        self._steps = _steps_of(frame)
        self._stack: list[Ref] = []

    def read(self) -> None:
        for step in self._steps:
            getattr(self, f"_{step.operation.lower()}", self._unknown)(step.argument)
        self._unknown(None)

    def _pop(self, count: int) -> list[Ref]:
        return [self._stack.pop() if self._stack else UNKNOWN for _ in range(count)][::-1]

    def _escape(self, *refs: Ref) -> None:
        if any(ref.value is type for ref in refs):
            self._on_type(UNKNOWN.value)
        if any(ref.value is super or ref in (_SUPER, _SUPER_GETATTRIBUTE) for ref in refs):
            self._read_bases()
        self._state.escape(*refs)

    def _unknown(self, _: Any) -> None:
        self._escape(*self._pop(len(self._stack)))

    def _compute(self, operands: int) -> None:
        self._escape(*self._pop(operands))
        self._stack.append(UNKNOWN)

    def _pop_top(self, _: Any) -> None:
        self._pop(1)

    def _load_const(self, value: Any) -> None:
        self._stack.append(Ref(value))

    def _load_fast(self, name: str) -> None:
        ref = self._state.known(self._locals[name]) if name in self._locals else UNKNOWN
        if _Step("STORE_FAST", name) in self._steps or _Step("STORE_DEREF", name) in self._steps:
            self._escape(ref)  # this may be the old value or the new one
            ref = UNKNOWN
        self._stack.append(ref)

    def _store_fast(self, name: str) -> None:
        """Another line that loads the variable will find the object there."""
        (ref,) = self._pop(1)
        if ref.name is None or _Step("LOAD_FAST", name) in self._steps:
            self._escape(ref)

    def _load_deref(self, name: str) -> None:
        self._read_cells(name)
        self._load_fast(name)

    def _store_deref(self, name: str) -> None:
        self._escape(*self._read_cells(name), *self._pop(1))

    def _read_cells(self, name: str) -> list[Ref]:
        """A frame does not say which closure it runs, so this reads the variable in each one that has its code."""
        functions = self._state.functions.get(id(self._frame.f_code), [])
        return [
            self._state.cell(function, names.index(name))
            for function in [*functions]
            if name in (names := function.value.__code__.co_freevars)
        ]

    def _load_global(self, name: str) -> None:
        if not self._frame.f_code.co_flags & inspect.CO_OPTIMIZED and name in self._locals:  # as in `eval`
            self._escape(self._state.known(self._locals[name]))
        found = self._state.item(self._state.root(self._frame.f_globals), Ref(name))
        if found and found.value is ABSENT:
            found = self._state.known(vars(builtins).get(name, UNKNOWN.value))
        self._stack.append(found or UNKNOWN)

    def _read_bases(self) -> None:
        """`super()` uses a method's first argument without loading it."""
        owner = self._state.known(first_argument(self._frame))
        bases = (owner.value if isinstance(owner.value, type) else type(owner.value)).__mro__
        self._state.escape(owner, *(self._state.root(x) for x in bases if not kinds.is_library(kinds.module_of(x))))

    def _store_global(self, name: str) -> None:
        """What the function writes is guarded too, so that a call skips only writes that would change nothing."""
        self._load_global(name)
        self._unknown(None)

    def _load_attr(self, name: str) -> None:
        (owner,) = self._pop(1)
        if owner is _SUPER and name == "__getattribute__":  # as the configurations of `transformers` use it
            self._stack.append(_SUPER_GETATTRIBUTE)
            return
        if owner is _SUPER:
            self._escape(owner)
        if type(owner.value) is str and name.startswith("format"):
            self._state.use_names(re.findall(r"\.(\w+)", owner.value))
        self._stack.append(self._state.attribute(owner, name))

    def _store_attr(self, name: str) -> None:
        (owner,) = self._pop(1)
        if owner is UNKNOWN or owner.name is not None:
            self._escape(self._state.attribute(owner, name))
        self._unknown(None)

    def _load_super_attr(self, name: str) -> None:
        self._pop(3)
        self._stack.append(_SUPER)
        self._load_attr(name)

    def _match_class(self, positional: int) -> None:
        if positional:
            self._state.use_any_name(UNKNOWN)
        self._state.use_names(self._pop(1)[0].value)
        self._unknown(None)

    def _subscript(self, _: Any) -> None:
        owner, key = self._pop(2)
        if type(owner.value) in (tuple, list) and owner.name is None and type(key.value) is int:  # as in `args[0]`
            found = self._state.known(owner.value[key.value]) if 0 <= key.value < len(owner.value) else None
        else:
            found = self._state.item(owner, key)
        if found is None or found.value is ABSENT:
            self._escape(owner, key)
            found = UNKNOWN
        self._stack.append(found)

    def _contains_op(self, _: Any) -> None:
        key, owner = self._pop(2)
        if not isinstance(owner.value, collections.abc.Mapping) or self._state.item(owner, key) is None:
            self._escape(owner, key)
        self._stack.append(UNKNOWN)

    def _is_op(self, _: Any) -> None:
        left, right = self._pop(2)
        self._state.compare_identities(left, right)
        if kinds.is_array(left.value) and kinds.is_array(right.value):
            self._on_identity(left.value, right.value)
        self._stack.append(UNKNOWN)

    def _to_bool(self, _: Any) -> None:
        self._state.measure("bool", *self._pop(1))
        self._stack.append(UNKNOWN)

    def _import_name(self, name: str) -> None:
        level, names = (ref.value for ref in self._pop(2))
        if type(level) is int and level:
            name = importlib.util.resolve_name("." * level + name, self._frame.f_globals.get("__package__"))
        module = self._module(name)
        self._stack.append(module if names else self._module(name.partition(".")[0]))

    def _import_from(self, name: str) -> None:
        (module,) = self._pop(1)
        self._stack += module, self._state.attribute(module, name)

    def _module(self, name: str) -> Ref:
        """A module that is not yet loaded makes the guard fail, so the next call is traced with it in view."""
        found = self._state.item(self._state.root(sys.modules), Ref(name))
        return UNKNOWN if found is None or found.value is ABSENT else found

    def _call_kw(self, count: int) -> None:
        self._pop(1)
        self._call(count)

    def _call(self, count: int) -> None:
        function, *arguments = self._pop(count + 1)
        found = self._call_known(function, arguments)
        if found is None:
            if function.value is not type:
                self._escape(function)
            if not shows_parameters(function.value):
                self._escape(*arguments)
                # A string may name an attribute, as it does for `attrgetter` and `__getattribute__`.
                for text in (ref.value for ref in arguments if type(ref.value) is str):
                    self._state.use_names(text.split(".") if re.fullmatch(r"[\w.]+", text) else ())
            else:
                self._escape(*(ref for ref in arguments if ref.name is None or ref.value is type))
        self._stack.append(UNKNOWN if found is None or found.value is ABSENT else found)

    def _call_known(self, function: Ref, arguments: Sequence[Ref]) -> Ref | None:
        """The result of a call whose reads are known exactly. None for any other call."""
        state, callee = self._state, function.value
        first, second = (*arguments, UNKNOWN, UNKNOWN)[:2]
        if owner := function.getter_of:
            is_variable = type(owner.value) is contextvars.ContextVar
            self._escape(*arguments)
            return state.context_value(owner) if is_variable else state.item(owner, first)
        if callee is super and not arguments:
            return _SUPER
        if function is _SUPER_GETATTRIBUTE and type(first.value) is str:
            return state.attribute(state.known(first_argument(self._frame)), first.value, skips_hook=True)
        if callee is object.__getattribute__ and type(second.value) is str:
            return state.attribute(first, second.value, skips_hook=True)
        if callee is getattr or callee is hasattr or callee is setattr or callee is delattr:
            self._escape(*arguments[2:])
            if type(second.value) is not str:
                state.use_any_name(first)
                return UNKNOWN
            found = state.attribute(first, second.value)
            if callee is setattr:
                self._escape(found)
            return found if callee is getattr else UNKNOWN
        if callee is vars and arguments:
            return state.attribute(first, "__dict__")
        if callee is globals:
            return state.root(self._frame.f_globals)
        if callee is importlib.import_module and type(first.value) is str and len(arguments) == 1:
            return self._module(first.value)
        if callee is len or callee is bool:
            state.measure(callee.__name__, first)
            return UNKNOWN
        if callee is type and len(arguments) == 1:
            self._on_type(first.value)
            return UNKNOWN if first.value is UNKNOWN.value else state.root(type(first.value))
        if callee is isinstance:  # an object's type is always guarded
            state.escape(second)
            return UNKNOWN
        if not arguments and kinds.is_setting(callee):
            state.setting(function)
            return UNKNOWN
        if not arguments and isinstance(callee, type) and issubclass(callee, _random.Random):
            state.refuse(callee)  # the system seeds it
        if callee is locals or callee is vars:
            self._escape(*map(state.known, self._locals.values()))
        return None


def reads_the_same_each_time(frame: types.FrameType) -> bool:
    """Whether the line's variables hold only numbers, and it looks nothing up by them."""
    variables = frame.f_locals
    for operation, argument in _steps_of(frame):
        if operation in ("SUBSCRIPT", "CONTAINS_OP", "LOAD_DEREF") or (operation, argument) == ("LOAD_ATTR", "get"):
            return False
        if operation == "LOAD_FAST" and type(variables.get(argument)) not in (int, float):
            return False
    return bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


def _steps_of(frame: types.FrameType) -> list[_Step]:
    return _steps_by_line(frame.f_code, frame.f_code.co_linetable).get(frame.f_lineno, [])


def first_argument(frame: types.FrameType) -> Any:
    code = frame.f_code
    return frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None


def shows_parameters(callee: Any) -> bool:
    """Whether a call puts each argument in a variable of a function whose lines are watched."""
    function = callee.__func__ if type(callee) is types.MethodType else callee
    if type(function) is not types.FunctionType or function.__code__.co_flags & _VARIADIC:
        return False
    module = kinds.module_of(function)
    return not kinds.is_library(module) and not kinds.is_ignored(module)
