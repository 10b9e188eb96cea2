"""Whether the export fits: on the chosen GPU as a bar, and on every other as a list."""

from collections.abc import Sequence

from PySide6.QtCore import QEvent, QRectF, Qt, Signal
from PySide6.QtGui import QPainter, QPainterPath, QPaintEvent, QPen
from PySide6.QtWidgets import QTreeWidgetItem, QWidget

from bitlathe.app.window import theme
from bitlathe.app.window.state.gpu_fits import GpuFit
from bitlathe.app.window.widgets.basics import Icon, label, one_line, row, tooltip
from bitlathe.app.window.widgets.readouts import Table
from bitlathe.core.planning.fit import Fit
from bitlathe.core.planning.plan import Plan
from bitlathe.core.system.disk import describe_bytes

NO_GPU = "Choose a serving GPU"
FIT_TONES = {True: "good", None: "warning", False: "error"}


class MemoryBar(QWidget):
    """One card's memory. What does not fit runs on past a red line."""

    def __init__(self) -> None:
        super().__init__()
        self.fit: Fit | None = None
        self.setFixedHeight(self.fontMetrics().height() + 6)

    def paintEvent(self, event: QPaintEvent) -> None:
        whole, outline = QRectF(self.rect()), QPainterPath()
        outline.addRoundedRect(whole, 5, 5)
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setClipPath(outline)
            painter.fillRect(whole, theme.colour("sunken"))
            fit = self.fit
            if not (fit and fit.memory_bytes):
                return
            scale = whole.width() / max(fit.memory_bytes, fit.needed_bytes)
            spare = fit.memory_bytes - fit.weight_bytes - fit.overhead_bytes
            cache = fit.request_bytes if fit.spills else max(fit.request_bytes, spare)  # vLLM takes all that is left
            tone, left = FIT_TONES[fit.fits], 0.0
            painter.setFont(theme.font(0.9))
            for name, size, ground, ink in (
                ("Weights", fit.weight_bytes, "accent", "on_accent"),
                ("Server", fit.overhead_bytes, "outline", "text"),
                ("Cache", cache, f"{tone}_soft", tone),
            ):
                part = QRectF(left, 0, size * scale, whole.height())
                painter.fillRect(part, theme.colour(ground))
                painter.setPen(theme.colour(ink))
                texts = (f"{name} {describe_bytes(size)}", name)
                fitting = (text for text in texts if painter.fontMetrics().horizontalAdvance(text) + 6 < part.width())
                painter.drawText(part, Qt.AlignmentFlag.AlignCenter, next(fitting, ""))
                left = part.right()
            if fit.fits is False:
                painter.setPen(QPen(theme.colour("error"), 3))
                edge = round(fit.memory_bytes * scale)
                painter.drawLine(edge, 0, edge, self.height())


class FitGauge(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.bar = MemoryBar()
        self._icon = Icon(size=16)
        self.verdict = one_line("", "heading")
        words = QWidget()
        words.setLayout(row(self._icon, (self.verdict, 1), spacing=5))
        words.setFixedWidth(38 * self.fontMetrics().averageCharWidth())
        caption = label("Fit", "muted")
        caption.setMinimumWidth(5 * self.fontMetrics().averageCharWidth())
        self.setLayout(row(caption, (self.bar, 1), words, spacing=14))

    def set(self, plan: Plan | None) -> None:
        self.bar.fit = fit = plan.fit if plan and plan.loads else None
        self.bar.update()
        self.setToolTip(tooltip(f"An estimate. {fit}" if fit and fit.memory_bytes else ""))
        if fit is None or fit.memory_bytes is None:
            tone = "info"
            words = NO_GPU if fit else "Known once it loads"
        elif fit.fits is None:
            tone, words = "warning", "Not known to fit"
        elif fit.fits:
            tone = "good"
            words = f"Fits, {'up to' if fit.spills else 'and holds'} {_tokens(fit)}" if fit.max_tokens else "Fits"
        else:
            tone = "error"
            words = f"Too large by {describe_bytes(fit.needed_bytes - fit.memory_bytes)}"
        self._icon.set_tone(tone)
        self.verdict.setText(words)


class GpuList(Table):
    """A click or Enter chooses the GPU."""

    chosen = Signal(str)

    def __init__(self) -> None:
        super().__init__("The export on each GPU", ("GPU", "GiB", "Tokens"), numbers=(1, 2))
        self.setTextElideMode(Qt.TextElideMode.ElideRight)
        self.headerItem().setToolTip(2, tooltip("How many tokens its cache holds there. Fails: it does not load."))
        self._fits: Sequence[GpuFit] = ()
        for signal in (self.itemClicked, self.itemActivated):
            signal.connect(lambda item: self.chosen.emit(item.text(0)))

    def set(self, fits: Sequence[GpuFit], chosen: str) -> None:
        if fits is not self._fits:
            self._fits = fits
            # The rows stay, and with them the place that they are scrolled to.
            if not self.topLevelItemCount():
                self.set_rows((each.name, f"{each.gib:g}", "") for each in fits)
            self._fill()
        for item in self._items():
            if item.text(0) == chosen and not item.isSelected():
                self.scrollToItem(item)
            item.setSelected(item.text(0) == chosen)

    def changeEvent(self, event: QEvent) -> None:
        if event.type() == QEvent.Type.StyleChange and self.topLevelItemCount():
            self._fill()
        super().changeEvent(event)

    def _items(self) -> list[QTreeWidgetItem]:
        items = map(self.topLevelItem, range(self.topLevelItemCount()))
        return [item for item in items if item]

    def _fill(self) -> None:
        for item, (_, _, fit) in zip(self._items(), self._fits, strict=True):
            tone = FIT_TONES[fit.fits if fit else False]
            item.setIcon(0, theme.icon(theme.TONE_ICONS[tone], tone))
            item.setText(2, _room(fit))


def _room(fit: Fit | None) -> str:
    if fit is None:
        return "Fails"
    return _tokens(fit).removesuffix(" tokens") if fit.fits else "Not known" if fit.fits is None else "Too large"


def _tokens(fit: Fit) -> str:
    count = fit.max_tokens
    if count is None:
        return "Fits"
    if count >= 999_500:
        return f"{count / 1e6:.3g} M tokens"
    return f"{count / 1e3:.3g}k tokens" if count >= 10_000 else f"{count:,} tokens"
