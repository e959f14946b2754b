"""Redacts one text: every rule that is triggered, on every view, until nothing more is found."""

import re
from collections.abc import Iterable

from agentaudit.shared.redaction import known
from agentaudit.shared.redaction.markers import Detection, RangeSet, insert_markers, marker
from agentaudit.shared.redaction.ruleset import RuleSet
from agentaudit.shared.redaction.unescape import views

MAX_PASSES = 6
_SURROGATE = re.compile("[\ud800-\udfff]")


class Scanner:
    def __init__(self, rules: RuleSet, values: known.KnownValues) -> None:
        self.names = rules.names
        self._rules = rules
        self._known = values

    def is_clean(self, text: str) -> bool:
        """Return True only if no rule could find anything in the text, or in any of its lines."""
        for view in views(text):
            try:
                data = view.text.encode()
            except UnicodeEncodeError:  # half an emoji, which the careful pass reads past
                return False
            if self._known.occur_in(data):
                return False
            for rule in self._rules.triggered(data):
                if not rule.one_line or any(rule.detect(view.text, self.names)):
                    return False
        return True

    def redact(self, text: str, found: Iterable[Detection] = ()) -> str:
        """Return the text without its secrets. `found` holds those that its field gave away."""
        # A marker changes what stands beside it. Going on until a pass finds nothing is what
        # makes twice equal once; giving up the text keeps the number of passes bounded.
        for _ in range(MAX_PASSES):
            redacted = insert_markers(text, self.detect(text, found))
            if redacted is text:
                return text
            text, found = redacted, ()
        return marker("text")

    def detect(self, text: str, found: Iterable[Detection] = ()) -> list[Detection]:
        detections: list[Detection] = []
        excepted: list[tuple[int, int]] = []
        for view in views(text if text.isascii() else _SURROGATE.sub("\ufffd", text)):
            data = view.text.encode()
            here = list(self._known.detect(view.text)) if self._known.occur_in(data) else []
            for rule in self._rules.triggered(data):
                here += rule.detect(view.text, self.names)
            detections += (
                view.in_original(detection) for detection in here if detection.start < detection.end
            )
            for exception in self._rules.exceptions if detections or found else ():
                for offset, match in exception.matches(view.text):
                    if match[0]:
                        detection = Detection(offset + match.start(), offset + match.end(), "")
                        excepted.append(view.in_original(detection)[:2])
        detections = [*_without_split_escapes(text, detections), *found]
        if not excepted:
            return detections
        allowed = RangeSet(excepted)
        return [
            detection
            for detection in detections
            if detection.kind == known.KIND or detection not in allowed
        ]


def _without_split_escapes(text: str, detections: list[Detection]) -> list[Detection]:
    """Drop detections that took the `n` of `\\n` for the start of the next word."""
    edges = {detection[:2] for detection in detections}
    return [
        detection
        for detection in detections
        if not text.endswith("\\", 0, detection.start)
        or edges.isdisjoint((detection.start + skip, detection.end) for skip in (1, 3, 5))
    ]
