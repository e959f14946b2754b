"""JSON as other programs write it, which is not always strict."""

import json
import math

from agentaudit.shared.errors import EventTooLargeError, InvalidEventError
from agentaudit.shared.event.objects import MOST_DIGITS
from agentaudit.shared.event.text import wide_encoding
from agentaudit.shared.jsontext import Json


class JsonSyntaxError(InvalidEventError):
    """The text is not JSON. Mend it at the line and column named."""

    def __init__(self, problem: str, line: int, column: int) -> None:
        super().__init__(f"not valid JSON at line {line}, column {column}: {problem}")
        self.problem, self.line, self.column = problem, line, column


def parse_json(data: str | bytes) -> Json:
    """Read outside JSON. A number that Python cannot hold becomes text; strings are not cleaned.

    Raises InvalidEventError, which quotes nothing of the data.
    """
    # Each error is raised outside its handler: the original holds the whole document.
    failure: InvalidEventError
    try:
        if not isinstance(data, str):
            data = data.decode(wide_encoding(data) or "utf-8", "surrogatepass")
        return _DECODER.decode(data.removeprefix("\ufeff"))
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at").removesuffix(" starting")
        failure = JsonSyntaxError(problem[0].lower() + problem[1:], error.lineno, error.colno)
    except UnicodeDecodeError as error:
        failure = InvalidEventError(f"not valid text at byte {error.start + 1}; send it as UTF-8")
    except RecursionError:
        failure = EventTooLargeError("nested far deeper than the limit (AUDIT_MAX_DEPTH)")
    raise failure


def _integer(digits: str) -> int | str:
    return int(digits) if len(digits.lstrip("-")) <= MOST_DIGITS else digits


def _fraction(digits: str) -> float | str:
    number = float(digits)
    return number if math.isfinite(number) else digits


_DECODER = json.JSONDecoder(
    parse_int=_integer, parse_float=_fraction, parse_constant=str, strict=False
)
