"""The race of whole layers, on the CPU at small shapes. No time is asserted."""

import pytest
import torch

import layer_peers
import layers
import race_layers

QUICKLY = ["--device", "cpu", "--rounds", "1"]


def rows_of(output):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines() if line.startswith("| ")]


def test_a_failing_case_leaves_the_others_to_run(capsys):
    cases = ["q8_0:1x16x33", "int4", "int8"]  # the first K is not whole blocks
    words = ["--formats", "--shape", "2x64x128", "--only", *cases, "--peers", "eager", "pytorch", "--schedules", "1"]
    assert race_layers.main([*QUICKLY, *words]) == 1
    output, errors = capsys.readouterr()
    header, *rows = rows_of(output)
    assert [row[0] for row in rows] == ["int4:2x64x128", "int8:2x64x128"]
    assert all(len(row) == len(header) and all(row) for row in rows) and "WRONG" not in output
    assert "q8_0:1x16x33 failed: ValueError" in errors


def test_layers_race_with_no_peers(capsys):
    assert race_layers.main([*QUICKLY, "--only", "awq_decode:2x64x128", "--peers"]) == 0
    header, row = rows_of(capsys.readouterr().out)
    assert header[2:4] == ["Postlude", "Goal"] and row[3] == "0.48"


def test_the_check_sees_a_wrong_write_to_an_argument():
    def store(x, cache, factor=1):
        cache.copy_(x * factor)
        return x + 1

    inputs = torch.randn(4), torch.zeros(4)
    truth = layer_peers.Truth(layers.Layer("store", store, None, (), 1), inputs)
    truth.check(store, inputs)
    with pytest.raises(AssertionError, match="result 1 has a relative error"):
        truth.check(lambda x, cache: store(x, cache, 2), inputs)
    assert not inputs[1].any()
