"""Loads a model as MLflow's users do, and runs MLflow's scoring server on it."""

import hmac
import os
import socket
from collections.abc import Callable
from typing import Any

import mlflow
import uvicorn
from mlflow.exceptions import MlflowException
from starlette.responses import JSONResponse

from nbfinetune.errors import RunError
from nbfinetune.runs.folder import RunFolder
from nbfinetune.tracking.registry import use_stores
from nbfinetune.tracking.store import Tracking


def load_version(folder: RunFolder, uri: str) -> Any:
    use_stores(Tracking(folder))
    try:
        return mlflow.pyfunc.load_model(uri)
    except MlflowException as error:
        raise RunError(f"MLflow could not load {uri}: {error.message}") from None


def _telling_why(predict: Callable[..., Any]) -> Callable[..., Any]:
    """From MLflow 3.19 the server hides what other exceptions say. Our client is the model's owner."""

    def told(data: Any, params: dict[str, Any] | None = None) -> Any:
        try:
            return predict(data, params=params)
        except MlflowException:
            raise
        except Exception as error:
            raise MlflowException.invalid_parameter_value(str(error) or repr(error)) from error

    return told


def _wanting_token(app: Any, token: str) -> Any:
    """Every user of the machine can reach loopback."""

    async def guarded(scope: Any, receive: Any, send: Any) -> None:
        scheme, _, given = dict(scope.get("headers", [])).get(b"authorization", b"").partition(b" ")
        allowed = scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), token.encode())
        await (app if allowed or scope["type"] == "lifespan" else refusal)(scope, receive, send)

    message = "Send the server's token in the header `Authorization: Bearer TOKEN`."
    refusal = JSONResponse(
        {"message": message, "error": {"message": message}}, 401, {"WWW-Authenticate": "Bearer"}
    )
    return guarded


def serve_forever(
    model: Any, more_routes: Any, listening: socket.socket, token: str, on_ready: Callable[[], None]
) -> None:
    """The application that `mlflow models serve` runs, but on our socket, and in this process."""
    os.environ.setdefault("MLFLOW_SCORING_SERVER_REQUEST_TIMEOUT", "3600")  # a CPU may need over 60 s
    from mlflow.pyfunc import scoring_server
    from starlette.middleware.trustedhost import TrustedHostMiddleware

    model.predict = _telling_why(model.predict)
    app = scoring_server.init(model)
    app.include_router(more_routes)
    # A web page could otherwise reach it, through a name of its own that resolves to loopback.
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
    on_ready()  # requests wait in the socket's queue
    uvicorn.Server(uvicorn.Config(_wanting_token(app, token), log_level="warning")).run([listening])
