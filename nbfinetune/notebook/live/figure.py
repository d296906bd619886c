"""A run's charts as an ordinary Plotly figure."""

from html import escape
from typing import Any

from plotly.graph_objects import Figure
from plotly.subplots import make_subplots

from nbfinetune.api.compare import Comparison
from nbfinetune.api.run import Run
from nbfinetune.notebook.live.charts import Chart, charts_of, overlaid
from nbfinetune.runs.events import History

_COLUMNS = 3


def _charts(run: Run) -> list[Chart]:
    history = History(run._folder)
    return charts_of(
        [history.rows[step] for step in sorted(history.rows)], history.hardware, history.max_steps
    )


def figure(run: Run) -> Figure:
    """Every point logged so far: the loss across the top, and the other charts below it."""
    return _figure(run.name, _charts(run))


def overlay(comparison: Comparison) -> Figure:
    title = comparison._name or "Comparison"
    return _figure(title, overlaid({run.name: _charts(run) for run in comparison.runs}))


def _figure(title: str, charts: list[Chart]) -> Figure:
    if not charts:
        return Figure(layout={"title": f"{title}: nothing has been logged yet"})
    places = [(0, 0), *(divmod(_COLUMNS + n, _COLUMNS) for n in range(len(charts) - 1))]
    height = places[-1][0] + 1
    specs: list[list[dict[str, Any] | None]] = [[None] * _COLUMNS for _ in range(height)]
    for row, column in places:
        specs[row][column] = {} if row else {"colspan": _COLUMNS}
    result = make_subplots(
        height,
        _COLUMNS,
        specs=specs,
        row_heights=[2, *[1] * (height - 1)],
        subplot_titles=[escape(chart.title) for chart in charts],
    )
    for chart, (row, column) in zip(charts, places, strict=True):
        place = {"row": row + 1, "col": column + 1}
        result.update_xaxes(title={"text": chart.x_unit, "standoff": 4}, **place)
        result.update_yaxes(exponentformat="e", **place)
        for line in chart.lines:
            mode = "lines+markers" if line.markers else "lines"
            style = {"mode": mode, "line_color": line.colour, "showlegend": not row}
            result.add_scatter(x=line.x, y=line.y, name=line.name, **style, **place)
    return result.update_layout(
        title=title, height=200 + 220 * height, hovermode="x", template="plotly_white"
    )
