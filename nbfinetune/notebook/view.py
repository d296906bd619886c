"""A run's live view in a cell: a widget that a thread keeps up to date, with a still picture behind it.

They are two outputs. JupyterLab shows only the richest form of one output, which would be a dead widget
in a reopened notebook, and it builds the widget anew whenever that output is updated.
"""

import sys
import threading
import time
import uuid
from typing import Any, ClassVar

import anywidget
import traitlets
from IPython import get_ipython
from IPython.display import display

from nbfinetune.api.run import Run
from nbfinetune.notebook.assets import gzipped_plotly, one_module, static_text
from nbfinetune.notebook.feed import Feed
from nbfinetune.notebook.still import as_text, still_bundle
from nbfinetune.runs.folder import RunFolder

POLL_SECONDS = 0.5
_ENDED_POLL_SECONDS = 2.0  # an ended run can be resumed
_HEARTBEAT_SECONDS = 5.0
_STILL_SECONDS = 3.0

_views: dict[tuple[str, int], "LiveView"] = {}


class LiveView(anywidget.AnyWidget):
    """One per run and kernel, however often it is displayed. Get it from `view_of`."""

    _esm = one_module("widget.js")
    _css = static_text("chart.css")
    key = traitlets.Unicode().tag(sync=True)
    state = traitlets.Unicode()
    """The run's status, for the kernel's side to observe."""
    _plotly_sent: ClassVar[bool] = False

    def __init__(self, run: Run) -> None:
        self._run = run
        self._feed = Feed(RunFolder(run.folder))
        self._lock = threading.RLock()
        self._still_ids: set[str] = set()
        self._still_is_stale = False
        self._polled = self._sent = self._drawn = time.monotonic()
        super().__init__(key=uuid.uuid4().hex, state=self._feed.status.state)
        self.on_msg(self._answer)
        # Unasked, because the kernel hears no request while it runs a cell, and Run All keeps it busy.
        self.send(self._feed.from_start())
        if not LiveView._plotly_sent:
            self._send_plotly()

    def show(self) -> None:
        with self._lock:
            self.refresh()
            widget = {"version_major": 2, "version_minor": 1, "model_id": self.model_id}
            display({"application/vnd.jupyter.widget-view+json": widget, "text/plain": ""}, raw=True)
            display(still_bundle(self._feed, self.key), raw=True, display_id=self.key)
            self._still_ids.add(self.key)

    def draw_still_in(self, display_id: str) -> None:
        """Keeps another output, one that is already displayed, filled with this run's picture."""
        with self._lock:
            self._still_ids.add(display_id)
            self._draw_still()

    def release_still(self, display_id: str) -> None:
        with self._lock:
            self._still_ids.discard(display_id)

    def refresh(self, now: bool = False) -> None:
        """Sends what is new, when it is due or `now`."""
        with self._lock:
            moment = time.monotonic()
            if self._feed.status.ended and not now and moment - self._polled < _ENDED_POLL_SECONDS:
                return
            self._polled = moment
            message = self._feed.poll()
            ended = self._feed.status.ended
            self._still_is_stale |= message is not None
            if message or (not ended and moment - self._sent > _HEARTBEAT_SECONDS):
                self.send(message or self._feed.message([]))
                self._sent = moment
            if self._still_is_stale and (now or ended or moment - self._drawn > _STILL_SECONDS):
                self._draw_still()
            self.state = self._feed.status.state

    def _draw_still(self) -> None:
        bundle = still_bundle(self._feed, self.key)
        for display_id in self._still_ids:
            display(bundle, raw=True, display_id=display_id, update=True)
        self._still_is_stale, self._drawn = False, time.monotonic()

    def _send_plotly(self) -> None:
        self.send({"plotly": True}, [gzipped_plotly()])
        LiveView._plotly_sent = True

    def _answer(self, _: Any, message: dict[str, Any], buffers: Any) -> None:
        wanted = message.get("want", {})
        if wanted.get("events"):
            with self._lock:
                self.send(self._feed.from_start())
        if wanted.get("plotly"):
            self._send_plotly()
        if message.get("stop"):
            self._run.stop(wait=False)


def _refresh_all(now: bool = False) -> None:
    for identity, view in list(_views.items()):
        try:
            if view.comm and _identity(view._run) == identity:
                view.refresh(now)
                continue
        except FileNotFoundError:
            pass
        except OSError:
            continue  # a network file system can fail for a moment
        except Exception as error:  # one thread serves every view, so it must go on
            print(f"nbfinetune: the view of {view._run.name} no longer updates: {error!r}", file=sys.stderr)
        _views.pop(identity, None)  # the widget was closed, or the run removed


def _follow() -> None:
    while True:
        time.sleep(POLL_SECONDS)
        _refresh_all()


def _after_cell(result: Any) -> None:
    # nbclient saves the notebook as soon as the last cell ends, and would miss the thread's next turn.
    _refresh_all(now=True)


_follower = threading.Thread(target=_follow, name="nbfinetune live views", daemon=True)


def _identity(run: Run) -> tuple[str, int]:
    # With the time, since a removed run's name can be used again.
    return str(run.folder), RunFolder(run.folder).info.stat().st_mtime_ns


def view_of(run: Run) -> LiveView:
    identity = _identity(run)
    if identity not in _views or not _views[identity].comm:
        _views[identity] = LiveView(run)
    if _follower.ident is None:
        _follower.start()
        if shell := get_ipython():
            shell.events.register("post_run_cell", _after_cell)
    return _views[identity]


def show(run: Run) -> None:
    """Displays the run's live view, or its state as text where there is no kernel."""
    if getattr(get_ipython(), "kernel", None) is None:
        print(as_text(Feed(RunFolder(run.folder))))
    else:
        view_of(run).show()
