"""The routes, under {base_url}nbfinetune/. Their work is done in threads, so a slow disk stalls no kernel."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from pydantic_core import to_json
from tornado import web

import nbfinetune.recipe.load  # noqa: F401  now, and not by several requests' threads at once
from nbfinetune.api.remove import remove
from nbfinetune.api.run import Run
from nbfinetune.api.sweep import Sweep
from nbfinetune.errors import NbfinetuneError
from nbfinetune.notebook.live.feed import OF_A_STEP, Feed
from nbfinetune.notebook.live.joint_feed import JointFeed
from nbfinetune.notebook.live.still import still_bundle
from nbfinetune.runs.folder import RunFolder, home
from nbfinetune.server.following import Feeds
from nbfinetune.server.logs import read_log
from nbfinetune.server.runs import Listing, NoSuchRun, runs_meant


def _numbers(text: str) -> set[float]:
    return {float(word) for word in text.split(",") if word.replace(".", "", 1).isdecimal()}


def _feed(kind: str, name: str, folders: list[RunFolder], may_sketch: bool) -> Feed | JointFeed:
    return Feed(folders[0], may_sketch) if kind == "runs" else JointFeed(folders, name or None, may_sketch)


class _Handler(APIHandler):
    auth_resource = "nbfinetune"
    # Looking at runs must not keep an idle server from being culled.
    _track_activity = False

    def initialize(self, listing: Listing, feeds: Feeds) -> None:
        self.listing, self.feeds = listing, feeds

    def compute_etag(self) -> None:
        """None: hashing a long run takes time, and no answer is asked for twice."""

    def folders(self, kind: str, name: str) -> list[RunFolder]:
        """With `created`, only the runs that were made at those times, and no later ones of their names."""
        names = self.get_query_arguments("run", strip=False) if kind == "compare" else [name]
        created = self.get_query_argument("created", "")
        return runs_meant(kind, names, _numbers(created) if created else None)

    async def answer(self, work: Callable[[], Any]) -> None:
        try:
            body = await asyncio.to_thread(lambda: to_json(work(), inf_nan_mode="null"))
        except (NbfinetuneError, OSError) as error:
            missing = isinstance(error, NoSuchRun | FileNotFoundError)
            # That its run is gone is news for a view, and no error.
            is_a_view = {"cursor", "key"} & self.request.arguments.keys()
            self.set_status((200 if is_a_view else 404) if missing else 409)
            body = to_json({"message": str(error), "gone": missing})
        await self.finish(body)


class RunsHandler(_Handler):
    @web.authenticated
    @authorized
    async def get(self) -> None:
        self.feeds.forget_idle()
        await self.answer(lambda: {"home": str(home()), "runs": self.listing.runs()})


class FeedHandler(_Handler):
    """`runs/NAME`, `sweeps/NAME` and `compare?run=A&run=B`."""

    @web.authenticated
    @authorized
    async def get(self, kind: str, name: str = "") -> None:
        await self.answer(partial(self._news, kind, name))

    def _news(self, kind: str, name: str) -> dict[str, Any]:
        folders, cursor = self.folders(kind, name), self.get_query_argument("cursor", "")
        # Where only the kernel has some of the runs, it shows them all. An open view goes on with the rest.
        if not cursor and len(folders) < len(self.get_query_arguments("run")):
            raise NoSuchRun("One of these runs has been deleted, or is not a run of this server.")
        key = (kind, *folders, *(folder.created() for folder in folders))
        return self.feeds.after(key, partial(_feed, kind, name, folders), cursor)


class StillHandler(_Handler):
    """The text and the picture that a saved notebook keeps of a view."""

    @web.authenticated
    @authorized
    async def get(self, kind: str, name: str = "") -> None:
        key = self.get_query_argument("key", "")
        await self.answer(lambda: still_bundle(_feed(kind, name, self.folders(kind, name), True), key))


class RunHandler(FeedHandler):
    @web.authenticated
    @authorized
    async def delete(self, kind: str, name: str) -> None:
        await self.answer(lambda: remove(self.folders(kind, name)))


class ActionHandler(_Handler):
    @web.authenticated
    @authorized(action="execute")
    async def post(self, kind: str, name: str, action: str) -> None:
        await self.answer(partial(self._act, kind, name, action))

    def _act(self, kind: str, name: str, action: str) -> dict[str, str]:
        folders = self.folders(kind, name)
        target = Sweep(name) if kind == "sweeps" else Run(folders[0].path)
        if action == "stop":
            target.stop(wait=False)
        else:
            target.resume()
        return {"status": target.status}


class LogsHandler(_Handler):
    @web.authenticated
    @authorized
    async def get(self, name: str) -> None:
        log, cursor = self.get_query_argument("log", ""), self.get_query_argument("cursor", "")
        await self.answer(lambda: read_log(self.folders("runs", name)[0], log, cursor))


class StepHandler(_Handler):
    @web.authenticated
    @authorized
    async def get(self, name: str, what: str, step: str) -> None:
        await self.answer(lambda: OF_A_STEP[what](self.folders("runs", name)[0], int(step)))


def routes() -> list[tuple[str, type[APIHandler], dict[str, Any]]]:
    shared = {"listing": Listing(), "feeds": Feeds()}
    return [
        ("runs/?", RunsHandler, shared),
        ("runs/([^/]+)/logs", LogsHandler, shared),
        ("runs/([^/]+)/(rollouts|rows)/([0-9]{1,12})", StepHandler, shared),
        ("(runs|sweeps)/([^/]+)", RunHandler, shared),
        ("(runs|sweeps)/([^/]+)/(stop|resume)", ActionHandler, shared),
        ("(runs|sweeps)/([^/]+)/still", StillHandler, shared),
        ("(compare)", FeedHandler, shared),
        ("(compare)/still", StillHandler, shared),
    ]
