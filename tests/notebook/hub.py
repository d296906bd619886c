"""A stand-in for the hub, on loopback: tests can neither search the real one nor be refused by it at will."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

# Llama 3.1 405B's sizes, which fit no machine that runs these tests.
_SIZES = {"hidden_size": 16384, "intermediate_size": 53248, "num_hidden_layers": 126, "vocab_size": 128256}
CONFIG = json.dumps({"model_type": "llama", "num_attention_heads": 128, "num_key_value_heads": 8, **_SIZES})
MODELS = [
    {
        "id": "acme/huge",
        "gated": False,
        "pipeline_tag": "image-text-to-text",
        "tags": ["license:mit"],
        "safetensors": {"parameters": {}, "total": 405e9},
    },
    {"id": "acme/speech", "pipeline_tag": "text-to-speech"},
    {
        "id": "acme/gated",
        "pipeline_tag": "text-generation",
        "gated": "manual",
        "tags": ['license:<img class="planted">'],
    },
]
_COMMIT = "c" * 40
_FILE = {"type": "file", "path": "config.json", "size": len(CONFIG), "oid": _COMMIT}


class _Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        address, status, headers = urlsplit(self.path), 200, {}
        if address.path == "/api/models":
            query = parse_qs(address.query)
            found = (model for model in MODELS if query["search"][0] in model["id"])
            body = json.dumps(
                [one for one in found if query.get("pipeline_tag") in (None, [one["pipeline_tag"]])]
            )
        elif "/tree/" in address.path:
            body = json.dumps([_FILE])
        elif address.path.startswith("/api/models/acme/"):
            body = json.dumps({"id": "acme", "sha": _COMMIT, "siblings": [{"rfilename": "config.json"}]})
        elif address.path.startswith("/acme/huge/"):
            body, headers = CONFIG, {"ETag": f'"{_COMMIT}"', "X-Repo-Commit": _COMMIT}
        else:
            code = "GatedRepo" if address.path.startswith("/acme/gated/") else "RepoNotFound"
            body, status, headers = "{}", 401, {"X-Error-Code": code}
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body.encode() if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
