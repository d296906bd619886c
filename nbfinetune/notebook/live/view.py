"""A run's live view in a cell: a widget that a thread keeps up to date, with a still picture behind it.

They are two outputs. JupyterLab shows only the richest form of one output, which would be a dead widget
in a reopened notebook, and it builds the widget anew whenever that output is updated. Where our
labextension is, it draws the first output itself, from the server, and needs no kernel.
"""

import sys
import threading
import time
import uuid
from functools import cached_property
from typing import Any, ClassVar

import anywidget
import traitlets
from IPython.display import display

from nbfinetune.api.compare import Comparison
from nbfinetune.api.run import Run
from nbfinetune.api.sweep import Sweep
from nbfinetune.errors import InputError, NbfinetuneError
from nbfinetune.notebook.assets import gzipped_plotly, one_module, static_text
from nbfinetune.notebook.live.feed import OF_A_STEP, Feed
from nbfinetune.notebook.live.joint_feed import JointFeed
from nbfinetune.notebook.live.still import as_text, display_still, still_bundle
from nbfinetune.shell import current_shell, in_kernel

POLL_SECONDS = 0.4
MIME_TYPE = "application/vnd.nbfinetune.view+json"
_ENDED_POLL_SECONDS = 2.0  # an ended run can be resumed
_HEARTBEAT_SECONDS = 5.0
_STILL_SECONDS = 3.0

_views: dict[str, "LiveView"] = {}


def _feed_of(shown: Run | Comparison, may_sketch: bool = True) -> Feed | JointFeed:
    if isinstance(shown, Run):
        return Feed(shown._folder, may_sketch)
    return JointFeed([run._folder for run in shown.runs], shown._name, may_sketch)


def subject_of(shown: Run | Comparison) -> dict[str, Any]:
    """What the server is asked for. With the times, since a removed run's name can be used again."""
    every = [shown] if isinstance(shown, Run) else shown._runs
    if not (runs := [run for run in every if not run._is_removed]):
        raise InputError(f"The run {every[0].name} has been removed.")
    return {
        "kind": "run" if isinstance(shown, Run) else "sweep" if isinstance(shown, Sweep) else "compare",
        "names": [shown.name] if isinstance(shown, Sweep) else [run.name for run in runs],
        "created": [run._created for run in runs],
    }


class LiveView(anywidget.AnyWidget):
    """One for a run or a comparison in a kernel, however often it is displayed. Get it from `view_of`."""

    _esm = one_module("widget.js")
    _css = static_text("chart.css")
    key = traitlets.Unicode().tag(sync=True)
    subject = traitlets.Dict().tag(sync=True)
    state = traitlets.Unicode()
    """The status, for the kernel's side to observe."""
    _plotly_sent: ClassVar[bool] = False

    def __init__(self, shown: Run | Comparison) -> None:
        self._shown = shown
        self._lock = threading.RLock()
        self._stills: dict[str, dict[str, Any]] = {}  # by display id: what else that output holds
        self._still_is_stale = False
        self._polled = self._sent = self._drawn = time.monotonic()
        super().__init__(key=uuid.uuid4().hex, subject=subject_of(shown))
        self.on_msg(self._answer)

    @cached_property
    def _feed(self) -> Feed | JointFeed:
        feed = _feed_of(self._shown)
        # Unasked, because the kernel hears no request while it runs a cell, and Run All keeps it busy.
        # Of a long run only a sketch, because most pages draw it from the server. The others ask for it all.
        self.send(feed.from_start())
        if not LiveView._plotly_sent:
            self._send_plotly()
        return feed

    def show(self) -> None:
        with self._lock:
            widget = {"version_major": 2, "version_minor": 1, "model_id": self.model_id}
            live = {MIME_TYPE: {"subject": self.subject, "hides": self.key}, "text/plain": ""}
            # Before the run is read, so that the server reads it meanwhile.
            display({**live, "application/vnd.jupyter.widget-view+json": widget}, raw=True)
            self.refresh()
            display_still(still_bundle(self._feed, self.key), self.key, subject=self.subject)
            self._stills[self.key] = {}

    def draw_still_in(self, display_id: str) -> None:
        """Keeps another output, one that is already displayed, filled with this run's picture."""
        with self._lock:
            # Where the widget is gone and the server is not, this output shows the run live.
            self._stills[display_id] = {MIME_TYPE: {"subject": self.subject, "stands_in_for": display_id}}
            self.state = self._feed.state
            self._draw_still()

    def release_still(self, display_id: str) -> None:
        with self._lock:
            self._stills.pop(display_id, None)

    def refresh(self, now: bool = False) -> None:
        """Sends what is new, when it is due or `now`."""
        with self._lock:
            moment = time.monotonic()
            if self._ended and not now and moment - self._polled < _ENDED_POLL_SECONDS:
                return
            self._polled = moment
            message = self._feed.poll()
            ended = self._ended
            self._still_is_stale |= message is not None
            if message or (not ended and moment - self._sent > _HEARTBEAT_SECONDS):
                self.send(message or self._feed.message())
                self._sent = moment
            if self._still_is_stale and (now or ended or moment - self._drawn > _STILL_SECONDS):
                self._draw_still()
            self.state = self._feed.state

    @property
    def _is_removed(self) -> bool:
        """A comparison goes on with the runs that are left."""
        return self._shown._is_removed if isinstance(self._shown, Run) else not self._shown.runs

    @property
    def _ended(self) -> bool:
        return self._feed.state not in ("queued", "running")

    def _draw_still(self) -> None:
        for key, more in self._stills.items():
            display_still(still_bundle(self._feed, key) | more, key, update=True, subject=self.subject)
        self._still_is_stale, self._drawn = False, time.monotonic()

    def _send_plotly(self) -> None:
        self.send({"plotly": True}, [gzipped_plotly()])
        LiveView._plotly_sent = True

    def _answer(self, _: Any, message: dict[str, Any], buffers: Any) -> None:
        if self._is_removed:
            return self.send({"removed": True})
        wanted = message.get("want", {})
        if wanted.get("events"):
            with self._lock:
                if self._feed.is_sketch:
                    self._feed = _feed_of(self._shown, may_sketch=False)
                    self._still_is_stale = True
                self.send(self._feed.from_start())
        for what, read in OF_A_STEP.items():
            if isinstance(step := wanted.get(what), int) and isinstance(self._shown, Run):
                self.send({"about": what, "step": step, "found": read(self._shown._folder, step)})
        if wanted.get("plotly"):
            self._send_plotly()
        if (action := message.get("action")) and isinstance(self._shown, Run | Sweep):
            try:
                self._shown.stop(wait=False) if action == "stop" else self._shown.resume()
            except (NbfinetuneError, OSError) as error:
                self.send({"refused": str(error)})
            self.refresh(now=True)


def _refresh_all(now: bool = False) -> None:
    for identity, view in list(_views.items()):
        try:
            if view._is_removed:
                view.send({"removed": True})
            elif view.comm:
                view.refresh(now)
                continue
        except (OSError, InputError):
            continue  # a network file system can fail for a moment, and a run can go while it is read
        except Exception as error:  # one thread serves every view, so it must go on
            print(
                f"nbfinetune: the view of {view.subject['names'][0]} no longer updates: {error!r}",
                file=sys.stderr,
            )
        _views.pop(identity, None)  # the widget was closed, or the run removed


def _follow() -> None:
    while True:
        time.sleep(POLL_SECONDS)
        _refresh_all()


def _after_cell(result: Any) -> None:
    # nbclient saves the notebook as soon as the last cell ends, and would miss the thread's next turn.
    _refresh_all(now=True)


_follower = threading.Thread(target=_follow, name="nbfinetune live views", daemon=True)


def _identity(shown: Run | Comparison) -> str:
    if isinstance(shown, Run):
        return repr((shown._folder, shown._created))
    return str(id(shown))  # its view holds it, so the id is not used again


def view_of(shown: Run | Comparison) -> LiveView:
    identity = _identity(shown)
    if identity not in _views or not _views[identity].comm:
        _views[identity] = LiveView(shown)
    if _follower.ident is None:
        _follower.start()
        if shell := current_shell():
            shell.events.register("post_run_cell", _after_cell)
    return _views[identity]


def show(shown: Run | Comparison) -> None:
    """Displays the live view, or the state as text where there is no kernel."""
    if in_kernel():
        view_of(shown).show()
    else:
        print(as_text(_feed_of(shown)))
