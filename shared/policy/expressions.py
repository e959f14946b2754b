"""Expressions in CEL. The library is an extra, and is imported when the first one is compiled."""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from decimal import Context, Decimal
from functools import cache, cached_property, lru_cache, partial, reduce
from itertools import product
from typing import Any, Literal, get_args

from agentaudit.shared.errors import SetupError
from agentaudit.shared.runs.calls import CallOutcome, Effect
from agentaudit.shared.values.cache import MAX_CHARACTERS, SizedCache
from agentaudit.shared.values.jsontext import Json

Obstacle = Literal["no_record", "no_field", "gap", "error", "too_costly", "no_library"]
"""Why an expression has no value."""

FIELDS = {
    "call": ("name", "arguments", "result", "effect", "outcome", "confirmed"),
    "run": (
        *("user_input", "answer", "previous_answer", "status", "scenario_id", "user_id"),
        *("created_at", "metadata", "scores", "chunks"),
    ),
}
TOOL_KEYS = (("effect", "effect"), ("confirmed", "effect"), ("confirmed", "amount"))
"""Fields of a call, each with a key in the policy's table of tools that bears on it."""

_VALUES = {"effect": get_args(Effect), "outcome": get_args(CallOutcome)}
_NOT_CODE = re.compile(  # a comment, a raw string, any other quoted text, or the sign in 1e-3
    r"""(?s)//[^\n]*|\b[bB]?[rR][bB]?("{3}|'{3}|["']).*?\1"""
    r"""|("{3}|'{3}|["'`])(?:\\.|[^\\])*?\2|\b\d+[eE][+-]\d"""
)
_NAME = r"(?<![.\w])(?<!\.\?)(%s)\b"
_LOOP = r"\.\s*(?:all|exists|exists_one|map|filter|bind|optMap|optFlatMap)\s*\(\s*(\w+)\s*,"
_NUMBER = r"(?<![\w.])\d+(?:\.\d+)?(?![\w.])"
_REWRITES = {  # in this order, and each keeps the lines' numbers
    # The library would refuse `double(x) > 100`, although it can compare the two.
    rf"(?<=[<>=])\s*-?{_NUMBER}|{_NUMBER}(?=\s*[<>=!])": "dyn({0})",
    r"(?<=[\w)\]}\"])(?<!\bin)\s*([-+*/%])": "{0} {{}} {1}",  # see `_arithmetic`
    _LOOP: "{0} _tick() ? dyn(null) :",  # each round of a loop looks at the clock
    _NAME % "calls": "calls()",  # the history is read only if the expression gets that far
}
_BIND = r"cel\.bind\(\s*(\w+),"
_LINK = re.compile(r"\s*\.\??\s*(\w+)|[(\[]")
_TESTS = re.compile("matches|contains|startsWith|endsWith|replace|join|all|exists(_one)?|filter")
_MATH = Context()  # our own, since a program that calls `check` may have set another precision
_OPERATORS = {
    "+": _MATH.add,
    "-": _MATH.subtract,
    "*": _MATH.multiply,
    "/": _MATH.divide,
    "%": _MATH.remainder,
}


class ExpressionError(ValueError):
    def __init__(self, cause: str, line: int = 1) -> None:
        super().__init__(cause)
        self.line = line


class NoValueError(Exception):
    def __init__(self, obstacle: Obstacle) -> None:
        self.obstacle = obstacle


@dataclass
class Evaluation:
    """What an expression may ask for while it runs."""

    calls: Callable[[], Json]
    latest: Callable[[str, Json], Json]
    deadline: float
    """By `time.thread_time`."""
    obstacle: Obstacle | None = None
    failure: Exception | None = None
    """Such as an outage of the database. The library would keep only its text."""

    def ask(self, name: str, *arguments: Json) -> Json:
        started = time.thread_time()
        try:
            return getattr(self, name)(*arguments)
        except NoValueError as error:
            self.obstacle = error.obstacle
            raise
        except Exception as error:
            self.failure = error
            raise
        finally:  # reading the conversation is not the expression's cost
            self.deadline += time.thread_time() - started

    def tick(self) -> bool:
        if time.thread_time() > self.deadline:
            raise NoValueError("too_costly")
        return False


_CURRENT: ContextVar[Evaluation] = ContextVar("evaluation")
_NEEDED = SizedCache[bool](MAX_CHARACTERS)


class Expression:
    def __init__(self, text: str) -> None:
        self.text = text
        self.code = _NOT_CODE.sub(_blanked, text)
        """The text with its strings and comments blanked, each character in its place."""
        variables, of_calls = (re.findall(one, self.code) for one in (_LOOP, rf"\bcalls\s*{_LOOP}"))
        self._fields = FIELDS | {
            one: FIELDS["call"] for one in of_calls if of_calls.count(one) == variables.count(one)
        }
        self._names_own_call = "call" in variables  # as `calls.exists(call, …)` does
        whole = _NAME % "|".join(("call", *of_calls)) + r"|\bcalls\s*\[[^]]*]"
        if re.search(rf"({whole})\s*([=!]=|in\b)|[=!]=\s*({whole})(?!\s*[.[])", self.code):
            text = " ".join((text, *FIELDS["call"]))  # `c == call` reads every field
        self.words = frozenset(re.findall(r"\w+", text))
        self.reads = {
            record: {name: _keys_read(name, text) for name in fields if name in self.words}
            for record, fields in FIELDS.items()
        }
        """The fields of `run` and `call` that it names. No others need be worked out."""

    def check(self, gives: tuple[str, ...], *, has_call: bool = True) -> None:
        """Raise ExpressionError for a mistake that shows without any run."""
        _compile(self.text, disable_check=True)  # so that a syntax error names the user's own text
        if (found := self._program.return_type().name()) not in (*gives, "DYN"):
            raise ExpressionError(f"gives {found.lower()}, not {' or '.join(gives).lower()}")
        for start, cause in self._mistakes(has_call or self._names_own_call):
            raise ExpressionError(cause, self.code.count("\n", 0, start) + 1)

    def _mistakes(self, has_call: bool) -> Iterator[tuple[int, str]]:
        """Yield what the library cannot know to be wrong, each after its place in the text."""
        uses = _NAME % "|".join(self._fields) + r'(?:\s*\.\s*(\w+)(?:\s*[=!]=\s*("+))?)?'
        for use in re.finditer(uses, self.code):
            name, field, value = use[1], use[2], self.text[slice(*use.span(3))].strip("'\"")
            if name == "call" and not has_call:
                yield use.start(), "a rule has a `call` only if it names its `tools`"
            if field and field not in (fields := self._fields[name]):
                yield use.start(), f"`{name}` has no `{field}`. It has {', '.join(fields)}"
            if value.isalpha() and value not in (values := _VALUES.get(field, [value])):
                yield use.start(), f"`{field}` is never `{value}`, but {', '.join(values)}"
        for use in re.finditer(r'\bmatches\(\s*("[\s"]*")\s*\)', self.code):
            tried = _compile(f"''.matches({self.text[slice(*use.span(1))]})").eval()
            if isinstance(error := tried.plain_value(), str):
                yield use.start(), error.removeprefix("INVALID_ARGUMENT: ")

    def evaluate(self, variables: Mapping[str, Json], evaluation: Evaluation) -> Json:
        """Return its value, or raise NoValueError."""
        token = _CURRENT.set(evaluation)
        try:
            evaluation.tick()
            result = self._program.eval(data=variables)
            value = result.plain_value()
        except SetupError:
            raise NoValueError("no_library") from None
        except (RuntimeError, ExpressionError) as error:  # the library allows 10,000 iterations
            raise NoValueError("too_costly" if "budget" in str(error) else "error") from None
        finally:
            _CURRENT.reset(token)
            if evaluation.failure:
                raise evaluation.failure
        if result.type().name() != "ERROR":
            return value
        evaluation.tick()
        if evaluation.obstacle:
            raise NoValueError(evaluation.obstacle)
        if re.search(r'Key not found.*"(confirmed|previous_answer)"', value):
            raise NoValueError("gap")
        raise NoValueError("no_field" if re.search("Key not found|SELECT", value) else "error")

    def may_need(self, call: Json, deadline: float) -> bool:
        """Return False for an earlier call that each search of `calls` skips, whatever the run.

        With no `call` given, `c.name == "a" && c.result == call.result` is still false for most.
        """
        # Many calls have the same name, effect and outcome.
        key = None if "arguments" in call or "result" in call else (self, *call.items())
        if key and (known := _NEEDED.get(key)) is not None:
            return known
        alone = Evaluation(lambda: [call], _no_record, deadline)
        with suppress(NoValueError):
            is_needed = any(not one or one.evaluate({}, alone) for one in self._searches)
            if key:
                _NEEDED.put(key, is_needed, 100 + len(call.get("name", "")))
            return is_needed
        return True

    @cached_property
    def _searches(self) -> list["Expression | None"]:
        """Each use of `calls` as a test by itself, or None if it may need every call."""
        found: list[Expression | None] = []
        for use in re.finditer(_NAME % "calls" + r"(\.(?:exists|exists_one|filter))?", self.code):
            test = self.text[use.end() : _closing(self.code, use.end())]
            # A variable from outside could pass for something else, as one named `type` would.
            outer = set(re.findall(_LOOP, self.code[: use.start()]))
            outer.difference_update(re.findall(r"\(\s*(\w+)", test)[:1])  # its own hides one
            is_alone = use[2] and not re.search(_NAME % "|".join(("calls", *outer)), test)
            found.append(_valid(f"calls.exists{test}") if is_alone else None)
        return found

    @cached_property
    def parts(self) -> dict[str, "Expression"]:
        """What it reads, by its words for it: of `call.arguments.n > size(calls)`, both sides."""
        binds = re.findall(_BIND, self.code)
        parts: dict[str, Expression | None] = {}
        opening, bound = "", 0
        for start in re.finditer(_NAME % "|".join(("calls?|run|latest|size", *binds)), self.code):
            before, end = self.code[: start.start()], self._chain_end(start)
            if re.search(r"cel\.bind\(\s*$", before):  # later parts need this variable
                value = self.text[end : _closing(self.code, end)]
                opening, bound = f"{opening}cel.bind({start[0]}{value} ", bound + 1
            elif not re.search(rf"{_BIND}\s*$", before):
                text = self.text[start.start() : end]
                if not parts.get(f"size({(words := ' '.join(text.split()))})"):  # that says enough
                    parts[words] = _valid(opening + text + ")" * bound)
        return {words: part for words, part in parts.items() if part}

    def _chain_end(self, start: re.Match[str]) -> int:
        """Follow fields and methods. Stop before a test, so that what it tested is shown."""
        end = start.end()
        while (link := _LINK.match(self.code, end)) and (
            start[0] == "calls" or not _TESTS.fullmatch(link[1] or "")
        ):
            end = link.end() if link[1] else _closing(self.code, end)
        return end

    @cached_property
    def _program(self) -> Any:
        text = self.text
        for pattern, form in _REWRITES.items():
            for found in reversed(list(re.finditer(pattern, _NOT_CODE.sub(_blanked, text)))):
                start, end = found.span()
                text = text[:start] + form.format(text[start:end], *found.groups()) + text[end:]
        return _compile(text)


expression = lru_cache(4096)(Expression)


def _keys_read(field: str, text: str) -> frozenset[str] | None:
    """Return the keys that an expression reads of a field, or None if it may read the whole."""
    keys = re.findall(rf"\b{field}\b(?:\.(\w+)\b(?!\s*\())?", text)
    return frozenset(keys) if all(keys) else None


def _blanked(found: re.Match[str]) -> str:
    filler = {"/": " "}.get(found[0][0], "0" if found[0][0].isdigit() else '"')
    return re.sub(".", filler, found[0])


def _valid(text: str) -> Expression | None:
    """Return a piece of an expression, unless it needs a variable of a loop around it."""
    with suppress(ExpressionError, SetupError):
        return expression(text) if expression(text)._program else None
    return None


def _no_record(key: str, value: Json) -> Json:
    raise NoValueError("no_record")


def _closing(code: str, start: int) -> int:
    """Return the end of the bracket that opens at `start`, or of the argument after its comma."""
    depth = 0
    for place in range(start + 1, len(code)):
        depth += (code[place] in "([{") - (code[place] in ")]}")
        if depth < 0 or (not depth and code[place] == code[start] == ","):
            return place + 1
    return len(code)


def _compile(text: str, disable_check: bool = False) -> Any:
    try:
        return environment().compile(text, disable_check=disable_check)
    except RuntimeError as error:
        message = re.sub(r" \(in container.*| \[[A-Z_]+\]$", "", str(error))
        if not (found := re.search(r"<input>:(\d+):(\d+): (.*)", message)):
            raise ExpressionError(message) from None
        line, cause = int(found[1]), found[3]
        if disable_check and (rest := text.split("\n")[line - 1][int(found[2]) - 1 :][:20]):
            cause += f", at {rest!r}"
        raise ExpressionError(cause, line) from None


@cache
def environment() -> Any:
    """Return the library's environment. Raises SetupError if it is not installed."""
    try:
        from cel_expr_python import cel
        from cel_expr_python.ext import ext_bindings, ext_math, ext_optional, ext_strings
    except ImportError:
        raise SetupError("A policy needs an extra. Install as agentaudit[policy].") from None
    overloads: dict[str, list[cel.Overload]] = {}
    for name, parameters, result, function in (*_functions(), *_arithmetic()):
        gives, *takes = (getattr(cel.Type, one) for one in (result, *parameters))
        overload = cel.Overload(f"{name}{parameters}", gives, takes, name == "sum", function)
        overloads.setdefault(name, []).append(overload)
    ours = cel.CelExtension("agentaudit", [cel.FunctionDecl(*one) for one in overloads.items()])
    theirs = ext_bindings.ExtBindings, ext_math.ExtMath, ext_optional.ExtOptional
    return cel.NewEnv(
        variables=dict.fromkeys(FIELDS, cel.Type.DYN) | {"run.created_at": cel.Type.TIMESTAMP},
        extensions=[ext_strings.ExtStrings(), *(one() for one in theirs), ours],
    )


_Overload = tuple[str, tuple[str, ...], str, Callable[..., Any]]


def _functions() -> Iterator[_Overload]:
    yield "_tick", (), "BOOL", lambda: _CURRENT.get().tick()
    yield "calls", (), "LIST", lambda: _CURRENT.get().ask("calls")
    for kind in ("STRING", "INT", "DOUBLE", "BOOL"):
        yield "latest", ("STRING", kind), "DYN", lambda *pair: _CURRENT.get().ask("latest", *pair)
    yield "sum", ("LIST",), "DYN", _sum
    for name in ("ceil", "floor", "round", "trunc"):  # the library has them only for a double
        yield f"math.{name}", ("INT",), "DYN", int


def _arithmetic() -> Iterator[_Overload]:
    """Reckon in decimals. In plain CEL, 1 + 0.5 is an error, 1 / 2 is 0, and 0.1 + 0.2 > 0.3.

    Its own operators cannot be replaced, so `a + b` is run as `a + {} + b`. The first step wraps
    a number in a map, which only our operator takes, and leaves any other value as it is.
    """
    for (sign, function), kind in product(_OPERATORS.items(), ("INT", "UINT", "DOUBLE")):
        yield f"_{sign}_", (kind, "MAP"), "MAP", lambda number, _: {"": repr(number)}
        yield f"_{sign}_", ("MAP", kind), "DYN", partial(_reckon, function)
    for sign, kind in product("+-", ("STRING", "BYTES", "LIST", "TIMESTAMP", "DURATION")):
        yield f"_{sign}_", (kind, "MAP"), kind, lambda value, _: value


def _reckon(function: Callable[[Decimal, Decimal], Decimal], left: Json, right: float) -> float:
    return _number(function(Decimal(left[""]), Decimal(repr(right))))


def _sum(numbers: list[float]) -> float:
    return _number(reduce(_MATH.add, (Decimal(repr(one)) for one in numbers), Decimal()))


def _number(value: Decimal) -> float:
    return int(value) if -(2**63) <= value < 2**63 and value == int(value) else float(value)
