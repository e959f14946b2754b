"""The list's parameters, read from a URL or the command line."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime, time, tzinfo
from typing import Any, Self
from zoneinfo import ZoneInfo

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from agentaudit.shared.errors import AuditError
from agentaudit.shared.times import parse_time

LAST_POSITION = 2**63 - 1

_CURSOR = re.compile(r"(older|newer)-([0-9]{1,19})")
_LOST_PLUS = re.compile(r"(:\d\d(?:\.\d+)?) (\d\d(?::?\d\d)?)$")  # a bare + in a URL is a space


class FilterError(AuditError):
    """A parameter of the list cannot be read. Fix the one that the message names."""

    def __init__(self, parameter: str, cause: str) -> None:
        super().__init__(f"{parameter}: {cause}")
        self.parameter = parameter
        self.cause = cause


class Filters(BaseModel):
    """Which logs are wanted. A log must meet every filter that is given."""

    model_config = ConfigDict(frozen=True, protected_namespaces=(), hide_input_in_errors=True)

    q: str = Field("", description="Words that must all be found.")
    deep: bool = Field(False, description="Search chunk text and tool results too.")
    status: str = Field("", description="Such as success or failed.")
    scenario_id: str = Field("", description="The scenario's id.")
    model_name: str = Field("", description="The model's whole name.")
    tool: str = Field("", description="The whole name of a tool that the run called.")
    conversation_id: str = Field("", description="The conversation's id.")
    user_id: str = Field("", description="The user's id.")
    event_id: str = Field("", description="The event's id.")
    tz: str = Field("UTC", description="The IANA zone of dates and times that have no offset.")
    since: datetime | None = Field(None, description="The first date or time, in ISO 8601.")
    until: datetime | None = Field(None, description="The last time, or the last whole day.")
    limit: int = Field(50, ge=1, le=200, description="The most logs on a page.")
    cursor: str = Field("", description="The next_cursor or previous_cursor of another page.")

    @classmethod
    def accepts(cls, name: str) -> bool:
        """Say whether `from_query` reads a parameter. The JSON routes refuse any other."""
        return name in cls.model_fields

    @classmethod
    def from_query(cls, query: Mapping[str, Any]) -> Self:
        """Read the filters, or raise FilterError. Empty values and other names are ignored."""
        given = {name: query.get(name) for name in cls.model_fields}
        try:
            return cls.model_validate({k: v for k, v in given.items() if v not in (None, "")})
        except ValidationError as error:
            first = error.errors()[0]
            cause = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
            raise FilterError(str(first["loc"][0]), cause) from None

    @property
    def zone(self) -> tzinfo:
        return _zone(self.tz)

    @property
    def start(self) -> tuple[int | None, bool]:
        """The position that the page starts beyond, and whether it runs towards newer logs."""
        direction, _, position = self.cursor.partition("-")
        return int(position) if position else None, direction == "newer"

    @field_validator("tz")
    @classmethod
    def _known_zone(cls, name: str) -> str:
        try:
            _zone(name)
        except (KeyError, ValueError, OSError, TypeError):
            raise ValueError("should be a time zone such as Asia/Shanghai") from None
        return name

    @field_validator("since", "until", mode="before")
    @classmethod
    def _instant(cls, value: object, info: ValidationInfo) -> datetime | None:
        if value is None:
            return None
        text = _LOST_PLUS.sub(r"\1+\2", str(value).strip())
        try:
            moment = parse_time(text, time.max if info.field_name == "until" else time.min)
        except ValueError:
            raise ValueError("should be a date or time such as 2026-12-25T08:00:00Z") from None
        moment = moment.replace(tzinfo=moment.tzinfo or _zone(info.data.get("tz", "UTC")))
        try:
            return moment.astimezone(UTC)
        except OverflowError:
            return datetime(moment.year, moment.month, moment.day, tzinfo=UTC)

    @field_validator("cursor")
    @classmethod
    def _our_cursor(cls, cursor: str) -> str:
        found = _CURSOR.fullmatch(cursor)
        if cursor and not (found and int(found[2]) <= LAST_POSITION):
            raise ValueError("should be a cursor that another page gave")
        return cursor


def cursor_at(position: int, newer: bool) -> str:
    return f"{'newer' if newer else 'older'}-{position}"


def _zone(name: str) -> tzinfo:
    return UTC if name == "UTC" else ZoneInfo(name)
