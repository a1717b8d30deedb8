"""Makes a fork wait for the imports that a first call in another thread has begun.

Python gives each module a lock while it is being imported, and a forked child has no thread that would release it.
"""

import _imp
import importlib
import logging  # noqa: F401
import os
import threading
import time

_IMPORTED_BY_CALLS = frozenset({"postlude", "torch", "numpy", "ml_dtypes"})
_LONGEST_WAIT = 60  # seconds, in case that import is itself waiting for the thread that forks


def _is_importing_elsewhere() -> bool:
    # sys.modules would miss a module that is still being looked for.
    locks = importlib._bootstrap._module_locks.copy()  # type: ignore[attr-defined]
    ours = [reference() for name, reference in locks.items() if name.split(".")[0] in _IMPORTED_BY_CALLS]
    return any(lock is not None and lock.owner != threading.get_ident() for lock in ours)


def _wait() -> None:
    """Returns with the interpreter's import lock held, so that no thread starts another import before the fork."""
    deadline = time.monotonic() + _LONGEST_WAIT
    _imp.acquire_lock()
    while _is_importing_elsewhere() and time.monotonic() < deadline:
        _imp.release_lock()
        time.sleep(0.005)
        _imp.acquire_lock()


def wait_for_imports_at_forks() -> None:
    # Later hooks run first. `logging` is imported above so that its hook, which takes a lock that imports need, runs
    # after this one.
    os.register_at_fork(before=_wait, after_in_parent=_imp.release_lock, after_in_child=_imp.release_lock)
