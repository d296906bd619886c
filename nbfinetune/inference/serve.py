"""MLflow's scoring server for one model, with OpenAI's routes beside its own, on loopback."""

import socket
import tempfile
from pathlib import Path

from nbfinetune.compat import served_object
from nbfinetune.errors import InputError
from nbfinetune.export.register import package_of
from nbfinetune.inference.openai_api import openai_routes
from nbfinetune.model.result import Result
from nbfinetune.progress import progress
from nbfinetune.runs.folder import RunFolder
from nbfinetune.tracking.serving import load_version, serve_forever


def serve(run: str, uri: str | None, port: int, token: str) -> None:
    """Never returns. Its last word of progress is its address."""
    try:
        listening = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise InputError(f"Cannot serve on port {port}: {error.strerror}. Give another, or none.") from None
    if uri:
        progress(f"Loading {uri}.")
        model = load_version(RunFolder(Path(run)), uri)
    else:
        path = Path(tempfile.mkdtemp(), "model")
        package_of(Result.open(run)).save_model(str(path))
        model = load_version(RunFolder(Path(run)), str(path))
    address = f"http://127.0.0.1:{listening.getsockname()[1]}"
    serve_forever(model, openai_routes(served_object(model)), listening, token, lambda: progress(address))
