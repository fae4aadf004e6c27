"""Saying where a plugin is when it has gone quiet, as one that hangs does."""

import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from oodbench.util.places import is_users_own

PATIENCE_SECONDS = 60.0


@contextmanager
def watched(what: str, sign_of_life: Callable[[], object] | None = None) -> Iterator[None]:
    """Write to stderr, ever more seldom, while `sign_of_life` stays the same.

    Without one, that is the innermost line of the user's own code that is running, if any is.
    Nothing is stopped, as slow work looks the same from outside.
    """
    thread, depth, done = threading.get_ident(), _depth() - 2, threading.Event()

    def whereabouts(anywhere: bool) -> str | None:
        stack = traceback.extract_stack(sys._current_frames()[thread])
        frames = [frame for frame in stack[depth:] if is_users_own(frame.filename)]
        places = [f"{f.name}, line {f.lineno} of {f.filename}" for f in frames or stack * anywhere]
        return places[-1] if places else None

    def watch() -> None:
        seen, quiet = sign_of_life and sign_of_life(), 0
        while not done.wait(PATIENCE_SECONDS):
            place = whereabouts(anywhere=bool(sign_of_life))
            now = sign_of_life() if sign_of_life else place
            quiet, seen = (quiet + 1 if now == seen else 0), now
            if place and quiet.bit_count() == 1:
                since = timedelta(seconds=round(quiet * PATIENCE_SECONDS))
                print(f"{what} has been silent for {since}. It is in {place}.", file=sys.stderr)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def _depth() -> int:
    return sum(1 for _ in traceback.walk_stack(sys._getframe(1)))
