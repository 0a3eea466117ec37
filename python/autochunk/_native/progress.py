"""Says what a compilation is doing, once it has taken long enough to wonder."""

import os
import sys
import threading
import time

_PATIENCE_SECONDS = 5


class Progress:
    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._stage = "starting"
        self._start = time.monotonic()
        self._visible = False
        self._timer = threading.Timer(_PATIENCE_SECONDS, self._show)

    def __enter__(self) -> "Progress":
        if os.environ.get("AUTOCHUNK_QUIET", "0") in ("", "0"):
            self._timer.start()
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._timer.cancel()
        if failure is None:
            self.stage("done")

    def stage(self, text: str) -> None:
        self._stage = text
        if self._visible:
            self._show()

    def _show(self) -> None:
        self._visible = True
        elapsed = time.monotonic() - self._start
        print(f"autochunk: {self._subject}: {self._stage} ({elapsed:.0f} s)", file=sys.stderr)
