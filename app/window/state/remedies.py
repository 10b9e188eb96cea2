"""Changes of settings that make the draft pass. Each is planned, in a thread, before it is shown."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from PySide6.QtCore import QObject, Signal

from bitlathe.app.window.state.background import Background
from bitlathe.app.window.state.draft import Draft
from bitlathe.core.errors import Refused
from bitlathe.core.events import Finding
from bitlathe.core.findings import errors_among
from bitlathe.core.planning.fixes import Fix
from bitlathe.core.planning.option_search import Settings
from bitlathe.core.planning.options import DEFAULTS
from bitlathe.core.planning.remedies import Judge, advises_options, least_change, plan_judge, plan_remedies
from bitlathe.core.report.settings import setting_label, value_label
from bitlathe.core.settings import Target


class Remedies(QObject):
    """An answer is None until it is ready, and `ready` then says to ask again."""

    ready = Signal()

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self._background = Background(self)
        self._background.finished.connect(self.ready)

    @property
    def busy(self) -> bool:
        return self._background.isRunning()

    def changes(self, draft: Draft) -> list[Settings] | None:
        """Empty if the draft's export passes as it is, or if no change of its settings helps."""
        if not (draft.target_problem or (draft.plan and errors_among(draft.plan.findings))):
            return []
        return self._background.soon("changes", _key(draft), partial(_changes, draft))

    def passing(self, draft: Draft, fixes: Sequence[Fix]) -> list[Fix] | None:
        """Those of the fixes that are not in use, and with which the draft would pass."""
        others = [fix for fix in fixes if not fix.applied]
        if not others:
            return []
        return self._background.soon("fixes", (_key(draft), others), partial(_passing, draft, others))

    def findings(self, draft: Draft) -> list[Finding]:
        """The draft's, without any advice on its export's settings that has not been seen to pass."""
        if draft.plan is None:
            return draft.findings
        passing = self.passing(draft, draft.plan.fixes) or []
        failing = [str(fix) for fix in draft.plan.fixes if fix not in passing]
        is_refused = bool(errors_among(draft.plan.findings))

        def is_untried(finding: Finding) -> bool:
            if is_refused and finding.setting in DEFAULTS and advises_options(finding):
                return True
            return any(words in finding.advice for words in failing)

        return [each.model_copy(update={"advice": ""}) if is_untried(each) else each for each in draft.findings]


def describe_remedy(target: Target, settings: Settings) -> str:
    changed = {name: value for name, value in settings.items() if value != getattr(target, name)}
    fields = (f"{setting_label(name)}: {value_label(name, value)}" for name, value in changed.items())
    return f"It passes with {'; '.join(fields)}."


def _key(draft: Draft) -> object:
    return draft.model, [getattr(draft.job, name) for name in Target.model_fields]


def _target(draft: Draft) -> Target:
    return Target.checked(**{name: getattr(draft.job, name) for name in Target.model_fields})


def _judge(draft: Draft) -> Judge:
    assert draft.model and draft.architecture
    return plan_judge(draft.architecture, draft.model.headers, draft.model.findings_for)


def _changes(draft: Draft) -> list[Settings]:
    assert draft.model and draft.architecture
    if draft.plan:
        return plan_remedies(draft.plan, draft.model.headers, draft.model.findings_for)
    with suppress(Refused):  # a field holds what cannot even be read, as its own message says
        if least := least_change(draft.architecture, _target(draft), _judge(draft), DEFAULTS):
            return [least]
    return []


def _passing(draft: Draft, fixes: Sequence[Fix]) -> list[Fix]:
    found = []
    for fix in fixes:
        with suppress(Refused):
            errors, _, _ = _judge(draft)(_target(draft).model_copy(update=fix.settings))
            found += [] if errors else [fix]
    return found
