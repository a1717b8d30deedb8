"""The loop IR and the copy pass."""

import numpy as np
import pytest

import postlude
from postlude import loops
from random_nests import RandomNest

PAD = """
def pad(src: f16[64], dst: f32[32], n: int):
    with pragma("copy"):
        for i in range(4):
            for j in range(8):
                dst[8 * i + j] = f32(src[16 * i + j - 1]) if 1 <= j and j < n else 0.0
"""


def nest(*lines, pragma="copy"):
    """Each line that ends in a colon holds all of those after it."""
    text = f'def f(src: f16[64], dst: f32[64], index: i32[4], n: int):\n with pragma("{pragma}"):\n'
    depth = 2
    for line in lines:
        text += " " * depth + line + "\n"
        depth += line.endswith(":")
    return loops.parse(text)


def written(program, n=3, **functions):
    dst = -np.arange(100, 164, dtype=np.float32)
    program.run(src=np.arange(1, 65, dtype=np.float16), dst=dst, index=np.int32([3, 0, 2, 1]), n=n, **functions)
    return dst.tolist()


def numbers(expressions):
    return [int(x) for x in expressions]


def side(region):
    return int(region.offset), numbers(region.shape), numbers(region.strides)


def matched(*lines):
    program = nest(*lines)
    result = loops.inject_copies(program)
    assert result.declined == []
    assert "pragma" not in str(result.program)
    for n in range(-1, 7):
        assert written(result.program, n) == written(program, n)
    (copy,) = result.copies
    return copy


LOOP, INNER = "for i in range(4):", "for j in range(3):"

# The nest, and then the source's and the destination's offset, shape and strides.
UNPADDED = {
    "plain": ([LOOP, INNER, "dst[3 * i + j] = src[8 * i + j + 2]"], (2, [4, 3], [8, 1]), (0, [4, 3], [3, 1])),
    "transposed": ([LOOP, INNER, "dst[3 * i + j] = src[i + j * 4]"], (0, [4, 3], [1, 4]), (0, [4, 3], [3, 1])),
    "broadcast": ([LOOP, INNER, "dst[3 * i + j] = src[j]"], (0, [4, 3], [0, 1]), (0, [4, 3], [3, 1])),
    "reversed": ([LOOP, "dst[i] = src[3 - i]"], (3, [4], [-1]), (0, [4], [1])),
    "strided": ([LOOP, "dst[i] = src[2 * i]"], (0, [4], [2]), (0, [4], [1])),
    "factored": ([LOOP, "dst[-(-i)] = src[2 * (i + 1) + i]"], (2, [4], [3]), (0, [4], [1])),
    "a start above zero": (["for i in range(2, 5):", "dst[i] = src[2 * i]"], (4, [3], [2]), (2, [3], [1])),
    "extent 0": (["for i in range(0):", "dst[0] = src[99]"], (99, [0], [0]), (0, [0], [0])),
    "a negative extent": (["for i in range(3, 1):", "dst[i] = src[i]"], (3, [0], [1]), (3, [0], [1])),
    "extent 1": (["for i in range(1):", "dst[2] = src[i]"], (0, [1], [1]), (2, [1], [0])),
    "no loop": (["dst[3] = src[5]"], (5, [1], [0]), (3, [1], [0])),
    "guarded": ([LOOP, "if i < 3:", "dst[i] = src[i]"], (0, [3], [1]), (0, [3], [1])),
    "guarded between loops": (
        [LOOP, "if i > 1:", INNER, "dst[3 * i + j] = src[i]"],
        (2, [2, 3], [1, 0]),
        (6, [2, 3], [3, 1]),
    ),
    "disjoint in one buffer": ([LOOP, "dst[i + 4] = dst[i]"], (0, [4], [1]), (4, [4], [1])),
    "interleaved in one buffer": ([LOOP, "dst[2 * i] = dst[2 * i + 1]"], (1, [4], [2]), (0, [4], [2])),
}


@pytest.mark.parametrize("name", UNPADDED)
def test_copies_without_padding(name):
    lines, source, destination = UNPADDED[name]
    copy = matched(*lines)
    assert (side(copy.source), side(copy.destination)) == (source, destination)
    assert numbers(copy.pad_before) == numbers(copy.pad_after) == [0] * len(source[1])


# Of six iterations, how many come before those that load, and how many load.
CONDITIONS = {
    "i < 4": (0, 4),
    "i <= 4": (0, 5),
    "i > 1": (2, 4),
    "i >= 1": (1, 5),
    "4 > i": (0, 4),
    "i == 2": (2, 1),
    "i != 0": (1, 5),
    "i != 5": (0, 5),
    "1 <= i < 4": (1, 3),
    "i > 0 and i > 1 and i < 5": (2, 3),
    "not i < 2": (2, 4),
    "not (i < 1 or i > 3)": (1, 3),
    "2 * i < 5": (0, 3),
    "2 * i >= 5": (3, 3),
    "5 - 2 * i > 0": (0, 3),
    "3 * i == 6": (2, 1),
    "2 * i == 5": (3, 0),
    "i >= 9": (6, 0),
    "i < -2": (0, 0),
    "4 < i < 2": (5, 0),
}


@pytest.mark.parametrize("condition", CONDITIONS)
@pytest.mark.parametrize("select", ["src[2 * i + 1] if {} else -1.5", "-1.5 if not ({}) else src[2 * i + 1]"])
def test_a_select_pads_the_source(condition, select):
    before, inside = CONDITIONS[condition]
    copy = matched("for i in range(6):", "dst[i] = " + select.format(condition))
    assert (side(copy.source), side(copy.destination)) == ((1 + 2 * before, [inside], [2]), (0, [6], [1]))
    assert (numbers(copy.pad_before), numbers(copy.pad_after)) == ([before], [6 - before - inside])
    assert float(copy.pad_value) == -1.5


@pytest.mark.parametrize("condition", CONDITIONS)
def test_an_if_clips_both_sides(condition):
    before, inside = CONDITIONS[condition]
    copy = matched("for i in range(6):", f"if {condition}:", "dst[i] = src[2 * i]")
    assert (side(copy.source), side(copy.destination)) == ((2 * before, [inside], [2]), (before, [inside], [1]))


@pytest.mark.parametrize("value", ["f32(src[i]) if i < 3 else 0.1", "f32(src[i] if i < 3 else 0.1)"])
def test_a_cast_inside_or_outside_the_select(value):
    copy = matched(LOOP, f"dst[i] = {value}")
    assert (copy.source.buffer, copy.source.dtype) == ("src", "f16")
    assert (copy.destination.buffer, copy.destination.dtype) == ("dst", "f32")
    assert float(copy.pad_value) == float(np.float32(0.1))


SYMBOLIC = {
    "extent": ["for i in range(n):", "dst[i] = src[i]"],
    "start": ["for i in range(n, n + 2):", "dst[i + 1] = src[i + 1]"],
    "source stride": [LOOP, "dst[i] = src[n * i + 3]"],
    "destination stride, which may be 0": [LOOP, "dst[n * i + 3] = src[i]"],
    "bounds": [LOOP, "dst[i] = src[i] if n - 2 <= i < n else 0"],
    "scaled bound": [LOOP, "dst[i] = src[i] if 2 * i < n else 0"],
    "clip and pad": [LOOP, "if i < n:", "dst[i] = src[i] if i > 0 else n"],
    "outer condition in a select": [LOOP, INNER, "dst[3 * i + j] = src[j] if n % 2 == 0 or n > 4 else 0"],
    "outer condition in an if": ["if n > 2:", "dst[0] = src[n - 3]"],
}


@pytest.mark.parametrize("name", SYMBOLIC)
def test_symbolic_copies(name):
    copy = matched(*SYMBOLIC[name])
    regions = copy.source, copy.destination
    with pytest.raises(postlude.ArgumentError, match="not a constant"):
        [side(region) for region in regions]


DECLINED = {
    "a square": ([LOOP, "dst[i] = src[i * i]"], "not affine"),
    "a remainder": ([LOOP, "dst[i] = src[i % 3]"], "not affine"),
    "a gather": ([LOOP, "dst[i] = src[index[i]]"], "not affine"),
    "a scatter": ([LOOP, "dst[index[i]] = src[i]"], "not affine"),
    "arithmetic": ([LOOP, "dst[i] = src[i] + 1"], "arithmetic on the loaded value"),
    "a diagonal": ([LOOP, INNER, "dst[3 * i + j] = src[j] if i + j < 4 else 0"], "couples loop variables"),
    "a hole": ([LOOP, "dst[i] = src[i] if i != 2 else 0"], "leaves holes"),
    "two ends": ([LOOP, "if i < 1 or i > 2:", "dst[i] = src[i]"], "holes"),
    "a varying pad": ([LOOP, "dst[i] = src[i] if i < 2 else i"], "pad value i depends on a loop variable"),
    "a triangle": ([LOOP, "for j in range(i):", "dst[4 * i + j] = src[j]"], "extent of j depends on"),
    "one place": ([LOOP, "dst[0] = src[i]"], "written twice"),
    "overlapping rows": ([LOOP, INNER, "dst[2 * i + j] = src[3 * i + j]"], "written twice"),
    "a shift in place": ([LOOP, "dst[i + 1] = dst[i]"], "may overlap"),
    "an unknown shift": ([LOOP, "dst[i + n] = dst[i]"], "may overlap"),
    "two stores": ([LOOP, "dst[i] = src[i]", "dst[i + 4] = src[i]"], "more than one store"),
    "a fill": ([LOOP, "dst[i] = 1"], "a fill"),
    "two loads": ([LOOP, "dst[i] = src[i] if i < 2 else src[0]"], "both arms"),
    "a loaded condition": ([LOOP, "dst[i] = src[i] if index[i] > 1 else 0"], "reads memory"),
    "a third dtype": ([LOOP, "dst[i] = i8(src[i])"], "rounded through i8"),
    "nothing": ([LOOP, "pass"], "something other than"),
}


@pytest.mark.parametrize("name", DECLINED)
def test_what_is_not_a_copy_is_left_with_a_reason(name):
    lines, reason = DECLINED[name]
    program = nest(*lines)
    result = loops.inject_copies(program)
    assert (result.copies, str(result.program)) == ([], str(program))
    (sentence,) = result.declined
    assert reason in sentence


# The first four elements of dst afterwards. They start as -100 to -103, and src counts from 1.
KNOWN_FAULTS = {
    "a guarded copy": ([LOOP, "if i < 3: dst[i] = src[i]"], [1, 2, 3, -103]),
    "an equality bound": (["for i in range(2): dst[i] = src[0] if i == 1 else 0"], [0, 1, -102, -103]),
    "no loop": (["dst[3] = src[5]"], [-100, -101, -102, 6]),
    "padding is filled": (["for i in range(2): dst[i] = src[i] if i < 1 else 0"], [1, 0, -102, -103]),
    "a stride is kept": ([LOOP, "dst[i] = src[2 * i]"], [1, 3, 5, 7]),
}


@pytest.mark.parametrize("name", KNOWN_FAULTS)
def test_faults_that_other_copy_passes_shipped(name):
    lines, expected = KNOWN_FAULTS[name]
    result = loops.inject_copies(nest(*lines))
    assert len(result.copies) == 1
    assert written(result.program)[:4] == expected


def test_a_padded_converting_copy_agrees_with_numpy():
    src, dst = np.arange(64, dtype=np.float16), np.full(32, np.nan, np.float32)
    loops.inject_copies(loops.parse(PAD)).program.run(src=src, dst=dst, n=6)
    np.testing.assert_array_equal(dst.reshape(4, 8), np.pad(src.reshape(4, 16)[:, :5], [(0, 0), (1, 2)]))


def test_only_the_named_pragma_is_touched():
    program = nest(LOOP, "dst[i] = src[i]", pragma="dma")
    result = loops.inject_copies(program)
    assert (result.copies, result.declined, str(result.program)) == ([], [], str(program))
    assert len(loops.inject_copies(program, pragma="dma").copies) == 1


def test_a_callback_names_the_intrinsic_or_declines():
    program = nest(LOOP, "dst[i] = src[i]")
    named = loops.inject_copies(program, lower=lambda copy: loops.intrinsic(copy, name="bulk"))
    assert 'intrinsic("bulk"' in str(named.program)
    declined = loops.inject_copies(program, lower=lambda copy: None)
    assert (declined.copies, str(declined.program)) == ([], str(program))
    assert "callback declined" in declined.declined[0]


def test_a_callback_may_return_a_call():
    def lower(copy):
        return loops.statement(
            f"move(dst, {copy.destination.offset}, src, {copy.source.offset}, {copy.source.shape[0]})"
        )

    def move(dst, to, src, start, count):
        dst[to : to + count] = src[start : start + count]

    program = nest("for i in range(n):", "dst[i + 2] = src[i + n]")
    lowered = loops.inject_copies(program, lower=lower).program
    assert written(lowered, move=move) == written(program)
    with pytest.raises(postlude.ArgumentError, match="calls move"):
        written(lowered)


def test_a_callback_may_return_several_statements():
    replacement = loops.statement("dst[0] = n\nfor k in range(1, 3):\n  dst[k] = k / 2")
    assert written(loops.inject_copies(nest("dst[0] = src[0]"), lower=lambda _: replacement).program)[:3] == [3, 0.5, 1]


@pytest.mark.parametrize(
    ("lower", "error", "message"),
    [
        (lambda copy: "dst[0] = 1", postlude.ArgumentError, "statement or None"),
        (lambda copy: loops.statement("dst[i] = 1"), postlude.UnsupportedError, "i is not defined"),
        (lambda copy: loops.intrinsic(copy, 'a"b'), postlude.ArgumentError, "double quote"),
        (lambda copy: 1 / 0, ZeroDivisionError, "by zero"),
    ],
)
def test_a_bad_callback(lower, error, message):
    with pytest.raises(error, match=message):
        loops.inject_copies(nest(LOOP, "dst[i] = src[i]"), lower=lower)


@pytest.mark.parametrize(
    "expression",
    [
        "n - (2 - n) * -n",
        "-n // 2 + -n % 2 + n / 4",
        "min(n, 2) - max(-n, 1e-3)",
        "(n < 2) < 1",
        "not n > 5 and (n < 1 or 2 < n <= 3)",
        "(1 if n else 2) if n < 0 else 3 if n == 3 else 4",
        'float("-inf")',
    ],
)
def test_expressions_mean_what_they_do_in_python_and_print_back(expression):
    program = nest(f"dst[0] = {expression}")
    again = loops.parse(str(program))
    assert str(again) == str(program)
    assert written(program)[0] == written(again)[0] == np.float32(eval(expression, {"n": 3}))


def test_branches_comments_and_a_margin():
    program = loops.parse("""
        def signs(dst: i8[n], n: int):  # a size may name a parameter
            for i in range(n):

                if i < 1: dst[i] = -1
                elif i == 1:
                    pass
                else:
                    dst[i] = (1 +
                        i)
    """)
    dst = np.full(4, 9, np.int8)
    loops.parse(str(program)).run(dst=dst, n=4)
    assert dst.tolist() == [-1, 9, 3, 4]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("dst[0] += 1", "line 3: expected '='"),
        ("while n: pass", "line 3: expected a store"),
        ("for i in range(0, 4, 2): pass", "range takes"),
        ("dst[0] = sin(1)", "expected min, max or a cast"),
        ("dst[0] = (1", "expected '\\)'"),
        ("dst[0] = 99999999999999999999", "not a 64-bit"),
        ("dst[0] = x", "x is not defined"),
        ("dst[0] = src", "needs an index"),
        ("n[0] = 1", "n is not a buffer"),
        ("for n in range(2): pass", "hides another name"),
        pytest.param("dst[0] = " + "(" * 5000 + "1" + ")" * 5000, "limit of nesting 200", id="deep"),
        pytest.param("dst[0] = 1" + " + n" * 5000, "limit of 1000 chained", id="long"),
        pytest.param("#" * 2**20, "limit of 1 MiB", id="large"),
    ],
)
def test_bad_text_is_refused(line, message):
    with pytest.raises(postlude.UnsupportedError, match=message):
        nest(line)


@pytest.mark.parametrize(
    ("store", "message"),
    [("dst[i] = src[i - 1]", r"src\[-1\] is out of bounds"), ("dst[61 + i] = src[i]", r"dst\[64\] is out of bounds")],
)
def test_every_access_is_checked_before_and_after_the_pass(store, message):
    program = nest(LOOP, store)
    for each in (program, loops.inject_copies(program).program):
        with pytest.raises(postlude.ArgumentError, match=message):
            written(each)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"src": np.zeros(63, np.float16)}, "64 float16 elements"),
        ({"src": np.zeros(64, np.float32)}, "64 float16 elements"),
        ({"src": np.zeros(128, np.float16)[::2]}, "contiguous"),
        ({"dst": np.frombuffer(bytes(128), np.float32)}, "read-only"),
        ({"n": 1.5}, "must be an integer"),
        ({"n": 2**70}, "64 bits"),
        ({"n": None}, "needs a value for n"),
        ({"m": 1}, "no parameter named m"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    arguments = {"src": np.zeros(64, np.float16), "dst": np.zeros(32, np.float32), "n": 6, **change}
    with pytest.raises(postlude.ArgumentError, match=message):
        loops.parse(PAD).run(**{name: value for name, value in arguments.items() if value is not None})


def test_random_nests_write_the_same_bytes_after_the_pass(pytestconfig):
    """A nest costs far less than a graph, so each seed of `--graphs` stands for fifty."""
    seeds = range(*(50 * int(x) for x in pytestconfig.getoption("graphs").split(":")))
    copies = 0
    for seed in seeds:
        generated = RandomNest(seed)
        before = loops.parse(generated.text)
        result = loops.inject_copies(before)
        assert len(result.copies) + len(result.declined) == 1
        copies += len(result.copies)
        programs = before, result.program, loops.parse(str(before)), loops.parse(str(result.program))
        for values in range(3):
            outcomes = set()
            for program in programs:
                arguments = generated.arguments([seed, values])
                program.run(**arguments)
                outcomes.add(arguments["src"].tobytes() + arguments["dst"].tobytes())
            assert len(outcomes) == 1, f"seed {seed}\n{before}\n{result.program}"
    assert copies > len(seeds) / 4, "too few nests matched to show anything"
