"""Reads token counts, however a provider or a framework names them."""

import re
from collections.abc import Iterable
from dataclasses import field, replace
from functools import lru_cache
from operator import add, sub

from agentaudit.shared.values.aliases import Aliases, as_list
from agentaudit.shared.values.frozen import frozen
from agentaudit.shared.values.jsontext import Json

COUNTS = (
    "input_tokens",
    "output_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "total_tokens",
)

_INNER = Aliases("usage token_usage usage_metadata usageMetadata tokens")
_INPUT = Aliases(
    "input_tokens prompt_tokens inputTokens promptTokens prompt_token_count promptTokenCount"
    " request_tokens prompt_eval_count input prompt"
)
_OUTPUT = Aliases(
    "output_tokens completion_tokens outputTokens completionTokens candidates_token_count"
    " candidatesTokenCount response_tokens eval_count output completion"
)
_TOTAL = Aliases("total_tokens totalTokens total_token_count totalTokenCount total tokens")
_CACHE_READ = Aliases(
    "cache_read_tokens cached_tokens prompt_tokens_details.cached_tokens cached_input_tokens"
    " input_tokens_details.cached_tokens input_token_details.cache_read prompt_cache_hit_tokens"
    " inputTokenDetails.cacheReadTokens cachedInputTokens cached_content_token_count"
    " cachedContentTokenCount cached_prompt_tokens num_cached_tokens cached_prompt_text_tokens"
    " input_token_details.flex_cache_read input_token_details.priority_cache_read"
)
_CACHE_WRITE = Aliases(
    "cache_write_tokens prompt_tokens_details.cache_write_tokens cache_creation_tokens"
    " input_tokens_details.cache_write_tokens input_token_details.cache_creation"
    " inputTokenDetails.cacheWriteTokens input_token_details.flex_cache_creation"
    " input_token_details.priority_cache_creation"
)
_WRITE_5M = Aliases("input_token_details.ephemeral_5m_input_tokens")
WRITE_1H = Aliases(
    "cache_write_1h_tokens input_token_details.ephemeral_1h_input_tokens"
    " input_token_details.ephemeral_1hr_input_tokens"
)
# Anthropic, Bedrock and Langfuse count these apart from the input, and Gemini from the output.
_EXTRA_CACHE_READ = Aliases(
    "cache_read_input_tokens cacheReadInputTokens input_cache_read input_cached_tokens cacheRead"
)
_EXTRA_CACHE_WRITE = Aliases(
    "cache_creation_input_tokens cacheWriteInputTokens input_cache_creation cacheWrite"
)
_EXTRA_INPUT = Aliases("tool_use_prompt_token_count toolUsePromptTokenCount")
_EXTRA_OUTPUT = Aliases("thoughts_token_count thoughtsTokenCount")
_REASONING = Aliases("reasoning_tokens completion_tokens_details.reasoning_tokens reasoningTokens")
_MAX_COUNT = 10**12  # so that sums fit a database's integer

# Some formats put their counts among the reply's other fields, whose text must not be copied.
_ABOUT_USAGE = re.compile(
    "token|cost|price|currency|byok|cache|count$|requests|searches|server_tool|billed|iterations"
    "|tier|speed|geo$|traffic|^(model|provider|details)$",
    re.IGNORECASE,
)
_is_about_usage = lru_cache(maxsize=512)(_ABOUT_USAGE.search)
_PLAIN = _INPUT.keys | _OUTPUT.keys | _TOTAL.keys | set(COUNTS)
_HOSTS = {"prompt_eval_count": "ollama", "queue_time": "groq"}  # by a member that only they send
STANDARD = ("standard", "default", "auto", "on_demand", "global", "not_available", "openai")
"""Tiers and regions at the usual price, and the provider that any host's client may name."""


@frozen
class Usage:
    """Token counts. `input` includes the cached tokens, and `output` the reasoning."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    total: int = 0
    reported: dict[str, Json] = field(default_factory=dict, compare=False)
    """The usage as it was sent, less its zeros, if it says more than the counts. A sum has none."""

    @property
    def counts(self) -> tuple[int, int, int, int, int]:
        return self.input, self.output, self.cache_read, self.cache_write, self.total

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(add, self.counts, other.counts))

    def __sub__(self, other: "Usage") -> "Usage":
        return Usage(*map(sub, self.counts, map(min, self.counts, other.counts)))

    def noting(self, **facts: Json) -> "Usage":
        """Return it with what else bears on its price, such as the reply's `service_tier`."""
        facts = {name: fact for name, fact in facts.items() if fact and fact not in STANDARD}
        return replace(self, reported=facts | self.reported) if facts else self

    def iterations(self) -> list["Usage"]:
        """Return the model calls that Anthropic made for one reply, as to compact or get advice."""
        parts = list(filter(None, map(read_usage, as_list(self.reported.get("iterations")))))
        return parts if len(parts) > 1 and sum(part.total for part in parts) >= self.total else []

    def to_json(self) -> dict[str, Json]:
        """Return the counts that are not zero, as `input_tokens` and so on, and `reported`."""
        members = zip((*COUNTS, "reported"), vars(self).values(), strict=True)
        return {name: value for name, value in members if value}


def read_usage(value: Json) -> Usage | None:
    """Return the counts in a usage object, or None if it has none."""
    if not isinstance(value, dict):
        return None
    inner = _INNER.first(value)
    if isinstance(inner, dict):
        value = {name: member for name, member in value.items() if member is not inner} | inner
    usage = Usage(*_counts(value), _reported(value))
    if "iterations" in usage.reported and (parts := usage.iterations()):
        usage = Usage(*sum(parts, Usage()).counts, usage.reported)
    return usage if usage.total else None


def fullest_usage(values: Iterable[Json]) -> Usage | None:
    """Return the one of a call's usage objects that tells most. Put the provider's own first."""
    found = filter(None, map(read_usage, values))
    return max(found, key=lambda one: (one.total, one.cache_read + one.cache_write), default=None)


def _counts(value: dict[str, Json]) -> tuple[int, int, int, int, int]:
    sent, total = count(_INPUT, value) + count(_EXTRA_INPUT, value), count(_TOTAL, value)
    received = count(_OUTPUT, value) + count(_EXTRA_OUTPUT, value)
    extra_read, extra_write = count(_EXTRA_CACHE_READ, value), count(_EXTRA_CACHE_WRITE, value)
    extra = extra_read + extra_write
    # A gateway may keep Anthropic's names for tokens that it has already added to the input.
    already_added = sent >= extra and (total == sent + received or "prompt_tokens" in value)
    if not already_added:
        sent += extra
    if total > sent + received and total == sent + received + count(_REASONING, value):
        received = total - sent  # xAI counts the reasoning apart
    cache_read = extra_read or count(_CACHE_READ, value)
    cache_write = extra_write or count(_CACHE_WRITE, value)
    cache_write = cache_write or count(_WRITE_5M, value) + count(WRITE_1H, value)
    return sent, received, cache_read, cache_write, max(total, sent + received)


def count(names: Aliases, usage: dict[str, Json]) -> int:
    number = names.number(usage)
    if number is None or not 0 <= number <= _MAX_COUNT:
        return 0
    return int(number)


def _reported(value: dict[str, Json]) -> dict[str, Json]:
    for member in _HOSTS.keys() & value.keys():
        value = {"provider": _HOSTS[member]} | value
    if isinstance(value.get("reported"), dict):  # as `to_json` writes it
        return dict(value["reported"])
    kept = _without_zeros({name: value[name] for name in filter(_is_about_usage, value)})
    return {} if kept.keys() <= _PLAIN else kept


def _without_zeros(block: dict[str, Json]) -> dict[str, Json]:
    members = ((k, _without_zeros(v) if isinstance(v, dict) else v) for k, v in block.items())
    return {name: member for name, member in members if member}
