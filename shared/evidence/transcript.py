"""The transcript in an evidence file: one page, in both languages, that loads nothing."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import jinja2

from agentaudit.shared.checks.conduct import RunReport, gist_of
from agentaudit.shared.evidence.manifest import Manifest
from agentaudit.shared.runs.run import Run
from agentaudit.shared.values import jsontext
from agentaudit.shared.values.aliases import display

# They would show the characters after them in another order.
_OVERRIDES = {0x202D: "[U+202D]", 0x202E: "[U+202E]"}


@dataclass(frozen=True)
class SealedTurn:
    """A log and its notes, each as the texts that its proof seals."""

    log: Mapping[str, str | None]
    notes: Sequence[Mapping[str, str | None]]
    standing: Collection[str]
    """The ids of the notes that no later one replaced."""

    @property
    def run(self) -> Run:
        time = datetime.fromisoformat(f"{self.log['created_at']}Z")
        return Run.from_row({**self.log, "id": int(self.log["id"] or 0), "created_at": time})


def render_transcript(
    manifest: Manifest, turns: Sequence[SealedTurn], report_of: Callable[[Run], RunReport | None]
) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(parse=jsontext.load, display=display, gist=gist_of)
    environment.globals["report_of"] = report_of
    template = Path(__file__).with_name("transcript.html").read_text(encoding="utf-8")
    page = environment.from_string(template).render(manifest=manifest, turns=turns)
    return page.translate(_OVERRIDES)
