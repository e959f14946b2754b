"""A program's score of a run. An event may bring some along, as an export lists its `notes`."""

import math
import re
from contextlib import suppress

from agentaudit.shared.errors import InvalidEventError
from agentaudit.shared.values.aliases import as_list, decoded
from agentaudit.shared.values.jsontext import Json
from agentaudit.shared.values.serializer import clean
from agentaudit.shared.values.text import clean_text

MAX_SCORE_LENGTH = 256  # characters of a name, or of a value that is text

_NOT_FINITE = ("NaN", "Infinity", "-Infinity")  # as our JSON reader gives them
_NOTES_KEY = re.compile(r"notes( \(\d+\))?")  # the number tells them from an earlier export's


def checked_score(fields: dict[str, Json]) -> dict[str, Json]:
    """Return a score's name and value. The value may be NumPy's, or a Decimal."""
    name: Json = fields.get("name")
    given: Json = fields.get("value")
    if not (isinstance(name, str) and name.strip() and len(name) <= MAX_SCORE_LENGTH):
        raise InvalidEventError(f"must be text of 1 to {MAX_SCORE_LENGTH} characters", "name")
    with suppress(TypeError, ValueError, OverflowError):
        fits = len(given) <= MAX_SCORE_LENGTH if isinstance(given, str) else math.isfinite(given)
        value = clean(given) if fits and given not in _NOT_FINITE else None
        if isinstance(value, str | int | float):
            return {"name": clean_text(name), "value": value}
    cause = f"must be a finite number, true, false or text of up to {MAX_SCORE_LENGTH} characters"
    raise InvalidEventError(cause, "value")


def is_score(item: Json) -> bool:
    """Return whether an item of a list of notes, as an export has it, is a valid score."""
    if isinstance(item, dict) and item.get("kind") == "score" and not item.get("changed"):
        with suppress(InvalidEventError):
            return bool(checked_score(item)) and isinstance(item.get("comment", ""), str)
    return False


def split_scores(metadata: dict[str, Json]) -> tuple[dict[str, Json], list[Json]]:
    """Return an event's metadata without the scores among its `notes`, and those scores."""
    rest, scores = dict(metadata), []
    for key in filter(_NOTES_KEY.fullmatch, metadata):
        notes = as_list(decoded(metadata[key]))  # a CSV export has them as text
        if found := list(filter(is_score, notes)):
            scores += found
            rest[key] = [one for one in notes if not is_score(one)]
            if not rest[key]:
                del rest[key]
    return rest, scores
