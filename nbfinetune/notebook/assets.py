"""The JavaScript and CSS that the widgets send to the page."""

import gzip
import re
from importlib.resources import files

_STATIC = files("nbfinetune.notebook") / "static"
_RELATIVE_IMPORT = re.compile(r'^(?:import|export) \{.*\} from "\./(.+)";\n', re.MULTILINE)


def static_text(name: str) -> str:
    return (_STATIC / name).read_text(encoding="utf-8")


def one_module(entry: str) -> str:
    """An ES module with those it imports, as one text: anywidget loads a blob, which has no neighbours."""
    sources: dict[str, str] = {}

    def add(name: str) -> None:
        source = static_text(name)
        for imported in _RELATIVE_IMPORT.findall(source):
            add(imported)
        sources[name] = _RELATIVE_IMPORT.sub("", source)

    add(entry)
    return "\n".join(sources.values())


def gzipped_plotly() -> bytes:
    source = files("plotly") / "package_data" / "plotly.min.js"
    return gzip.compress(source.read_bytes(), compresslevel=1)
