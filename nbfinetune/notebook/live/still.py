"""The output that a saved notebook keeps of a run, and that a front end with no widgets shows."""

import base64
from html import escape
from typing import Any

from IPython.display import display

from nbfinetune.api import standings
from nbfinetune.notebook.live.feed import Feed
from nbfinetune.notebook.live.joint_feed import JointFeed
from nbfinetune.notebook.live.picture import WIDTH, picture

_BAR = 20
_MAX_TEXT = 4000

# Once its kernel is gone, the widget above this output is only a "model not found" message.
_HIDE_DEAD_WIDGET = (
    "<style>.jp-OutputArea-child:has(+ .jp-OutputArea-child .nbf-still)"
    ":not(:has(.nbf,.nbf-host,.nbf-still)){display:none}</style>"
)


def progress_line(feed: Feed) -> str:
    history, running = feed.history, feed.state == "running"
    parts = [f"{feed.folder.name}: {feed.status.label(history.phase)}"]
    if feed.status.detail:
        parts.append(feed.status.detail)
    if history.max_steps:
        bar = "#" * (_BAR * min(history.step, history.max_steps) // history.max_steps)
        parts.append(f"[{bar:.<{_BAR}}] step {history.step:,} of {history.max_steps:,}")
    elif history.step:
        parts.append(f"step {history.step:,}")
    if running and (seconds := history.seconds_left()):
        parts.append(f"about {seconds:.0f} s left" if seconds < 90 else f"about {seconds / 60:.0f} min left")
    for key, value in feed.latest_scores().items():
        parts.append(f"{key.replace('_', ' ')} {'NaN' if value is None else format(value, '.4g')}")
    return "  ".join(parts)


def as_text(feed: Feed | JointFeed) -> str:
    if isinstance(feed, JointFeed):
        return standings.as_text(feed.standings)[: 4 * _MAX_TEXT]
    notes = [note for note in feed.history.notes if note.get("level", "info") != "info"]
    said = dict.fromkeys(f"{note['level'].capitalize()}: {note['text']}" for note in notes)
    lines = [progress_line(feed), feed.status.error, *said, *feed.symptoms.values()]
    return "\n".join(filter(None, lines))[:_MAX_TEXT]


def still_bundle(feed: Feed | JointFeed, key: str) -> dict[str, str]:
    charts = feed.charts()
    return _bundle(as_text(feed), key, base64.b64encode(picture(charts)).decode() if charts else None)


def placeholder_bundle(text: str, key: str) -> dict[str, str]:
    return _bundle(text, key, None)


def display_still(bundle: dict[str, Any], key: str, update: bool = False, **about: Any) -> None:
    """By its metadata our labextension finds the output, and keeps it up to date where the kernel cannot."""
    display(bundle, raw=True, metadata={"nbfinetune": {"key": key, **about}}, display_id=key, update=update)


def _bundle(text: str, key: str, png: str | None) -> dict[str, str]:
    """A MIME bundle, which the widget with this `key` hides (see static/dom.js)."""
    bundle = {"text/plain": text}
    html = f'<pre style="white-space:pre-wrap">{escape(text)}</pre>'
    if png:
        bundle["image/png"] = png
        html += f'<img alt="Training charts" width="{WIDTH}" src="data:image/png;base64,{png}">'
    classes = f"nbf-still nbf-still-{escape(key)} tex2jax_ignore mathjax_ignore"
    return {**bundle, "text/html": f'<div class="{classes}">{_HIDE_DEAD_WIDGET}{html}</div>'}
