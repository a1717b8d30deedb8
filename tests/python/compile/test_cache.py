"""The disk cache, as processes meet it. tests/cpp/disk_cache_test.cpp has eviction, and faults in writing."""

import os
import re
import signal

import pytest

from processes import PLUS_1, PLUS_2, Processes, reported, script

COMPILED, FOUND = {"compiles": 1, "disk_hits": 0}, {"compiles": 0, "disk_hits": 1}


@pytest.fixture
def cache(tmp_path):
    return tmp_path / 'it\'s a "cache" $HOME \\'


@pytest.fixture
def process(cache):
    return Processes(cache)


def test_a_second_process_compiles_nothing_and_mixes_nothing_up(process):
    code = "report(plus(1), plus(2), plus(1))"
    assert process(code) == [PLUS_1, PLUS_2, PLUS_1, {"compiles": 2, "disk_hits": 0}]
    assert process(code) == [PLUS_1, PLUS_2, PLUS_1, {"compiles": 0, "disk_hits": 2}]


def test_racing_processes_leave_one_good_cache(process, cache):
    racers = [process.start("report(plus(1))") for _ in range(3)]
    assert [reported(racer)[0] for racer in racers] == [PLUS_1] * 3
    assert {entry.suffix for entry in cache.iterdir()} == {".postlude"}
    assert process("report(plus(1))") == [PLUS_1, FOUND]


def test_a_process_that_is_killed_while_compiling_spoils_nothing(process, tmp_path):
    compiler = script(tmp_path / "c++", 'c++ "$@"; case "$KILL $*" in yes*-lm*) kill -KILL 0;; esac')
    victim = process.start("plus(1)", CXX=compiler, KILL="yes")
    victim.communicate()
    assert victim.returncode == -signal.SIGKILL
    assert process("report(plus(1))", CXX=compiler) == [PLUS_1, COMPILED]


def flipped(entry):
    return entry[:-1000] + bytes([entry[-1000] ^ 1]) + entry[-999:]


def edited(pattern):
    """Changes one letter, which leaves a whole entry that has the right name and is for something else."""
    return lambda entry: re.sub(pattern, lambda found: found[0][:-1] + b"_", entry, count=1)


def test_damaged_and_foreign_entries_are_rebuilt(process, cache):
    process("report(plus(1))")
    (kernel,) = (entry for entry in cache.iterdir() if b"static void epilogue" in entry.read_bytes())
    from_another_processor, from_another_version = edited(rb"(flags|Features)\s*: \w"), edited(rb"namespace kernel")
    for damage in (flipped, lambda entry: entry[:-1000], from_another_processor, from_another_version):
        kernel.write_bytes(damage(kernel.read_bytes()))
        assert process("report(plus(1))") == [PLUS_1, COMPILED]
    assert process("report(plus(1))") == [PLUS_1, FOUND]


def test_an_upgraded_compiler_builds_its_own(process, tmp_path):
    for version in ("9", "10"):
        compiler = script(tmp_path / "c++", f'exec c++ "$@" # version {version}')
        assert process("report(plus(1))", CXX=compiler) == [PLUS_1, COMPILED]


def test_a_cache_that_cannot_be_made_warns_once(process, cache):
    cache.write_text("a file is in the way")
    assert process("report(plus(1))", warning="Not a directory") == [PLUS_1, COMPILED]


def test_a_cache_that_others_can_write_to_is_neither_read_nor_built_in(process, cache):
    process("report(plus(1))")
    cache.chmod(0o777)
    os.utime(cache, (0, 0))
    assert process("report(plus(1))", warning="another user can write") == [PLUS_1, COMPILED]
    assert cache.stat().st_mtime == 0


def test_a_folder_that_is_swapped_for_another_is_not_loaded_from(process, tmp_path):
    """Anyone who can write to one of its ancestors could do what this compiler does."""
    commands = """
        c++ "$@" || exit
        for word; do case $word in *.cpp) source=$(realpath "$word");; esac; done
        grep -q "static void epilogue" "$source" || exit 0
        folder=${source%/*}
        mv "$folder" "$0.moved" && mkdir "$folder" && echo planted > "$folder/kernel.so"
    """
    compiler = script(tmp_path / "c++", commands)
    assert process("report(plus(1))", CXX=compiler) == [PLUS_1, COMPILED]
    assert os.path.exists(compiler + ".moved")


def test_no_code_is_mapped_from_the_cache(process, cache):
    """On NFS, another machine could delete such a file from under the process."""
    code = "report(plus(1), plus(2), len(os.listdir('/proc/self/fd')), open('/proc/self/maps').read())"
    *results, descriptors, maps, _ = process(code)
    assert results == [PLUS_1, PLUS_2]
    assert str(cache) not in maps
    assert descriptors == process("report(len(os.listdir('/proc/self/fd')))")[0]
