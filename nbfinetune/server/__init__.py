"""The Jupyter Server extension: the routes from which the labextension reads runs, with no kernel."""

from typing import Any


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: Any) -> None:
    from jupyter_server.utils import url_path_join

    from nbfinetune.server.handlers import routes

    base = url_path_join(server.web_app.settings["base_url"], "nbfinetune")
    server.web_app.add_handlers(".*$", [(f"{base}/{path}", *rest) for path, *rest in routes()])
