"""Shows training on the driver: as a bar in a terminal or notebook, and as lines in a log."""

import sys
import time
from typing import Any

from tqdm import tqdm

from spark_dl_ml._worker.channel import Message

_FORMAT = "{desc} {percentage:3.0f}%|{bar:10}|{postfix}"
_PLAIN_FORMAT = "{desc} {percentage:3.0f}%{postfix}"
_LINE_SECONDS = 30


def make_bar(plain_format: str, **options: Any) -> tqdm:
    """Make a bar on standard error, or lines of `plain_format` where that cannot be redrawn."""
    in_notebook = hasattr(sys.stderr, "parent_header")  # Jupyter's stream, and those built on it.
    if in_notebook or sys.stderr.isatty():
        return tqdm(**options)
    return _Lines(**options | {"bar_format": plain_format})


class _Lines(tqdm):
    """Writes a line now and then, and one at the end."""

    def __init__(self, **options: Any) -> None:
        self._written_at, self._written = time.monotonic(), ""
        super().__init__(position=0, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if msg is None and time.monotonic() - self._written_at >= _LINE_SECONDS:
            self._write()
        return False

    def clear(self, nolock: bool = False) -> None:
        pass

    def close(self) -> None:
        if not self.disable and self.n:
            self._write()
        self.leave = False  # Otherwise tqdm ends a bar's line.
        super().close()

    def _write(self) -> None:
        if str(self) != self._written:
            self._written_at, self._written = time.monotonic(), str(self)
            print(self._written, file=self.fp, flush=True)


class ProgressBar:
    """A bar at `verbose=1`, and also a line for each epoch at 2."""

    def __init__(self, verbose: int, epochs: int, rows: int) -> None:
        self._verbose, self._epochs, self._rows = verbose, epochs, rows
        self._lines = 0
        self._hints: dict[str, None] = {}  # Each is shown once, in order.
        self._bar = make_bar(
            _PLAIN_FORMAT,
            desc=f"epoch 1/{epochs}",
            total=epochs * rows,
            bar_format=_FORMAT,
            disable=verbose == 0,
            mininterval=0,
            miniters=0,
        )

    def receive(self, message: Message) -> None:
        """Take an entry of `history`, one for the finished part of an epoch, or a hint."""
        if "hint" in message:
            self._hints[message["hint"]] = None
            return
        if self._verbose == 0:
            return
        epoch, rows = message["epoch"], message["rows"]
        figures = [
            f"{name} {value:.4g}"
            for name, value in message.items()
            if isinstance(value, float) and not name.endswith(("seconds", "learning_rate"))
        ]
        rate = rows / max(message["seconds"], 1e-9)
        figures.append(f"{rate:,.0f} rows/s")
        done = (epoch - 1) * self._rows + rows
        # From the rate of training: tqdm's own estimate would count the workers' start too.
        left = tqdm.format_interval((self._bar.total - done) / rate)
        self._bar.set_description_str(f"epoch {epoch}/{self._epochs}", refresh=False)
        self._bar.set_postfix_str(", ".join([f"{left} left", *figures]), refresh=False)
        self._bar.update(done - self._bar.n)
        if self._verbose > 1 and "partial" not in message and epoch > self._lines:
            self._lines = epoch
            self._bar.write(f"epoch {epoch}: {', '.join(figures)}", file=self._bar.fp)

    def finish(self, history: list[Message]) -> None:
        """Show what the live messages missed, and end at 100% even after an early stop."""
        self._bar.total = len(history) * self._rows
        missed = history[self._lines : -1] if self._verbose > 1 else []
        for record in [*missed, history[-1]]:
            self.receive(record)

    def close(self) -> None:
        self._bar.close()
        for hint in self._hints if self._verbose else ():
            self._bar.write(hint, file=sys.stderr)
