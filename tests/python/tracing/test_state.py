"""Python state that a function reads: a change to it is seen, and a change to anything else costs nothing."""

import array
import bdb
import collections
import contextlib
import contextvars
import copy
import cProfile
import dataclasses
import datetime
import enum
import functools
import gc
import itertools
import logging
import operator
import os
import random
import sys
import threading
import time
import types
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import postlude

A, B = np.arange(6.0).reshape(2, 3), np.arange(12.0).reshape(3, 4)
fuse = functools.partial(postlude.fuse, target="reference")


@pytest.fixture
def settings(monkeypatch):
    module = types.ModuleType("some_settings")
    exec("SCALE = STEP = 2\ndef scale(): return SCALE", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


def check(fused, function, *args):
    np.testing.assert_array_equal(fused(A, B, *args), function(A @ B, *args))


@dataclasses.dataclass
class Config:
    scale: float = 2
    step: int = 0

    @property
    def doubled(self):
        return self.scale * 2

    def apply(self, z):
        return z * self.scale

    __call__ = __rmul__ = apply
    __array_ufunc__ = None


class Derived(Config):
    def apply(self, z):
        return super().apply(z) + 1


class Slotted:
    __slots__ = ("scale", "step")


class Forwarding:
    def __init__(self):
        vars(self)["values"] = {}

    def __getattr__(self, name):
        return self.values[name]

    def __setattr__(self, name, value):
        self.values[name] = value


class Renaming:
    def __getattribute__(self, name):
        name = {"factor": "scale"}.get(name, name)
        return super().__getattribute__(name)


class Mode(enum.Enum):
    SMALL, LARGE = 2, 3


def scaled(z, config):
    return z * config.scale


def through_a_loop(z, config):
    for each in [config]:
        z = z * each.scale
    return z


def over_lines(z, config):
    return (
        z
        * (
            config  # the comment keeps the lines apart
        ).scale
    )


def matched(z, config):
    match config:
        case Config(scale=2):
            return z
    return -z


def rebound_on_one_line(z, config):
    other = Config()
    return (other := config) and z * other.scale


@contextlib.contextmanager
def scale_of(config):
    yield config.scale


def managed(z, config):
    with scale_of(config) as scale:
        return z * scale


READERS = {
    "attribute": scaled,
    "property": lambda z, config: z * config.doubled,
    "method": lambda z, config: config.apply(z),
    "call": lambda z, config: config(z),
    "operator": lambda z, config: z * config,
    "helper": lambda z, config: scaled(z, config),
    "keywords": lambda z, config: scaled(config=config, z=z),
    "variadic": lambda z, config: (lambda *args, **kwargs: z * args[0].scale * kwargs["k"].scale)(config, k=config),
    "returned": lambda z, config: z * (lambda: config)().scale,
    "chosen": lambda z, config: z * (config if z.ndim else None).scale,
    "getattr": lambda z, config: z * getattr(config, "scale", 1),
    "vars": lambda z, config: z * vars(config)["scale"],
    "__dict__": lambda z, config: z * config.__dict__["scale"],
    "attrgetter": lambda z, config: z * operator.attrgetter("scale")(config),
    "comprehension": lambda z, config: z * sum([each.scale for each in (config, config)]),
    "generator": lambda z, config: z * sum(each.scale for each in (config, config)),
    "loop": through_a_loop,
    "lines": over_lines,
    "match": matched,
    "walrus": rebound_on_one_line,
    "context manager": managed,
}
# These reach the whole object, or might.
WHOLESALE_READERS = {
    "computed name": lambda z, config: z * getattr(config, "".join(["sca", "le"])),
    "asdict": lambda z, config: z * dataclasses.asdict(config)["scale"],
    "replace": lambda z, config: z * dataclasses.replace(config, step=1).scale,
    "copy": lambda z, config: z * copy.copy(config).scale,
    "deepcopy": lambda z, config: z * copy.deepcopy(config).scale,
    "unpacked": lambda z, config: z * dict(**vars(config))["scale"],
    "equality": lambda z, config: z * (config == Config()),
    "format": lambda z, config: z * int("{0.scale}".format(config)),  # noqa: UP030, UP032
    "eval": lambda z, config: z * eval("config.scale"),
}


@pytest.mark.parametrize("is_passed", [False, True])
@pytest.mark.parametrize("name", [*READERS, *WHOLESALE_READERS])
def test_an_attribute_is_watched_however_it_is_read(name, is_passed, traces):
    reader, config = {**READERS, **WHOLESALE_READERS}[name], Config()
    function, args = (reader, [config]) if is_passed else (lambda z: reader(z, config), [])
    function(A @ B, *args)  # the standard library fills its caches
    fused = fuse(function)
    for config.scale in (2, 3, 2, 3):
        config.step += name in READERS
        check(fused, function, *args)
    assert len(traces) == 2


def _attribute_of(holder, read=lambda holder: holder.scale):
    return lambda z: z * read(holder), lambda value: setattr(holder, "scale", value)


def _item_of(holder, key, read=None):
    return lambda z: z * (read(holder) if read else holder[key]), lambda value: operator.setitem(holder, key, value)


def _frozen():
    holder = SimpleNamespace()
    frozen = dataclasses.make_dataclass("Frozen", ["scale"], frozen=True)
    return lambda z: z * holder.part.scale, lambda value: setattr(holder, "part", frozen(value))


def _class_attribute():
    base = type("Base", (), {})
    instance = type("Child", (base,), {})()
    return lambda z: z * instance.scale, lambda value: setattr(base, "scale", value)


def _appearing(read):
    holder = SimpleNamespace()
    return lambda z: z * read(holder), lambda x: vars(holder).clear() if x == 2 else setattr(holder, "scale", x)


def _or_one(holder):
    try:
        return [holder].pop().scale
    except AttributeError:
        return 1


def _second_of(key, table):
    part = table[key]
    return part[1]


def _filled(collection, add, read):
    def change(value):
        collection.clear()
        for item in range(value):
            add(collection, item)

    return lambda z: z * read(collection), change


def _deep():
    innermost = outermost = [0]
    for _ in range(1500):
        outermost = [outermost]

    def function(z):
        found = [outermost].pop()
        while isinstance(found, list):
            found = found[0]
        return z * found

    return function, lambda value: operator.setitem(innermost, 0, value)


def _default(keyword):
    def by_position(z, scale=0):
        return z * scale

    def by_keyword(z, *, scale=0):
        return z * scale

    if keyword:
        return by_keyword, lambda value: by_keyword.__kwdefaults__.update(scale=value)
    return by_position, lambda value: setattr(by_position, "__defaults__", (value,))


def _mutable_default():
    def function(z, scales=[0]):  # noqa: B006
        return z * scales[0]

    return function, lambda value: operator.setitem(function.__defaults__[0], 0, value)


def _as_function(make, kind=Config):
    config = kind()
    return make(config), lambda value: setattr(config, "scale", value)


def _helpers():
    table = {}
    return lambda z: table["act"][0](z), lambda x: table.update(act=[np.abs if x == 2 else lambda z: z * x])


def _rebound_method():
    kind = type("Layer", (), {})
    layer = kind()
    return lambda z: layer.act(z), lambda value: setattr(kind, "act", lambda self, z: z * value)


def _context_variable():
    variable = contextvars.ContextVar("scale")
    return lambda z: z * variable.get(), variable.set


def _identity():
    holder, first, second = SimpleNamespace(), object(), object()
    return lambda z: z * ([holder.mark] == [first]), lambda x: setattr(holder, "mark", first if x == 2 else second)


def _enum():
    holder = SimpleNamespace()
    return lambda z: z * holder.mode.value, lambda value: setattr(holder, "mode", Mode(value))


def _weak():
    config = Config()
    reference = weakref.ref(config)
    return lambda z: z * reference().scale, lambda value: setattr(config, "scale", value)


def _function_attribute():
    def function(z):
        return z * function.scale

    return function, lambda value: setattr(function, "scale", value)


# Each makes a function, and a way to change what it reads.
STATE = {
    "namespace": lambda: _attribute_of(SimpleNamespace()),
    "slots": lambda: _attribute_of(Slotted()),
    "__getattr__": lambda: _attribute_of(Forwarding()),
    "__getattribute__": lambda: _attribute_of(Renaming(), lambda holder: holder.factor),
    "object.__getattribute__": lambda: _attribute_of(Slotted(), lambda x: object.__getattribute__(x, "scale")),
    "thread-local": lambda: _attribute_of(threading.local()),
    "escaped thread-local": lambda: _attribute_of(threading.local(), _or_one),
    "class": lambda: _attribute_of(type("Settings", (), {})),
    "inherited": _class_attribute,
    "frozen": _frozen,
    "hasattr": lambda: _appearing(lambda holder: hasattr(holder, "scale")),
    "getattr's default": lambda: _appearing(lambda holder: getattr(holder, "scale", 1)),
    "AttributeError": lambda: _appearing(_or_one),
    "dict": lambda: _item_of({}, "scale"),
    "dict.get": lambda: _item_of({}, "scale", lambda table: table.get("scale", 1)),
    "dict.values": lambda: _item_of({}, "scale", lambda table: sum(table.values())),
    "list": lambda: _item_of([0, 0], -1),
    "deque": lambda: _item_of(collections.deque([0]), 0),
    "UserDict": lambda: _item_of(collections.UserDict(), "scale"),
    "ChainMap": lambda: _item_of(collections.ChainMap(), "scale"),
    "Counter": lambda: _item_of(collections.Counter(), "scale"),
    "bytearray": lambda: _item_of(bytearray(1), 0),
    "array": lambda: _item_of(array.array("d", [0]), 0),
    "element": lambda: _item_of(np.zeros(3), 1),
    "element of a row": lambda: _item_of(np.zeros((2, 3)), (1, 2), lambda table: table[1][2]),
    "sum of an array": lambda: _item_of(np.zeros(3000), 1, lambda table: table.sum()),
    "float of an array": lambda: _item_of(np.zeros(()), (), float),
    "view in a variable": lambda: _item_of(np.zeros((1, 2)), (0, 1), functools.partial(_second_of, 0)),
    "slice in a variable": lambda: _item_of([0, 0], 1, functools.partial(_second_of, slice(2))),
    "length": lambda: _filled([], list.append, len),
    "membership": lambda: _filled(set(), set.add, lambda items: 2 in items),
    "key": lambda: _filled({}, dict.setdefault, lambda items: 2 in items),
    "deep": _deep,
    "default": lambda: _default(False),
    "keyword default": lambda: _default(True),
    "mutable default": _mutable_default,
    "partial": lambda: _as_function(lambda config: functools.partial(scaled, config=config)),
    "bound method": lambda: _as_function(lambda config: config.apply),
    "super": lambda: _as_function(lambda config: config.apply, Derived),
    "callable object": lambda: _as_function(lambda config: config),
    "cached object": lambda: _as_function(
        lambda c: (get := functools.cache(lambda: c))() and (lambda z: z * get().scale)
    ),
    "helper in a table": _helpers,
    "rebound method": _rebound_method,
    "context variable": _context_variable,
    "identity": _identity,
    "enum": _enum,
    "weak reference": _weak,
    "function's attribute": _function_attribute,
}


@pytest.mark.parametrize("name", STATE)
def test_a_change_is_seen_and_an_earlier_state_finds_its_trace(name, traces):
    function, change = STATE[name]()
    fused = fuse(function)
    for value in (2, 3, 2, 3):
        change(value)
        check(fused, function)
    assert len(traces) == 2


def test_equal_values_of_other_types_and_signs_are_changes():
    holder = SimpleNamespace()
    fused = fuse(lambda z: (z > 0) * holder.scale * [holder.scales].pop()[0])
    for first, second in itertools.product((True, 1, 1.0, 0.0, -0.0, np.float32(0), np.float32(-0.0)), repeat=2):
        holder.scale, holder.scales = first, [second]
        found, expected = fused(A, B), (A @ B > 0) * first * second
        assert (found.dtype, found.tobytes()) == (expected.dtype, expected.tobytes())


def imports_a_module(z):
    import some_settings

    return z * some_settings.SCALE


def imports_a_name(z):
    from some_settings import SCALE

    return z * SCALE


def test_what_follows_a_first_import_is_watched(monkeypatch):
    def function(z):
        __import__("colorsys")
        return scaled(z, config)

    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    config, fused = Config(), fuse(function)
    for config.scale in (2, 3):
        check(fused, function)


def test_other_modules(settings, traces):
    helper = settings.scale
    functions = (
        lambda z: z * settings.SCALE,
        lambda z: z * settings.scale(),
        lambda z: z * helper(),
        lambda z: z * sys.modules["some_settings"].SCALE,
        imports_a_module,
        imports_a_name,
    )
    for function in functions:
        fused = fuse(function)
        for settings.SCALE in (2, 3, 2):
            settings.STEP += 1
            check(fused, function)
    assert len(traces) == 2 * len(functions)


@pytest.mark.parametrize(
    "read", [lambda: os.environ["SCALE"], lambda: os.environ.get("SCALE", "1"), lambda: os.getenv("SCALE")]
)
def test_the_environment(read, monkeypatch, traces):
    fused = fuse(lambda z: z * int(read()))
    for step, scale in enumerate("2323"):
        monkeypatch.setenv("SCALE", scale)
        monkeypatch.setenv("STEP", str(step))
        np.testing.assert_array_equal(fused(A, B), A @ B * int(scale))
    assert len(traces) == 2


def test_a_helper_that_is_dispatched_by_type():
    config = Config()
    fused = fuse(function := functools.singledispatch(lambda z: z * config.scale))
    for config.scale in (2, 2, 2, 3, 3):
        check(fused, function)


def test_a_cached_helper_is_as_stale_as_it_is_plainly(settings):
    helper = functools.lru_cache(settings.scale)
    fused = fuse(function := lambda z: z * helper())
    for settings.SCALE, clears in itertools.product((2, 3, 4), (False, True, False, False)):
        if clears:
            helper.cache_clear()
        check(fused, function)


def test_what_was_not_read_does_not_retrace(traces):
    options = {"scale": 2, "step": 0, "history": []}
    config = SimpleNamespace(options=options, verbose=False, step=0, generator=np.random.default_rng())

    def scale_in(table):
        return table["scale"]

    def function(z):
        logging.getLogger("test_state").debug("tracing")
        table = config.options
        if config.verbose:
            print(config.step, config.generator.random())
        return z * scale_in(table) * table.get("shift", 1) if config.generator is not None else z

    fused = fuse(function)
    for config.step in range(3):
        options["step"] += 1
        options["history"].append(object())
        check(fused, function)
    assert len(traces) == 1


def test_each_thread_sees_its_own_state():
    local, found = threading.local(), {}
    fused = fuse(lambda z: z * local.scale)

    def run(scale):
        local.scale = scale
        found[scale] = all(np.array_equal(fused(A, B), A @ B * scale) for _ in range(20))

    threads = [threading.Thread(target=run, args=(scale,)) for scale in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert found == dict.fromkeys(range(4), True)


def test_a_function_that_changes_state_runs_on_every_call():
    config, log, count = Config(), [], 0

    def counts_in_an_attribute(z):
        config.step += 1
        return z * config.step

    def counts_in_a_variable(z):
        nonlocal count
        count += 1
        return z * count

    def counts_in_a_list(z):
        log.append(None)
        return z * len(log)

    for fused in map(fuse, (counts_in_an_attribute, counts_in_a_variable, counts_in_a_list)):
        for step in (1, 2, 3):
            np.testing.assert_array_equal(fused(A, B), A @ B * step)


def test_a_write_is_skipped_only_if_it_would_change_nothing(traces):
    config = Config()

    def function(z):
        config.step = 1
        return z

    fused = fuse(function)
    for _ in range(3):
        config.step = 0
        for _ in range(3):
            fused(A, B)
            assert config.step == 1
    assert len(traces) == 4


def test_a_counter_is_refused_where_one_call_would_count_twice():
    config = Config()

    def function(z, limit):
        config.step += 1
        return z * config.step if limit > 0 else z

    with pytest.raises(postlude.UnsupportedError, match="changes Python state each time"):
        fuse(function)(A, B, 1)


def test_caches_may_be_filled_on_either_side_of_a_needed_number():
    before, after = functools.cache(lambda: 2), functools.cache(lambda: 3)

    def function(z, limit):
        z = z * before()
        if limit > 0:
            z = z + after()
        return z

    check(fuse(function), function, 1)


def test_a_callable_object_may_be_its_own_argument():
    class Layer(Config):
        def __call__(self, z, other):
            return z * self.scale + other.scale

    fused = fuse(layer := Layer())
    check(fused, layer, layer)
    layer.scale = 3
    check(fused, layer, Layer())


def test_a_value_that_is_computed_once_settles(traces):
    class Lazy:
        scale = functools.cached_property(lambda self: 3)

    lazy = Lazy()
    fused = fuse(function := lambda z: z * lazy.scale)
    for _ in range(4):
        check(fused, function)
    assert len(traces) == 2
    lazy.scale = 5
    check(fused, function)


GENERATOR, RANDOM, COUNT = np.random.default_rng(), random.Random(), itertools.count()
NUMBERS = (number for number in itertools.count())


@pytest.mark.parametrize(
    "function",
    [
        lambda z: z * random.random(),
        lambda z: z * random.uniform(0, 1),
        lambda z: z * RANDOM.gauss(0, 1),
        lambda z: z * random.Random().random(),
        lambda z: z * np.random.rand(),
        lambda z: z + np.random.rand(4),
        lambda z: z + np.random.standard_normal(z.shape),
        lambda z: z * np.random.default_rng().random(),
        lambda z: z * GENERATOR.random(),
        lambda z: z * os.urandom(1)[0],
        lambda z: z * next(COUNT),
        lambda z: z * next(NUMBERS),
        lambda z: z * time.time(),
        lambda z: z * datetime.datetime.now().second,
        lambda z: z * os.path.getsize(__file__),
    ],
)
def test_what_cannot_be_watched_is_refused(function):
    with pytest.raises(postlude.UnsupportedError, match="cannot be watched") as refusal:
        fuse(function)(A, B)
    assert f"test_state.py:{function.__code__.co_firstlineno}:" in str(refusal.value)


def test_a_fused_call_inside_the_function_is_refused():
    inner = fuse(scaled)
    with pytest.raises(postlude.UnsupportedError, match="fused call of its own"):
        fuse(lambda z: z * inner(A, B, Config())[0, 0])(A, B)


def test_a_generator_that_the_function_seeds_is_a_constant(traces):
    fused = fuse(function := lambda z: z * np.random.default_rng(1).random() + random.Random(2).randint(0, 9))
    for _ in range(2):
        np.testing.assert_allclose(fused(A, B), function(A @ B))
    assert len(traces) == 1


@pytest.mark.parametrize(
    "wrap",
    [
        lambda config: config,
        lambda config: config.apply,
        lambda config: lambda z: z * config.scale,
        lambda config: lambda z, kept=config: z * kept.scale,
        lambda config: functools.partial(scaled, config=config),
    ],
)
def test_new_objects_share_a_trace_and_none_stays_alive(wrap, traces):
    fused, watched = fuse(function := lambda z, act: act(z)), []
    for call in range(200):
        config = Config(call % 2, call)
        config.weights = np.ones(3)
        check(fused, function, wrap(config))
        watched += weakref.ref(config), weakref.ref(config.weights)
    del config
    gc.collect()
    assert not any(alive() is not None for alive in watched)
    assert len(traces) == 2


def test_one_object_in_two_places_differs_from_two_objects():
    fused = fuse(function := lambda z, x, y: z * x.scale + y.scale + (id(x) == id(y)))
    first, second = Config(2), Config(2)
    for pair in ((first, first), (first, second), (first, Config(3)), (second, second)):
        check(fused, function, *pair)


def test_a_debugger_still_sees_each_line():
    class Stepper(bdb.Bdb):
        def user_line(self, frame):
            if frame.f_code is through_a_loop.__code__:
                lines.append(frame.f_lineno - frame.f_code.co_firstlineno)

    config, fused, lines, outer = Config(), fuse(through_a_loop), [], sys.gettrace()
    try:
        Stepper().runcall(fused, A, B, config)
    finally:
        sys.settrace(outer)
    assert lines == [1, 2, 1, 3]
    config.scale = 3
    check(fused, through_a_loop, config)


def test_a_trace_that_a_debugger_took_over_is_not_kept():
    def function(z, config):
        sys.settrace(None)  # as `breakpoint()` and then "continue" do
        return scaled(z, config)

    config, fused = Config(), fuse(function)
    for config.scale in (2, 3):
        np.testing.assert_array_equal(fused(A, B, config), A @ B * config.scale)


def test_a_profiler_still_sees_the_function():
    with cProfile.Profile() as profile:
        fuse(scaled)(A, B, Config())
    assert scaled.__code__ in [entry.code for entry in profile.getstats()]
