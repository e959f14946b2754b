"""The ids of runs, scenarios, conversations and users."""

import hashlib
import math
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from agentaudit.shared.redaction import pseudonym
from agentaudit.shared.values.serializer import Serializer
from agentaudit.shared.values.text import clean_text

MAX_EVENT_ID_LENGTH = 128
OPEN_RUN = "run-"  # how the key of a block's live calls begins


def read_id(value: object) -> str:
    """Return an id as clean text. If cleaning changes it, a digest keeps it distinct."""
    if type(value) is not str:
        if issubclass(type(value), float):  # pandas makes floats of a column of ids that has gaps
            number = float.__float__(value)  # type: ignore[arg-type]
            if math.isnan(number):
                return ""
            value = int(number) if number.is_integer() else number
        if not issubclass(type(value), str):
            return Serializer().text(value)
        value = str.__str__(value)
    cleaned = clean_text(value)
    if cleaned is value:
        return cleaned
    return f"{cleaned}~{hashlib.sha256(value.encode('utf-8', 'surrogatepass')).hexdigest()[:16]}"


def id_key(value: object) -> str:
    """Return an opaque key that is the same for an id and for its stored form."""
    return pseudonym(read_id(value))


def open_run_key(run: Mapping[str, Any]) -> str:
    """Return the key under which the live calls of an event or a row wait.

    Whoever may not send the run cannot send a piece with its key. A second try has another.
    """
    ids = [id_key(run[name]) for name in ("event_id", "scenario_id", "conversation_id")]
    started = datetime.fromisoformat(str(run["created_at"])).timestamp()
    return OPEN_RUN + hashlib.sha256(f"{ids} {started}".encode()).hexdigest()[:32]
