"""Tells an agent's own thoughts, plans and code from what it reports. They need no source."""

import re

from agentaudit.shared.explain import lexicon
from agentaudit.shared.explain.claims import Claim
from agentaudit.shared.explain.passages import Document
from agentaudit.shared.explain.terms import Term
from agentaudit.shared.values.cache import lazy

_MAX_SEARCHED = 2_000_000  # characters
_CODING_TOOL = lexicon.pattern("coding_tools")
_MUSING = lexicon.pattern("musing")
_PERSONAL = re.compile(r"\b(?:i|we|you)\b|[我你您]")
_CODE = re.compile(r"`[^`]+`|://\S+|confidence\w*\W+[\d.]+")


class Remarks:
    """A coding agent retells no source: it reasons, advises, and describes what it wrote."""

    def __init__(self, documents: list[Document]) -> None:
        self._documents = [one for one in documents if not one.failed]
        tools = {one.topic.lower() for one in documents if one.is_arguments}
        self.is_coding = any(map(_CODING_TOOL.search, tools))

    def has_claim(self, claim: Claim) -> bool:
        """Say whether a sentence may be in new words: "You could try...", unlike "Tests pass"."""
        if self.is_coding:
            return not claim.reports_outcome
        return bool(_MUSING.search(text := claim.text.lower()) and _PERSONAL.search(text))

    def has_figure(self, claim: Claim, term: Term) -> bool:
        """Say whether a figure is in a command, a hash, a self-rating or the agent's own code."""
        if not self.is_coding:
            return False
        text = claim.text[term.start : term.end]
        code = (one for one in _CODE.finditer(claim.text) if one[0].strip("`") != text)
        if any(one.start() <= term.start < one.end() for one in code):
            return True
        is_long = len(text) > 6 or (len(text) > 2 and not claim.reports_outcome)
        whole = rf"{re.escape(text)}(?<!\w.{{{len(text)}}})" + r"(?!\d)" * (len(text) <= 6)
        return is_long and bool(re.search(whole, self._text))

    @lazy
    def _text(self) -> str:
        return "\n".join(one.text for one in self._documents)[:_MAX_SEARCHED]
