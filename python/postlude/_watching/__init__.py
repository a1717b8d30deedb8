"""Finds the Python state that a function reads while it is traced, so that a change to it retraces the function.

`hook` reports each line that is about to run, `bytecode` works out what the line reads, `state` follows those reads
through objects, and `guard` turns them into one function that later calls check. `watcher` joins the four.
"""
