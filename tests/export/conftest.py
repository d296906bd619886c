"""One trained run for these tests to export, and servers on loopback."""

import contextlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest

from nbfinetune import Run
from tests.training import start

PROMPTS = ["Count to 3, 5.", "Count to 11, 704.", "Hello"]


@pytest.fixture(scope="session")
def _trained(session_home, tiny_model, chats):
    with session_home():
        settings = {"train__max_steps": 80, "train__save_total_limit": None, "train__save_steps": 20}
        settings |= {"lora__modules_to_save": ["lm_head"], "compute__env": {"SITE": "a-private-setting"}}
        return start(tiny_model, chats, "count", data__eval=6, **settings).wait().folder


@pytest.fixture
def run(_trained, home):
    """A copy, in this test's own home, of a run that has learned to count and to stop."""
    return Run(shutil.copytree(_trained, home / "runs" / "count"))


@contextlib.contextmanager
def stand_in(respond):
    """`respond(method, path, fields)` gives a status and JSON. A body that is not JSON is `fields["raw"]`."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            address, raw = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
            is_json = raw and "application/json" in self.headers.get("Content-Type", "")
            fields = dict(parse_qsl(address.query)) | (json.loads(raw) if is_json else {"raw": raw})
            status, reply = respond(self.command, address.path, fields)
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = answer

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def greedy(model, tokenizer, prompt, system=None, limit=60):
    """With Transformers alone. The answer must end by itself, at the folder's stop token."""
    messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    new = model.generate(**inputs, max_new_tokens=limit, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    assert len(new) < limit
    return tokenizer.decode(new, skip_special_tokens=True)
