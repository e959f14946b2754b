"""Redacts texts: every rule, on every view of a text, until nothing more is found."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from agentaudit.shared.redaction import known, literals
from agentaudit.shared.redaction.extractors import EXTRACTORS
from agentaudit.shared.redaction.markers import Detection, find_markers, insert_markers, marker
from agentaudit.shared.redaction.patterns import RegexMatch
from agentaudit.shared.redaction.ranges import RangeSet, surroundings
from agentaudit.shared.redaction.ruleset import Rule, RuleSet
from agentaudit.shared.redaction.unescape import View, views
from agentaudit.shared.values.text import has_surrogate

MAX_PASSES = 6
_MAX_JOINED_LENGTH = 2048  # shorter texts are scanned together, which saves the cost of a call
_MARKER_MARGIN = 512
_MAX_REMEMBERED_SIZE = 1_000_000
_ENTRY_SIZE = 100  # what a short text costs in a set
_SURROGATE = re.compile("[\ud800-\udfff]")

_CONTEXT_LENGTH = 1024
_ELLIPSIS = re.compile(
    r"""(?:\.\.\.(?<=[^\s"'.]{4}...)|…(?<=[^\s"'.]{4}.))[^"'\n]{0,80}$""", re.MULTILINE
)
_OPEN_STRING = re.compile(
    r"""(?:["'][:,] ?|[\[({]|^ +)b?(?P<quote>["'])(?:(?!(?P=quote))[^\\]|\\.)*+\Z"""
)
_URL_LOGIN = re.compile(r"""://[\w.%-]*:(?!\d*(?:/|\Z))[^\s"'@]+\Z""")
_KEY_PART = re.compile(r"(?=.*(?:\d|[a-z][A-Z]))[\w+/-]{8}", re.ASCII)


class Scanner:
    """Holds one set of rules and known values, and the texts that were lately clean under them."""

    def __init__(self, rules: RuleSet, values: known.KnownValues) -> None:
        self.names = rules.names
        self.known = values
        self._rules = rules
        self._clean: set[str] = set()
        self._clean_size = 0

    def unseen(self, texts: set[str]) -> set[str]:
        """Return the texts that are not remembered as clean."""
        return texts - self._clean

    def remember(self, texts: set[str]) -> None:
        """Note that these texts are clean. Instructions and field names recur in every run."""
        size = sum(map(len, texts)) + _ENTRY_SIZE * len(texts)
        if size > _MAX_REMEMBERED_SIZE // 4:
            return
        if self._clean_size + size > _MAX_REMEMBERED_SIZE:
            self.forget()
        self._clean_size += size
        self._clean |= texts

    def forget(self) -> None:
        self._clean, self._clean_size = set(), 0

    def suspects(self, texts: set[str]) -> set[str]:
        """Return the texts that need a closer look. No rule matches in the others."""
        short = [text for text in texts if len(text) < _MAX_JOINED_LENGTH]
        try:
            suspects = self._matching(short)
        except UnicodeEncodeError:
            suspects = set(short)
        suspects.update(texts.difference(short), filter(_is_cut, short))
        return suspects

    def redact(self, text: str, found: Iterable[Detection] = ()) -> str:
        """Return the text without its secrets. `found` holds those that its field revealed."""
        # A marker can change how its neighbours read, so passes go on until one finds nothing.
        # Redacting again then changes nothing. A text that never settles is removed whole.
        for _ in range(MAX_PASSES):
            redacted = insert_markers(text, self.detect(text, found))
            if redacted is text or self._is_settled(redacted):
                return redacted
            text, found = redacted, ()
        return marker("text")

    def detect(self, text: str, found: Iterable[Detection] = ()) -> list[Detection]:
        """Return the secrets in a text, with those already `found`, less the user's exceptions."""
        if has_surrogate(text):  # half an emoji has no UTF-8 form
            text = _SURROGATE.sub("\ufffd", text)
        return self.detect_whole(text, [*found, *self._detect_at_cuts(text)])

    def detect_whole(
        self, text: str, found: Sequence[Detection] = (), parse_literals: bool = True
    ) -> list[Detection]:
        """Do as `detect` does, for a text that is not cut short and can be encoded."""
        detections: list[Detection] = []
        excepted: list[Detection] = []
        for view in views(text):
            here = self.known.detect(view.text)
            for rule, matches in self._rules.find(view):
                if parse_literals or rule.read != "literal":
                    here += self._extract(rule, view.text, matches)
            detections += (view.in_original(item) for item in here if item.start < item.end)
            if detections or found:
                excepted += map(view.in_original, self._exceptions(view))
        detections = [*_without_split_escapes(text, detections), *found]
        if not excepted:
            return detections
        allowed = RangeSet(item[:2] for item in excepted)
        return [d for d in detections if d.kind == known.KIND or not allowed.covers(d.start, d.end)]

    def _detect_at_cuts(self, text: str) -> Iterator[Detection]:
        """Yield what is left of a secret where JSON or a repr is cut short within a string.

        A part of a key is too short for its rule. So the string is given a likely ending first.
        """
        completions = [(start, end, text[start:end] + more) for start, end, more in _endings(text)]
        if not completions:
            return
        suspects = self._matching([completed for _, _, completed in completions])
        done = 0
        for start, end, completed in completions:
            if end > done and completed in suspects:
                for found in self.detect_whole(completed):
                    if start + found.start < end <= start + found.end:
                        done = end
                        yield Detection(start + found.start, end, found.kind)

    def _extract(self, rule: Rule, text: str, matches: list[RegexMatch]) -> Iterable[Detection]:
        if rule.read == "literal":
            return literals.detect(text, matches, self)
        return EXTRACTORS[rule.read](rule, text, matches, self.names)

    def _exceptions(self, view: View) -> Iterator[Detection]:
        for exception in self._rules.exceptions:
            for match in exception.matches(view.text):
                if match.start < match.end:
                    yield Detection(match.start, match.end, "")

    def _is_settled(self, text: str) -> bool:
        """Tell whether a long text, just redacted, has nothing more to remove near its markers."""
        if len(text) < _MAX_JOINED_LENGTH:
            return False
        markers = (item[:2] for item in find_markers(text))
        for start, end in surroundings(text, markers, _MARKER_MARGIN):
            piece = text[start:end]
            if insert_markers(piece, self.detect(piece)) is not piece:
                return False
        return True

    def _matching(self, texts: list[str]) -> set[str]:
        """Return the texts in which any pattern matches, from one scan of them all."""
        touched: list[Detection] = []
        for view in views("\n".join(texts)):
            here = self.known.detect(view.text)
            for _, matches in self._rules.find(view):
                here += (Detection(m.start, m.end, "") for m in matches if m.start < m.end)
            if here:
                touched += map(view.in_original, here)
        if not touched:
            return set()
        starts = list(accumulate((len(text) + 1 for text in texts), initial=0))
        suspects = set()
        for start, end, _ in touched:
            suspects.update(texts[bisect_right(starts, start) - 1 : bisect_right(starts, end)])
        return suspects


def _without_split_escapes(text: str, detections: list[Detection]) -> list[Detection]:
    """Drop detections that took the `n` of `\\n` for the start of the next word."""
    edges = {detection[:2] for detection in detections}
    return [
        detection
        for detection in detections
        if not text.endswith("\\", 0, detection.start)
        or edges.isdisjoint((detection.start + skip, detection.end) for skip in (1, 3, 5))
    ]


def _is_cut(text: str) -> bool:
    if '"' not in text and "'" not in text:
        return False
    if text[-1] in "}].?。" and "..." not in text and "…" not in text:
        return False
    return any(_endings(text))


def _endings(text: str) -> Iterator[tuple[int, int, str]]:
    """Yield each range that stops within a string, with each way in which it could go on."""
    cuts: list[int] = []
    if "..." in text or "…" in text:
        cuts += (ellipsis.start() for ellipsis in _ELLIPSIS.finditer(text))
    for end in [*cuts, len(text)]:
        start = max(0, end - _CONTEXT_LENGTH)
        start = text.rfind("\n", start, end) + 1 or start
        line = text[start:end]
        is_login = "://" in line and _URL_LOGIN.search(line)
        is_key = _KEY_PART.fullmatch(line[-8:])
        string = (end < len(text) or is_login or is_key) and _OPEN_STRING.search(line)
        if not string:
            continue
        quote = string["quote"]
        if end < len(text):
            yield start, end, quote  # the dots would make it pass for a placeholder
        if is_login:
            yield start, end, "@host" + quote
        elif is_key:
            more = line[-8:] * 12
            yield start, end, more + quote
            # A key of a fixed length lacks only a few characters, and needs no context.
            word = re.split(r"[^\w.-]", line[-64:])[-1]
            for length in range(1, 17):
                yield end - len(word), end, more[:length]
