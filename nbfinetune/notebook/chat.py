"""The chat widget: the base and the tuned model answer side by side, from a process that ends when idle."""

import json
import os
import tempfile
import threading
from pathlib import Path
from typing import Any

import anywidget
import traitlets

from nbfinetune.api.run import Run
from nbfinetune.errors import InputError
from nbfinetune.launch.child import replies
from nbfinetune.notebook.assets import one_module, static_text
from nbfinetune.notebook.controls import message_of
from nbfinetune.pictures import as_data_uri, open_image, thumbnail
from nbfinetune.runs.files import read_json, write_json

_SIDES = ("base", "tuned")
_UNLOADED = "The models are not in memory. A message loads them."


class Chat(anywidget.AnyWidget):
    """A conversation with a run's model, before and after. Each side goes on from its own answers.

    The models leave the memory once no message has come for `idle_seconds`.
    """

    _esm = one_module("chat.js")
    _css = static_text("chart.css") + static_text("chat.css")
    _turns: Any = traitlets.List().tag(sync=True)
    _sees = traitlets.Bool().tag(sync=True)
    _attached: Any = traitlets.List().tag(sync=True)
    _answering = traitlets.Bool().tag(sync=True)
    _status = traitlets.Unicode(_UNLOADED).tag(sync=True)
    _problem = traitlets.Unicode().tag(sync=True)

    def __init__(
        self,
        run: Run | str | os.PathLike[str],
        *,
        system: str | None = None,
        max_new_tokens: int = 256,
        idle_seconds: float = 300,
    ) -> None:
        self._run, self._attempt = Run(run), 0
        self._run.recipe  # noqa: B018  (a run of the user's own code says that it has none)
        if not (isinstance(max_new_tokens, int) and max_new_tokens >= 1 and idle_seconds >= 0):
            raise InputError("max_new_tokens must be a whole number from 1, and idle_seconds 0 or more.")
        super().__init__()
        self._options = {"system": system, "max_new_tokens": max_new_tokens, "idle_seconds": idle_seconds}
        self._folder = tempfile.TemporaryDirectory(prefix="nbfinetune-")
        self._inbox, self._number = Path(self._folder.name, "request.json"), 0
        self._guard, self._serving = threading.RLock(), False
        self._images: list[list[str]] = [[]]  # of each turn, and of the next
        self._sees = bool((read_json(self._run._folder.plan_file) or {}).get("data", {}).get("images"))
        self.on_msg(self._receive)

    def _repr_mimebundle_(self, **options: Any) -> Any:
        data, metadata = super()._repr_mimebundle_(**options) or ({}, {})
        return {
            **data,
            "text/plain": f"Chat with {self._run.name}. With no widgets, use run.chat().",
        }, metadata

    def _receive(self, _: Any, message: dict[str, Any], buffers: Any) -> None:
        with self._guard:
            if "attach" in message:
                return self._attach(message["attach"], buffers)
            prompt, self._problem = message.get("say"), ""
            if prompt and self._answering:  # Enter, pressed twice
                return
            try:
                self._attempt = self._attempt_with_the_result() if prompt else self._attempt
            except InputError as error:
                self._problem = str(error)
                return
            if message.get("clear"):
                self._turns, self._images, self._attached = [], [[]], []
            self._number, self._answering, turns = self._number + 1, bool(prompt), None
            if prompt:
                self.send({"taken": prompt})
                shown = {"images": self._attached} if self._attached else {}
                self._turns = [*self._turns, {"prompt": prompt, **shown, **dict.fromkeys(_SIDES, "")}]
                self._images, self._attached = [*self._images, []], []
                turns = {
                    s: [text for turn in self._turns for text in (turn["prompt"], turn[s])][:-1]
                    for s in _SIDES
                }
            write_json(
                self._inbox,
                {
                    "number": self._number,
                    "attempt": self._attempt,
                    "turns": turns,
                    "images": self._images[:-1],
                },
            )
            if prompt and not self._serving:
                self._serving = True
                threading.Thread(target=self._serve, daemon=True).start()

    def _attach(self, name: str, buffers: list[Any]) -> None:
        try:
            if not buffers:
                raise ValueError("it is over 9 MiB. Scale it down, or use run.chat(images=...)")
            self._attached = [*self._attached, thumbnail(open_image(content := bytes(buffers[0])))]
        except ValueError as error:
            self._problem = f"{name} cannot be used: {error}."
        else:
            self._images[-1], self._problem = [*self._images[-1], as_data_uri(content)], ""

    def _attempt_with_the_result(self) -> int:
        if (status := self._run.status) in ("queued", "running") or not self._run.output:
            raise InputError(f"The run {self._run.name} is {status}, and has no result yet.")
        return len(self._run._folder.attempts())

    def _serve(self) -> None:
        while True:
            self._status = "Loading the models…"
            try:
                what = {"run": self._run.folder, "attempt": self._attempt, "inbox": self._inbox}
                for text in replies("nbfinetune.inference.converse:converse", **what, **self._options):
                    self._take(json.loads(text))
            except Exception as error:
                with self._guard:
                    if self._answering:
                        self.send({"returned": self._turns[-1]["prompt"]})
                        self._attached, self._images = self._turns[-1].get("images", []), self._images[:-1]
                        self._turns = self._turns[:-1]
                    self._problem, self._answering = message_of(error), False
            with self._guard:
                if not self._answering:  # or a message came just as the process ended
                    self._serving, self._status = False, _UNLOADED
                    return

    def _take(self, said: dict[str, Any]) -> None:
        with self._guard, self.hold_sync():
            self._status = (
                f"The models leave the memory after {self._options['idle_seconds']:g} s with no message."
            )
            if said["number"] == self._number:
                self._turns = [*self._turns[:-1], self._turns[-1] | said["answers"]]
                self._answering = not said["done"]
