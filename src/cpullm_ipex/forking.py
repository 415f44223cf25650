"""Fork handlers. A child has only the forking thread, so other threads' work there never ends.

Both registries hold weak references, which leaves an object's lifetime unchanged.
"""

import contextlib
import functools
import itertools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

_keys = itertools.count()
_locks: dict[int, weakref.ref[Any]] = {}
_child_handlers: dict[int, tuple[weakref.ref[Any], Callable[[Any], None]]] = {}
_forking_thread = threading.local()  # several threads may fork at once


def hold_during_fork(lock: contextlib.AbstractContextManager[Any]) -> None:
    """Make `fork` wait for `lock`, so that the child gets it unlocked and its data consistent.

    Locks are acquired in reverse order of registration: register an inner lock first.
    """
    key = next(_keys)
    _locks[key] = weakref.ref(lock, functools.partial(_locks.pop, key))


def call_in_child(method: Any) -> None:
    """Call the bound `method` in each forked child, for as long as its object is alive."""
    key = next(_keys)
    # A WeakMethod's callback raises at exit, when the object and its class are freed together.
    owner = weakref.ref(method.__self__, functools.partial(_child_handlers.pop, key))
    _child_handlers[key] = owner, method.__func__


def _acquire_locks() -> None:
    _forking_thread.held_locks = contextlib.ExitStack()
    for reference in reversed(_locks.copy().values()):
        if (lock := reference()) is not None:
            _forking_thread.held_locks.enter_context(lock)


def _release_locks() -> None:
    _forking_thread.held_locks.close()


def _reset_child() -> None:
    _release_locks()
    for reference, function in _child_handlers.copy().values():
        if (owner := reference()) is not None:
            function(owner)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_acquire_locks, after_in_parent=_release_locks, after_in_child=_reset_child
    )
