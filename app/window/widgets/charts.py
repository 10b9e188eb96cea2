"""pyqtgraph plots in the theme's colours.

Subclasses keep their data and draw it again when the theme changes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import QEvent, Qt
from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QWidget

from bitlathe.app.window import theme
from bitlathe.app.window.widgets.basics import column, fill

SOLID, DASHED, DOTTED = Qt.PenStyle.SolidLine, Qt.PenStyle.DashLine, Qt.PenStyle.DotLine


class Chart(QWidget):
    def __init__(self, name: str, x_title: str = "", y_title: str = "") -> None:
        super().__init__()
        self._titles = {"bottom": x_title, "left": y_title}
        self.view = pg.PlotWidget(background=None, enableMenu=False)
        self.view.setObjectName("clear")
        self.view.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.plot = self.view.getPlotItem()
        self.plot.hideButtons()
        self.plot.setMouseEnabled(False, False)
        # Once only: with a title in place, this call itself rescales the ticks.
        for side in self._titles:
            self.plot.getAxis(side).enableAutoSIPrefix(False)
            self.plot.getAxis(side).setZValue(-1000)  # grid lines go under the data
        self.setAccessibleName(name)
        self.setMinimumHeight(90)
        fill(self.view)
        self.setLayout(column(self.view))
        self._colour_axes()

    def draw(self) -> None:
        raise NotImplementedError

    def changeEvent(self, event: QEvent) -> None:
        if event.type() in (QEvent.Type.StyleChange, QEvent.Type.PaletteChange) and self.isVisible():
            self._follow_theme()

    def showEvent(self, event: QShowEvent) -> None:
        self._follow_theme()

    def _follow_theme(self) -> None:
        """Once for each switch, and only when in view: a switch sends several events to every chart."""
        if self._colours is not theme.colours():
            self._colour_axes()
            self.draw()

    def _colour_axes(self) -> None:
        self._colours = theme.colours()
        small = theme.font(0.85)
        for side, title in self._titles.items():
            axis = self.plot.getAxis(side)
            axis.setPen(theme.colour("outline"))
            axis.setTextPen(theme.colour("muted"))
            axis.setStyle(
                tickFont=small,
                maxTickLevel=0,
                tickLength=0,
                tickTextOffset=5,
                hideOverlappingLabels=False,
            )
            if title:
                axis.setLabel(title, **{"color": theme.colours()["muted"], "font-size": f"{small.pointSizeF()}pt"})
        self.plot.showGrid(y=True, alpha=0.35)

    def line(
        self,
        x: Any,
        y: Any,
        role: str,
        *,
        dot: int = 0,
        width: float = 1.0,
        style: Qt.PenStyle = SOLID,
    ) -> None:
        pen = pg.mkPen(theme.colour(role), width=width, style=style)
        self.plot.addItem(pg.PlotCurveItem(x, y, pen=pen, antialias=True))
        if dot:
            self.dots(x, y, role, dot)

    def dots(self, x: Any, y: Any, role: str, size: int, symbol: str = "o") -> None:
        self.plot.addItem(pg.ScatterPlotItem(x, y, size=size, symbol=symbol, pen=None, brush=theme.colour(role)))


class Bars(Chart):
    def __init__(self, name: str, x_title: str = "", y_title: str = "") -> None:
        super().__init__(name, x_title, y_title)
        self.places: Sequence[float] = ()
        self.heights: Sequence[float] = ()
        self._width = 1.0

    def set(self, x: Sequence[float], heights: Sequence[float], width: float = 1.0) -> None:
        self.places, self.heights, self._width = x, heights, width
        self.draw()

    def draw(self) -> None:
        self.plot.clear()
        if self.heights:
            crowded = len(self.heights) > 64  # a bar thinner than a pixel shows only by its outline
            bars = pg.BarGraphItem(x=self.places, height=self.heights, width=self._width * 0.8)
            bars.setOpts(brush=theme.colour("accent"), pen=pg.mkPen(theme.colour("accent") if crowded else None))
            self.plot.addItem(bars)
            self.plot.setYRange(0, max(*self.heights, 1) * 1.15, padding=0)


class SearchCurve(Chart):
    """AWQ's error at each exponent that it tried, with the best one marked."""

    def __init__(self) -> None:
        super().__init__("AWQ search curve", "scaling exponent")
        self.points: Sequence[tuple[float, float]] = ()

    def set(self, points: Sequence[tuple[float, float]]) -> None:
        self.points = sorted(point for point in points if np.isfinite(point[1]))
        self.draw()

    def draw(self) -> None:
        self.plot.clear()
        if self.points:
            x, y = np.array(self.points).T
            self.line(x, y, "accent", dot=5, width=1.5)
            self.dots(x[[y.argmin()]], y[[y.argmin()]], "series_1", 12, "d")


class AgainstSize(Chart):
    def __init__(self, name: str, y_title: str, from_zero: bool) -> None:
        super().__init__(name, "size", y_title)
        self._from_zero = from_zero
        self.plot.layout.setContentsMargins(1, 8, 14, 1)  # for the labels of the outermost ticks
        self.points: Sequence[tuple[float, float, str, str]] = ()  # size, figure, colour role, name

    def set(self, points: Sequence[tuple[int, float, str, str]]) -> None:
        gigabytes = any(size >= 1e9 for size, *_ in points)
        self._titles["bottom"] = f"size in {'GB' if gigabytes else 'MB'}"
        unit = 1e9 if gigabytes else 1e6
        self.points = [(size / unit, y, role, name) for size, y, role, name in points if np.isfinite(y)]
        self._colour_axes()
        self.draw()

    def draw(self) -> None:
        self.plot.clear()
        for role in dict.fromkeys(point[2] for point in self.points):
            x, y = np.array([point[:2] for point in self.points if point[2] == role]).T
            self.dots(x, y, role, 7 if role == "baseline" else 11)
        for size, figure, role, name in self.points:
            if name:
                tag = pg.TextItem(name, color=theme.colour(role), anchor=(0, 1))
                tag.setPos(size, figure)
                self.plot.addItem(tag)
        sizes = [point[0] for point in self.points] or [1.0]
        ys = [point[1] for point in self.points] or [1.0]
        y_range = (0, max(ys) * 1.2 or 1) if self._from_zero else (min(ys) - 3, max(ys) + 3)
        self.plot.setRange(xRange=(min(sizes) * 0.85, max(sizes) * 1.15), yRange=y_range, padding=0)
