"""Shares one feed of a run among all the pages that show it."""

import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

from nbfinetune.notebook.live.feed import Feed, Message
from nbfinetune.notebook.live.joint_feed import JointFeed

_BACKLOG = 100  # messages. A page that is further behind starts again
_FORGET_SECONDS = 120
Make = Callable[[bool], Feed | JointFeed]
"""Takes whether a sketch will do."""


class _Followed:
    def __init__(self, make: Make) -> None:
        self.asked = time.monotonic()
        self._make = make
        self._feed: Feed | JointFeed | None = None
        self._lock, self._id = threading.Lock(), uuid.uuid4().hex
        self._backlog: deque[Message] = deque(maxlen=_BACKLOG)
        self._count = 0

    def after(self, cursor: str) -> dict[str, Any]:
        with self._lock:
            if self._feed is None:
                self._feed = self._make(True)
            elif self._feed.is_sketch:
                # Under a new id, so that every page starts again, with all the steps.
                self._feed, self._id = self._make(False), uuid.uuid4().hex
            elif message := self._feed.poll():
                self._backlog.append(message)
                self._count += 1
            feed_id, _, seen = cursor.partition("-")
            behind = self._count - int(seen) if feed_id == self._id and seen.isdecimal() else -1
            if 0 <= behind <= len(self._backlog):
                messages = list(self._backlog)[len(self._backlog) - behind :]
            else:
                messages = [self._feed.from_start()]
            return {"cursor": f"{self._id}-{self._count}", "messages": messages}


class Feeds:
    def __init__(self) -> None:
        self._followed: dict[Hashable, _Followed] = {}
        self._lock = threading.Lock()

    def after(self, key: Hashable, make: Make, cursor: str) -> dict[str, Any]:
        """The messages since `cursor`, and the next cursor. With an unknown one, the whole run."""
        with self._lock:
            followed = self._followed.setdefault(key, _Followed(make))
            followed.asked = time.monotonic()
        return followed.after(cursor)

    def forget_idle(self) -> None:
        with self._lock:
            recent = time.monotonic() - _FORGET_SECONDS
            self._followed = {key: each for key, each in self._followed.items() if each.asked > recent}
