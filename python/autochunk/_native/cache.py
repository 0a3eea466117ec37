"""Programs in the disk cache, whose folder and bound lib/Runtime/System/Cache.h describes.

Any part of it may vanish at any moment. That costs a compilation and nothing else.
"""

import contextlib
import fcntl
import hashlib
import os
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path

from autochunk._native import host
from autochunk._native.progress import Progress
from autochunk._native.runtime import Program


class Entry:
    """The programs for one key: one plan, or for `auto` one for each amount of free memory."""

    def __init__(self, key: str) -> None:
        self._cache = host.cache_folder()
        self._folder = self._cache and self._cache / hashlib.sha256(key.encode()).hexdigest()[:32]

    @contextlib.contextmanager
    def locked(self, progress: Progress) -> Iterator[None]:
        """Lets one process at a time look in. Without a lock, work is at worst done twice."""
        with contextlib.ExitStack() as stack:
            if self._folder:
                with contextlib.suppress(OSError):
                    self._folder.mkdir(exist_ok=True)
                    lock = stack.enter_context((self._folder / "lock").open("w"))
                    try:
                        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    except BlockingIOError:
                        progress.stage("waiting for another compilation of the same model")
                        fcntl.flock(lock, fcntl.LOCK_EX)
                    # Closing would leave it to any process that was forked meanwhile.
                    stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)
            yield

    def plans(self) -> list[Path]:
        try:
            return sorted(self._folder.glob("plan*")) if self._folder else []
        except OSError:
            return []

    def add(self, name: str, program: Program) -> None:
        cache = host.cache_folder()  # Creates it again, if need be.
        if self._folder:
            shutil.rmtree(self._folder / name, ignore_errors=True)
            with contextlib.suppress(OSError), host.new_model(self._folder / name) as draft:
                program.write(draft)
            host.note_added(self._folder / name)
        if not cache or _is_unusable(cache):
            warnings.warn(
                f"cannot write to {cache or '~/.cache'}, so compiled models will not outlast this "
                "process; set AUTOCHUNK_CACHE_DIR to another folder",
                stacklevel=1,
            )


def _is_unusable(cache: Path) -> bool:
    """A folder that is missing, but can be made again, is not."""
    nearest = next(path for path in (cache, *cache.parents) if os.path.lexists(path))
    return not (nearest.is_dir() and os.access(nearest, os.W_OK))
