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
from nbfinetune.notebook.feed import Feed
from nbfinetune.notebook.joint_feed import JointFeed
from nbfinetune.runs.files import read_json
from nbfinetune.runs.folder import home
from nbfinetune.server.following import Feeds
from nbfinetune.server.logs import read_log
from nbfinetune.server.runs import Listing, NoSuchRun, run_named, sweep_named


def _numbers(text: str) -> set[float]:
    return {float(word) for word in text.split(",") if word.replace(".", "", 1).isdecimal()}


class _Handler(APIHandler):
    auth_resource = "nbfinetune"
    # Looking at runs must not keep an idle server from being culled.
    _track_activity = False

    def initialize(self, listing: Listing, feeds: Feeds) -> None:
        self.listing, self.feeds = listing, feeds

    def compute_etag(self) -> None:
        """None: hashing a long run takes time, and no answer is asked for twice."""

    async def answer(self, work: Callable[[], Any]) -> None:
        try:
            body = await asyncio.to_thread(lambda: to_json(work(), inf_nan_mode="null"))
        except (NbfinetuneError, OSError) as error:
            missing = isinstance(error, NoSuchRun | FileNotFoundError)
            # That its run is gone is news for a view, and no error.
            self.set_status((200 if "cursor" in self.request.arguments else 404) if missing else 409)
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
        names = self.get_query_arguments("run", strip=False) if kind == "compare" else [name]
        folders = sweep_named(name) if kind == "sweeps" else [run_named(each) for each in names]
        created = [read_json(folder.info)["created"] for folder in folders]
        # A saved notebook may name a run of another machine, or one whose name has been used again.
        meant = self.get_query_argument("created", "")
        if not folders or (meant and not set(created) <= _numbers(meant)):
            raise NoSuchRun("That is not a run of this server.")

        def make(may_sketch: bool) -> Feed | JointFeed:
            if kind == "runs":
                return Feed(folders[0], may_sketch)
            return JointFeed(folders, name or None, may_sketch)

        return self.feeds.after((kind, *names, *created), make, self.get_query_argument("cursor", ""))


class RunHandler(FeedHandler):
    @web.authenticated
    @authorized
    async def delete(self, kind: str, name: str) -> None:
        await self.answer(lambda: remove(sweep_named(name) if kind == "sweeps" else [run_named(name)]))


class ActionHandler(_Handler):
    @web.authenticated
    @authorized(action="execute")
    async def post(self, kind: str, name: str, action: str) -> None:
        await self.answer(partial(self._act, kind, name, action))

    def _act(self, kind: str, name: str, action: str) -> dict[str, str]:
        target = Sweep(name) if kind == "sweeps" and sweep_named(name) else Run(run_named(name).path)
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
        await self.answer(lambda: read_log(run_named(name), log, cursor))


def routes() -> list[tuple[str, type[APIHandler], dict[str, Any]]]:
    shared = {"listing": Listing(), "feeds": Feeds()}
    return [
        ("runs/?", RunsHandler, shared),
        ("runs/([^/]+)/logs", LogsHandler, shared),
        ("(runs|sweeps)/([^/]+)", RunHandler, shared),
        ("(runs|sweeps)/([^/]+)/(stop|resume)", ActionHandler, shared),
        ("(compare)", FeedHandler, shared),
    ]
