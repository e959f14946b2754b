"""What a call's usage, as it was sent, says of its bill: a cost, a tier, or dearer units."""

import re
from decimal import Decimal

from pydantic.alias_generators import to_camel

from agentaudit.shared.runs.usage import COUNTS, STANDARD, WRITE_1H, Usage, count, read_usage
from agentaudit.shared.values.aliases import Aliases
from agentaudit.shared.values.jsontext import Json

_COST = Aliases("cost cost.total cost.total_cost cost_usd total_cost total_cost_usd total_price")
_OWN_KEY_COST = Aliases("cost_details.upstream_inference_cost")  # OpenRouter's, beside its fee
_TICKS = Aliases("cost_in_usd_ticks")  # xAI's, 10**10 to the dollar
_CONDITIONS = {
    "service_tier": Aliases("service_tier serviceTier trafficType traffic_type"),
    "speed": Aliases("speed"),
    "inference_geo": Aliases("inference_geo"),
}
# The library's extractor for each provider's format, by a member that only that format has.
_EXTRACTORS = {
    "promptTokenCount": ("google", "default"),
    "prompt_tokens": ("openai", "chat"),
    "cacheDetails": ("aws", "default"),
    "cache_creation": ("anthropic", "default"),
}
_REQUIRED = ("input_tokens", "output_tokens", "completion_tokens", "inputTokens", "outputTokens")
# Units that cost more than text, by the library's name, and as frameworks and spans name them.
_UNITS = {
    "cache_write_1h_tokens": WRITE_1H,
    "input_audio_tokens": Aliases("input_audio_tokens input_token_details.audio"),
    "output_audio_tokens": Aliases("output_audio_tokens output_token_details.audio"),
    "output_image_tokens": Aliases("output_image_tokens"),
    "web_searches": Aliases("web_searches server_tool_use.web_search_requests"),
    "storage_searches": Aliases("storage_searches"),
}
_DEARER = re.compile("audio|image|video|document|1h|searches")  # in a rate's name or a unit's
_DEARER_OR_CACHED = re.compile(f"{_DEARER.pattern}|cache")


def reported_cost(usage: Usage) -> Decimal | None:
    """Return the cost in US dollars that the sender states. Many state zero for "unknown"."""
    said = usage.reported
    if not said or said.get("currency", "USD") != "USD":
        return None
    cost = _COST.number(said) or (_TICKS.number(said) or 0) / 10**10
    if said.get("is_byok"):
        cost = cost + upstream if (upstream := _OWN_KEY_COST.number(said)) else 0
    return Decimal(str(cost)) if cost > 0 else None


def rate_conditions(usage: Usage) -> dict[str, str]:
    """Return what sets a call's rates apart from the standard ones, in the library's words."""
    if not usage.reported:
        return {}
    said = {name: names.label(usage.reported).lower() for name, names in _CONDITIONS.items()}
    details = usage.reported.get("input_token_details")
    for name in details if isinstance(details, dict) else ():
        if name.startswith(("flex", "priority")):  # LangChain's, as in `flex_cache_read`
            said["service_tier"] = name.partition("_")[0]
    if said["service_tier"] == "batch":
        said["processing"] = said.pop("service_tier")
    return {k: v.removeprefix("on_demand_") for k, v in said.items() if v and v not in STANDARD}


def price_of(usage: Usage, model: str, rates: dict[str, Json]) -> Decimal | None:
    """Return the cost at the library's rates, or None if a unit has none. Raises ValueError."""
    from genai_prices import types

    said = usage.reported
    units = {unit: n for unit, names in _UNITS.items() if (n := count(names, said))}
    if _DEARER.search(str(said).lower()):
        units |= _extracted(_camel_case(said) if "prompt_token_count" in said else said)
    for unit in units.keys() & _UNITS:
        is_as_text = unit == "input_audio_tokens" and "gemini" in model
        rate = unit.replace("_tokens", "_mtok").replace("searches", "searches_kcount")
        if rate not in rates and not is_as_text:
            return None
    if not units:  # each rate takes the library time, so leave out those not needed
        unused = _DEARER if usage.cache_read or usage.cache_write else _DEARER_OR_CACHED
        rates = {name: rate for name, rate in rates.items() if not unused.search(name)}
    if "web_searches" in units and model.startswith("gemini-2"):
        units["web_searches"] = 1  # it bills the prompt, however many queries it made
    billed = read_usage(said.get("billed_units")) or usage  # Cohere's own prompt is free
    units |= zip(COUNTS[:-1], billed.counts, strict=False)
    # The library gives zero for a model that it lists without a price for tokens.
    return types.ModelPrice(**rates).calc_price(types.Usage(**units))["total_price"] or None


def _extracted(said: dict[str, Json]) -> dict[str, Json]:
    from genai_prices import extract_usage

    for member, (provider, flavor) in _EXTRACTORS.items():
        if member in said:
            block = dict.fromkeys(_REQUIRED, 0) | said
            reply = {"usage": block, "usageMetadata": block}
            found = extract_usage(reply, provider_id=provider, api_flavor=flavor).usage
            return {unit: number for unit, number in vars(found).items() if number}
    return {}


def _camel_case(value: Json) -> Json:
    """Return what Gemini's Python client gives, with the names of its API."""
    if isinstance(value, dict):
        return {to_camel(name): _camel_case(member) for name, member in value.items()}
    return list(map(_camel_case, value)) if isinstance(value, list) else value
