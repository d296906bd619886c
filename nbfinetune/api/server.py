"""A served model, and the client for it."""

import json
import secrets
import weakref
from collections.abc import Callable, Sequence
from http.client import HTTPConnection, HTTPException
from typing import Any, Self

from nbfinetune.errors import InputError, RunError
from nbfinetune.launch.child import replies
from nbfinetune.runs.folder import RunFolder

_ADDRESS = "http://127.0.0.1:"


class _Token(str):
    """Text like any other, but a cell that ends with it does not save it in the notebook."""

    def __repr__(self) -> str:
        return "<the server's token; print() shows it>"


class Server:
    """MLflow's scoring server, on loopback. It ends with `stop()`, with this object, or with the kernel."""

    url: str
    """Where to POST requests in MLflow's form."""
    base_url: str
    """For an OpenAI client, whose `api_key` is the token."""
    token: str
    """Each request needs the header `Authorization: Bearer TOKEN`. `chat` and `predict` send it."""

    def __init__(
        self, folder: RunFolder, uri: str | None, port: int | None, say: Callable[[str], None]
    ) -> None:
        self._model = uri or f"the run {folder.name}"
        self.token = _Token(secrets.token_urlsafe(32))
        self._texts = replies(  # its arguments go through a pipe, which no other user can see
            "nbfinetune.inference.serve:serve", run=folder.path, uri=uri, port=port or 0, token=self.token
        )
        self._end = weakref.finalize(self, self._texts.close)
        while not (text := next(self._texts)).startswith(_ADDRESS):
            say(text)
        self._port, self.url = int(text.removeprefix(_ADDRESS)), f"{text}/invocations"
        self.base_url = f"{text}/v1"

    def predict(self, request: dict[str, Any]) -> Any:
        """Sends JSON, such as `{"messages": [...]}` or `{"inputs": [...]}`, and returns the reply."""
        if not self._end.alive:
            raise RunError("This server was stopped. Start another with run.serve().")
        connection = HTTPConnection("127.0.0.1", self._port)  # urllib would go through a proxy
        try:
            headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self.token}"}
            connection.request("POST", "/invocations", json.dumps(request), headers)
            response = connection.getresponse()
            body = response.read().decode(errors="replace")
        except (OSError, HTTPException) as error:
            raise RunError(f"The server has ended ({error}). Start another with run.serve().") from None
        finally:
            connection.close()
        if response.status == 400:
            cause = json.loads(body)["message"].rpartition("Error: ")[2]  # the request itself comes first
            raise InputError(f"The model refuses the request: {cause}")
        if response.status != 200:
            raise RunError(f"The server answered with HTTP {response.status}: {body[:500]}")
        return json.loads(body)

    def chat(
        self,
        prompt: str | Sequence[dict[str, Any]],
        *,
        images: Any = (),
        system: str | None = None,
        temperature: float = 0.0,
        max_tokens: int = 256,
    ) -> str:
        """A chat model's answer to a text, or to a list of messages. `images` go with the last."""
        from nbfinetune.recipe.images import image_uris

        messages: list[Any] = [{"role": "system", "content": system}] if system else []
        messages += [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if parts := [{"type": "image_url", "image_url": {"url": uri}} for uri in image_uris(images)]:
            messages[-1] = messages[-1] | {
                "content": [*parts, {"type": "text", "text": messages[-1]["content"]}]
            }
        reply = self.predict({"messages": messages, "temperature": temperature, "max_tokens": max_tokens})
        return reply[0]["choices"][0]["message"]["content"]

    def stop(self) -> None:
        self._end()

    def _wait(self) -> None:
        """Raises if the server ends by itself."""
        for _ in self._texts:
            pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<Server of {self._model}: {self.url if self._end.alive else 'stopped'}>"
