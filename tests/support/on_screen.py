"""What a reader would stumble on in a window: text that is cut off, and jargon with no meaning on hover."""

import html
import re

from PySide6.QtCore import QPoint
from PySide6.QtWidgets import QAbstractButton, QComboBox, QHeaderView, QLabel, QPushButton
from superqt import QElidingLabel

from bitlathe.app.window.terms import explanation

# Listed apart from the help's glossary, so that a term which that loses is missed here.
JARGON = re.compile(
    r"\b(KL|TP|KV|GGUF|AWQ|GPTQ|FP8|NVFP4|INT8|EXL2|I?Q[2-8]_[A-Z0-9]+|vLLM|llama\.cpp|Ollama|LoRA|MLP|NaN|Marlin"
    r"|[Pp]erplexity|[Tt]op-1|[Cc]alibration|[Hh]eld-out|[Kk]ernel|[Tt]oken|[Qq]uantiz|[Cc]heckpoint|[Dd]amping"
    r"|bfloat16|[Cc]ache\b|[Ee]xpert|[Gg]roup|[Pp]lain rounding|[Tt]uning|[Cc]odebook|[Pp]rojector|[Tt]ower)"
)


def _shown(window, kind):
    return [each for each in window.findChildren(kind) if each.isVisible()]


def _own_tooltip(widget):
    while widget and not widget.toolTip():
        widget = widget.parentWidget()
    return html.unescape(widget.toolTip()) if widget else ""


def unexplained_terms(window):
    places = [(each, QPoint(), each.text()) for kind in (QLabel, QAbstractButton) for each in _shown(window, kind)]
    for header in _shown(window, QHeaderView):
        for index in (index for index in range(header.count()) if not header.isSectionHidden(index)):
            text = header.model().headerData(index, header.orientation()) or ""
            places.append((header.viewport(), QPoint(header.sectionViewportPosition(index) + 2, 2), text))
    missing = set()
    for widget, point, text in places:
        for term in JARGON.findall(text):
            if not (_own_tooltip(widget) or _meanings(widget, point, term)):
                missing.add(f"{term} in {text!r}")
    return sorted(missing)


def _meanings(widget, point, term):
    """Those that the widget's explanation gives for the term alone."""
    alone = explanation(QLabel(term + ("e" if term.lower() == "quantiz" else "")), QPoint())
    return [each for each in alone.split("\n\n") if each and each in explanation(widget, point)]


def clipped_texts(window):
    """A user's own long names and paths may be shortened, so give it none."""
    found = []
    for label in _shown(window, QLabel):
        if isinstance(label, QElidingLabel):
            is_cut = QLabel.text(label) != label.text() and "/" not in label.text()
        elif label.wordWrap():
            is_cut = label.heightForWidth(label.width()) > label.height()
        else:
            is_cut = label.sizeHint().width() > label.width()
        found += [label.text()] * (is_cut and bool(label.text()))
    found += [each.text() for each in _shown(window, QPushButton) if each.sizeHint().width() > each.width()]
    for box in _shown(window, QComboBox):
        found += [box.currentText()] * (box.fontMetrics().horizontalAdvance(box.currentText()) > box.width() - 34)
    return found
