"""What a model call cost, by the user's prices or else by `genai-prices`. Nothing is fetched."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from fnmatch import fnmatchcase
from functools import lru_cache
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import BaseModel, ConfigDict, Field

from agentaudit.shared.runs.usage import Usage
from agentaudit.shared.system.settings import read_config
from agentaudit.shared.totals.billing import price_of, rate_conditions, reported_cost

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

RULES = 2  # raise it when the same usage gets another cost, so that old logs are priced again
MILLION = 1_000_000

Dollars = Annotated[Decimal, Field(ge=0, le=MILLION)]

_PREFIXED = re.compile(r"([\w.-]+)[/:](.+)")
_BEDROCK = re.compile(r"[a-z-]+\.[a-z]")  # as in `us.anthropic.claude…`
# What runs a model on the user's own machines.
_LOCAL = re.compile(r"ollama|vllm|lm.?studio|llama.?cpp|sglang|local")
# Open weights cost what their host asks, as do `gpt-oss-20b` and `qwen/qwen3-8b`.
_ANY_HOST = re.compile(r"gpt-oss|gemma|distill|gguf|awq|:free|(/|deepseek).*\db\b")
# An Ollama tag, as in `deepseek-r1:7b`; a fee that is not listed; a maker with two price lists.
_NOT_AS_LISTED = re.compile(r":(?!\d$)|search-(preview|api)|^glm-")


class Price(BaseModel):
    """US dollars for a million tokens. Cached tokens cost as much as others, unless stated."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    input: Dollars
    output: Dollars
    cache_read: Dollars | None = None
    cache_write: Dollars | None = None

    def cost(self, usage: Usage) -> Decimal:
        cost = usage.input * self.input + usage.output * self.output
        if self.cache_read is not None:
            cost += usage.cache_read * (self.cache_read - self.input)
        if self.cache_write is not None:
            cost += usage.cache_write * (self.cache_write - self.input)
        return cost / MILLION


class PriceFile(BaseModel):
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    models: dict[str, Price] = {}


class Prices:
    def __init__(self, path: Path | None) -> None:
        """Read the price file, if there is one. Raises SetupError."""
        given = _read_file(path) if path else PriceFile()
        self._own = {name.lower(): price for name, price in given.models.items()}
        digest = sha256(given.model_dump_json().encode()).hexdigest()[:12]
        self.version = f"{version('genai-prices')}-{RULES}-{digest}"
        """A text that changes whenever a price may have."""

    def cost(self, model: str, usage: Usage, at: datetime, calls: int | None = 1) -> Decimal | None:
        """Return the cost in US dollars, at the price of its day, or None if it is unknown.

        `calls` is how many model calls the usage adds up, or None if nothing tells.
        """
        asked = model.strip().lower()
        answered = str(usage.reported.get("model", asked)).strip().lower()
        is_whole = usage.input + usage.output == usage.total  # the two differ in price
        is_whole &= usage.cache_read + usage.cache_write <= usage.input
        if is_whole and (price := self.own_price(answered) or self.own_price(asked)):
            return price.cost(usage)
        if (cost := reported_cost(usage)) or not is_whole:
            return cost
        # A name such as `ollama/mistral` or `eu.anthropic.claude…` also tells the host.
        is_new_snapshot = answered.startswith(f"{asked}-20") and not _find("", answered)
        name = asked if answered in asked[1:] or is_new_snapshot else answered
        return _library_cost(name, usage, at, calls)

    def own_price(self, model: str) -> Price | None:
        """Return the price of that very name, or else of the longest pattern that it fits."""
        if model in self._own:
            return self._own[model]
        patterns = [pattern for pattern in self._own if fnmatchcase(model, pattern)]
        if not patterns:
            return None
        return self._own[max(patterns, key=len)]


def _read_file(path: Path) -> PriceFile:
    hint = '. Quote a name that has a dot, as in [models."qwen2.5"]'
    return read_config(path, PriceFile, "AUDIT_PRICES", hint)


def _library_cost(model: str, usage: Usage, at: datetime, calls: int | None) -> Decimal | None:
    from genai_prices import types  # slow to import, and many runs report no tokens

    listed = _find(str(usage.reported.get("provider", "")).lower(), model)
    if listed is None:
        return None
    conditions = rate_conditions(usage)
    if any(listed.get_prices(at, {k: v}) == listed.get_prices(at) for k, v in conditions.items()):
        return None  # the library has no rates for it
    rates = dict(vars(listed.get_prices(at, conditions)))
    for name, rate in rates.items():
        # A long prompt has a higher rate, but many short ones do not add up to a long one.
        if calls != 1 and isinstance(rate, types.TieredPrices):
            if any(usage.input / (calls or 1) > tier.start for tier in rate.tiers):
                return None
            rates[name] = rate.base
    with suppress(ValueError, AttributeError):  # the counts are malformed, or contradict each other
        return price_of(usage, listed.id, rates)
    return None


@lru_cache(maxsize=1000)  # the library tries all its models each time that it misses
def _find(host: str, model: str) -> "ModelInfo | None":
    import genai_prices

    for provider, name in _readings(host, model):
        with suppress(LookupError, ValueError):
            return genai_prices.calc_price(genai_prices.Usage(), name, provider_id=provider).model
    return None


def _readings(host: str, model: str) -> Iterator[tuple[str | None, str]]:
    """Yield the providers and names that a model's name may stand for, likeliest first."""
    if _LOCAL.search(f"{host} {model}"):
        return
    model = re.sub(r"^(arn:aws.*|bedrock(/converse)?|(.*/)?(?<!fireworks/)models)/", "", model)
    if host and "openai" not in host:  # many hosts are called through OpenAI's client
        yield host, model
    if _BEDROCK.match(model):
        yield "aws", model
    prefixed = _PREFIXED.fullmatch(model)
    is_open = _ANY_HOST.search(model)
    if prefixed and not (is_open and prefixed[1] in ("openai", "google", "deepseek", "mistralai")):
        yield prefixed[1], prefixed[2]
    if is_open:
        return
    if "/" in model:  # another host does not charge the maker's price
        yield "openrouter", model
    elif model.startswith("text-embedding-"):
        yield "openai", model
    elif not _NOT_AS_LISTED.search(model):
        yield None, model
