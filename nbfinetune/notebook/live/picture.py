"""Draws a run's charts as a small PNG.

With Pillow, because this runs every few seconds in a thread of the user's kernel: Plotly needs a browser
to make a picture, and Matplotlib is not safe in threads.
"""

import io
import itertools
import math
from functools import cache

from PIL import Image, ImageDraw, ImageFont

from nbfinetune.api.charts import PALE_BLUE, Chart, Line

WIDTH = 900
_SCALE = 2  # drawn larger and then reduced, as Pillow does not smooth lines
_TOP_HEIGHT, _ROW_HEIGHT, _MARGIN = 240, 130, 10
_MOST_IN_A_ROW = 6
_INK, _DIM, _GRID = "#222222", "#666666", "#e4e4e4"


@cache
def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(12 * _SCALE)


def _ticks(low: float, high: float, count: int, least: float = 0) -> list[float]:
    """Up to about `count` round numbers between `low` and `high`, at least `least` apart."""
    rough = max((high - low) / count, least)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _label(value: float | None) -> str:
    if value is None:
        return "NaN"
    if 1000 <= abs(value) < 1e6:
        return f"{value / 1000:.3g}k"
    return (
        f"{value:.1e}".replace(".0e", "e").replace("e-0", "e-") if 0 < abs(value) < 0.01 else f"{value:.3g}"
    )


def _span(values: list[float]) -> tuple[float, float]:
    low, high = min(values, default=0), max(values, default=0)
    return low, high if high > low else low + (abs(low) or 1)


class _Plot:
    """One chart in its box on the picture."""

    def __init__(self, pen: ImageDraw.ImageDraw, chart: Chart, box: tuple[float, ...], main: bool) -> None:
        self.pen, self.chart, self.main = pen, chart, main
        self.corner = box[0], box[1]
        self.left, self.top, self.right, self.bottom = box[0] + 42, box[1] + 28, box[2] - 14, box[3] - 24
        values = [y for line in chart.lines for y in line.y if y is not None]
        self.xs = _span([x for line in chart.lines for x in line.x])
        self.ys = _span(values if main else [0, *values])

    def across(self, x: float) -> float:
        return self.left + (x - self.xs[0]) / (self.xs[1] - self.xs[0]) * (self.right - self.left)

    def down(self, y: float) -> float:
        return self.bottom - (y - self.ys[0]) / (self.ys[1] - self.ys[0]) * (self.bottom - self.top)

    def text(self, x: float, y: float, text: str, anchor: str, colour: str = _DIM) -> None:
        self.pen.text((x * _SCALE, y * _SCALE), text, colour, _font(), anchor)

    def stroke(self, points: list[tuple[float, float]], colour: str, width: int) -> None:
        self.pen.line([(x * _SCALE, y * _SCALE) for x, y in points], colour, width)

    def draw(self) -> None:
        self.text(*self.corner, self.chart.title, "la", _INK)
        for y in _ticks(*self.ys, 6 if self.main else 4):
            level = round(self.down(y))  # between two pixels it would fade away
            self.stroke([(self.left, level), (self.right, level)], _GRID, _SCALE)
            self.text(self.left - 5, level, _label(y), "rm")
        by_step = self.chart.x_unit == "step"
        for x in _ticks(*self.xs, 10 if self.main else 3, least=by_step):
            self.text(self.across(x), self.bottom + 5, _label(x) if by_step else f"{x:g} min", "ma")
        for line in self.chart.lines:
            self.line(line)
        if self.main:
            self.legend()

    def line(self, line: Line) -> None:
        for _, stretch in itertools.groupby(zip(line.x, line.y, strict=True), lambda point: point[1] is None):
            points = [(self.across(x), self.down(y)) for x, y in stretch if y is not None]
            self.stroke(points, line.colour, 2 if line.colour == PALE_BLUE else 4)
            if len(points) == 1 or (line.markers and len(points) <= 60):
                for x, y in points:
                    self.pen.circle((x * _SCALE, y * _SCALE), 3 * _SCALE, line.colour)

    def legend(self) -> None:
        x, y = self.right, self.corner[1]
        for line in reversed(self.chart.lines):
            text = f"{line.name} {_label(line.y[-1])}"
            if x - _font().getlength(text) / _SCALE < self.left + 40:
                break  # a sweep can have more lines than there is room to name
            self.text(x, y, text, "ra")
            x -= _font().getlength(text) / _SCALE + 32
            self.stroke([(x + 15, y + 8), (x + 27, y + 8)], line.colour, 3 * _SCALE)


def picture(charts: list[Chart]) -> bytes:
    """The first chart across the top, and the others in rows below it."""
    main, *others = charts
    rows = math.ceil(len(others) / _MOST_IN_A_ROW)
    height = _TOP_HEIGHT + rows * _ROW_HEIGHT
    image = Image.new("RGB", (WIDTH * _SCALE, height * _SCALE), "white")
    pen = ImageDraw.Draw(image)
    _Plot(pen, main, (_MARGIN, _MARGIN, WIDTH, _TOP_HEIGHT), main=True).draw()
    for n, chart in enumerate(others):
        columns = math.ceil(len(others) / rows)
        width, (row, column) = (WIDTH - _MARGIN) / columns, divmod(n, columns)
        left, top = _MARGIN + column * width, _TOP_HEIGHT + row * _ROW_HEIGHT
        box = left, top + 4, left + width, top + _ROW_HEIGHT
        _Plot(pen, chart, box, main=False).draw()
    file = io.BytesIO()
    image.reduce(_SCALE).quantize(64, Image.Quantize.MAXCOVERAGE).save(file, "PNG")
    return file.getvalue()
