"""Redacts one text: every rule that is triggered, on every view, until nothing more is found."""

import re
from collections.abc import Iterable

from agentaudit.shared.redaction import known
from agentaudit.shared.redaction.markers import marker
from agentaudit.shared.redaction.rulebook import Rulebook
from agentaudit.shared.redaction.spans import Cover, Span, cut
from agentaudit.shared.redaction.unescape import views

MAX_PASSES = 6
_SURROGATE = re.compile("[\ud800-\udfff]")


class Scanner:
    def __init__(self, rules: Rulebook, values: known.KnownValues) -> None:
        self.names = rules.names
        self._rules = rules
        self._known = values

    def is_quiet(self, text: str) -> bool:
        """True only if no rule could find anything in the text, or in any of its lines."""
        for view in views(text):
            try:
                data = view.text.encode()
            except UnicodeEncodeError:  # half an emoji, which the careful pass reads past
                return False
            if self._known.occur_in(data):
                return False
            for rule in self._rules.triggered(data):
                if not rule.one_line or any(rule.spans(view.text, self.names)):
                    return False
        return True

    def redact(self, text: str, found: Iterable[Span] = ()) -> str:
        """`found` is what the text's place in a structure gave away."""
        # A marker changes what stands beside it. Going on until a pass finds nothing is what
        # makes twice equal once; giving up the text keeps the number of passes bounded.
        for _ in range(MAX_PASSES):
            redacted = cut(text, self.spans(text, found))
            if redacted is text:
                return text
            text, found = redacted, ()
        return marker("text")

    def spans(self, text: str, found: Iterable[Span] = ()) -> list[Span]:
        spans: list[Span] = []
        excepted: list[tuple[int, int]] = []
        for view in views(text if text.isascii() else _SURROGATE.sub("\ufffd", text)):
            data = view.text.encode()
            here = list(self._known.spans(view.text)) if self._known.occur_in(data) else []
            for rule in self._rules.triggered(data):
                here += rule.spans(view.text, self.names)
            spans += (view.in_original(span) for span in here if span.start < span.end)
            for exception in self._rules.exceptions if spans or found else ():
                for offset, match in exception.matches(view.text):
                    if match[0]:
                        span = Span(offset + match.start(), offset + match.end(), "")
                        excepted.append(view.in_original(span)[:2])
        spans = [*_without_split_escapes(text, spans), *found]
        if not excepted:
            return spans
        allowed = Cover(excepted)
        return [span for span in spans if span.kind == known.KIND or span not in allowed]


def _without_split_escapes(text: str, spans: list[Span]) -> list[Span]:
    """Undecoded, the `n` of `\\n` joins the next word. The decoded view's span is the true one."""
    edges = {span[:2] for span in spans}
    return [
        span
        for span in spans
        if not text.endswith("\\", 0, span.start)
        or edges.isdisjoint((span.start + skip, span.end) for skip in (1, 3, 5))
    ]
