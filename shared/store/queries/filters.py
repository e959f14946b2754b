"""The filters that choose logs, read from a URL or the command line."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime, time, tzinfo
from difflib import get_close_matches
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args
from zoneinfo import ZoneInfo

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from agentaudit.shared.checks.checks import finding_names
from agentaudit.shared.errors import AuditError
from agentaudit.shared.runs.calls import CallOutcome, Effect
from agentaudit.shared.store.facts import MAX_META_KEY_LENGTH, META
from agentaudit.shared.values.times import parse_time

LAST_POSITION = 2**63 - 1
AFTER_CALLS = 10**9 - 1  # more than a log has
MAX_VALUES = 100  # of one filter, and of metadata keys

SINGLE = ("q", "deep", "failed", "flagged", "unpriced", "tz", "since", "until", "limit", "cursor")
"""The parameters that take one value. If one is repeated, its first counts."""

_MAY_BE_EMPTY = ("deep", "tz", "limit", "cursor")
_SIMILAR = 0.65  # as `model` is to `model_name`
_CURSOR = re.compile(r"(older|newer)-([0-9]{1,19})(?:\.([0-9]{1,9}))?")
_LOST_PLUS = re.compile(r"(:\d\d(?:\.\d+)?) (\d\d(?::?\d\d)?)$")  # a bare + in a URL is a space


class Place(NamedTuple):
    """Where an item of a list lies. A cursor lies just before one."""

    position: int
    call: int


class FilterError(AuditError):
    """A parameter of the list cannot be read. Fix the one that the message names."""

    def __init__(self, parameter: str, cause: str) -> None:
        super().__init__(f"{parameter}: {cause}")
        self.parameter = parameter
        self.cause = cause


def _distinct_values(given: object) -> tuple[object, ...]:
    """Return the distinct values that are not empty, from one value or from several."""
    values = given if isinstance(given, list | tuple) else [given]
    if len(values) > MAX_VALUES:
        raise ValueError(f"should have at most {MAX_VALUES} values")
    kept: list[object] = []
    for value in values:
        if value not in (None, "", *kept):
            kept.append(value)
    return tuple(kept)


_AnyOf = BeforeValidator(_distinct_values)
Texts = Annotated[tuple[str, ...], _AnyOf]


class Filters(BaseModel):
    """Which logs are wanted. A log must meet every filter, by any one of that filter's values."""

    model_config = ConfigDict(frozen=True, protected_namespaces=(), hide_input_in_errors=True)

    q: str = Field("", description='Words and "phrases" that must all be found.')
    deep: bool = Field(False, description="Search chunk text, steps and long tool results too.")
    status: Texts = Field((), description="Such as success or failed.")
    scenario_id: Texts = Field((), description="The scenario's id.")
    model_name: Texts = Field((), description="The model's whole name.")
    tool: Texts = Field((), description="The whole name of a tool that the run called.")
    conversation_id: Texts = Field((), description="The conversation's id.")
    user_id: Texts = Field((), description="The user's id.")
    event_id: Texts = Field((), description="The event's id.")
    about: Texts = Field((), description="A whole id, address, URL or path in a tool's call.")
    failed: bool | None = Field(None, description="Whether the run counts as failed.")
    flagged: bool | None = Field(None, description="Whether a finding makes the run suspect.")
    unpriced: bool | None = Field(None, description="Whether a model call has no known price.")
    finding: Texts = Field((), description=f"A rule's name, or {', '.join(finding_names())}.")
    rule: Texts = Field((), description="A rule's NAME:kept, NAME:not_checked, or NAME:WHY_NOT.")
    tool_error: Texts = Field((), description="The whole name of a tool whose call failed.")
    document: Texts = Field((), description="A chunk's source, else title, else opening words.")
    relied_on: Texts = Field((), description="A document that a sentence of the answer rests on.")
    instructions: Texts = Field((), description="The digest of the run's instructions.")
    meta: dict[str, Texts] = Field({}, description="A value in the run's metadata, under KEY.")
    feedback: Annotated[tuple[Literal["up", "down"], ...], _AnyOf] = Field(
        (), description="The latest feedback."
    )
    review: Annotated[tuple[Literal["none", "correct", "wrong", "follow_up"], ...], _AnyOf] = Field(
        (), description="The latest review's verdict, or none."
    )
    missing: Annotated[tuple[Literal["scenario_id", "model_name"], ...], _AnyOf] = Field(
        (), description="A field that the run left empty."
    )
    tz: str = Field("UTC", description="The IANA zone of dates and times that have no offset.")
    since: datetime | None = Field(None, description="The first date or time, in ISO 8601.")
    until: datetime | None = Field(None, description="The last time, or the last whole day.")
    limit: int = Field(50, ge=1, le=200, description="The most logs on a page.")
    cursor: str = Field("", description="The next_cursor or previous_cursor of another page.")

    @classmethod
    def accepts(cls, name: str) -> bool:
        """Say whether `from_query` reads a parameter. The JSON routes refuse any other."""
        return name.startswith(META) or (name in cls.model_fields and name != "meta")

    @classmethod
    def refuse_mistakes(cls, query: Mapping[str, Any], *, is_form: bool = False) -> None:
        """Raise FilterError for a filter that would be ignored, and so would select every log.

        An unset variable leaves an empty value. So does a form, for a field that is not used.
        """
        read = getattr(query, "getlist", query.get)
        for name in query:
            given = read(name)
            values = given if isinstance(given, list | tuple) else [given]
            is_empty = any(isinstance(value, str) and not value.strip() for value in values)
            if name.startswith(META):
                if is_empty or name.rstrip().endswith(("<", ">", "!", "~")):
                    cause = "is empty or a comparison; write meta.KEY=VALUE, with a whole value"
                    raise FilterError("meta", cause)
            elif not cls.accepts(name):
                word = re.split(r"[^\w]", name[:40].lower())[0]  # `status` in `status!=failed`
                for meant in get_close_matches(word, cls.model_fields, 1, _SIMILAR):
                    form = "meta.KEY" if meant == "meta" else meant
                    raise FilterError(meant, f"seems mistyped; write {form}=VALUE")
            elif is_empty and name not in _MAY_BE_EMPTY and not is_form:
                raise FilterError(name, "is empty; leave it out to take every log")

    @classmethod
    def parameters_of(cls, query: Mapping[str, Any]) -> dict[str, tuple[Any, ...]]:
        """Return the filters of a URL's query, or of a mapping to one value or a list of them."""
        read = getattr(query, "getlist", query.get)
        parameters = {}
        for name in filter(cls.accepts, query):
            try:
                values = _distinct_values(read(name))
            except ValueError as error:
                raise FilterError(name, str(error)) from None
            if values:
                parameters[name] = values
        return parameters

    @classmethod
    def from_query(cls, query: Mapping[str, Any]) -> Self:
        """Read the filters, or raise FilterError. Empty values and other names are ignored."""
        given: dict[str, Any] = {"meta": {}}
        for name, values in cls.parameters_of(query).items():
            if name.startswith(META):
                given["meta"][name.removeprefix(META)] = values
            elif name not in SINGLE:
                given[name] = values
            else:
                given[name] = values[0]
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            cause = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
            raise FilterError(str(first["loc"][0]), cause) from None

    @property
    def zone(self) -> tzinfo:
        return _zone(self.tz)

    @property
    def start(self) -> tuple[Place | None, bool]:
        """Where the page starts, and whether it runs towards newer logs."""
        if not (found := _CURSOR.fullmatch(self.cursor)):
            return None, False
        newer = found[1] == "newer"
        return Place(int(found[2]), int(found[3] or (AFTER_CALLS if newer else 0))), newer

    @field_validator("meta")
    @classmethod
    def _usable_keys(cls, meta: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
        if len(meta) > MAX_VALUES:
            raise ValueError(f"should have at most {MAX_VALUES} keys")
        if not all(0 < len(key) <= MAX_META_KEY_LENGTH for key in meta):
            raise ValueError(f"should be meta.KEY, with 1 to {MAX_META_KEY_LENGTH} characters")
        return meta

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


class ActionFilters(Filters):
    """Which actions are wanted. `tool`, `about` and a call's `finding` choose among the calls."""

    effect: Annotated[tuple[Literal[Effect, "all"], ...], _AnyOf] = Field(
        (), description="By default write and unknown."
    )
    outcome: Annotated[tuple[CallOutcome, ...], _AnyOf] = Field(
        (), description="How the call ended."
    )

    @property
    def effects(self) -> tuple[str, ...]:
        return get_args(Effect) if "all" in self.effect else self.effect or ("write", "unknown")

    @property
    def outcomes(self) -> tuple[str, ...]:
        return self.outcome or get_args(CallOutcome)


def cursor_at(position: int, newer: bool, call: int = 0) -> str:
    return f"{'newer' if newer else 'older'}-{position}.{call}"


def _zone(name: str) -> tzinfo:
    return UTC if name == "UTC" else ZoneInfo(name)
