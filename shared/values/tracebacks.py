"""The causes in the text of an error."""

import re

MAX_CAUSES = 4
MAX_CAUSE_LENGTH = 400
_MAX_READ = 20_000  # characters at each end of the text

_GROUP_BORDER = re.compile(r"^ *[|+] ", re.MULTILINE)
_PYTHON_FRAME = re.compile(r'\s*File ".*", line \d+')
_STACK_LINE = re.compile(
    r"""\s*(?:
        (?:Exception\ Group\ )?Traceback\ \(most\ recent
      | During\ handling\ of\ the\ above | The\ above\ exception\ was
      | [\w.]*ExceptionGroup:\ unhandled\ errors | \+-[-+]
      | (?<=\s)at\ \S | \.\.\.\ \d+\ (?:more|common) | \[Previous\ line\ repeated
    )""",
    re.VERBOSE,
)
_HELP_LINK = re.compile(
    r"\W*(?:for (?:more|further)|background on|see |visit |learn more|read more|troubleshooting)"
    r".{0,80}?https?://",
    re.IGNORECASE,
)


def error_causes(text: str) -> list[str]:
    """Return the message of each exception in the text, in order, without its stack."""
    if len(text) > 2 * _MAX_READ:
        opening = text[:_MAX_READ]
        text = f"{opening}\n{text[-_MAX_READ:]}"
    if "Exception Group Traceback" in text:
        text = _GROUP_BORDER.sub("", text)
    messages = ["\n".join(lines).strip() for lines in _message_lines(text)]
    causes = list(dict.fromkeys(filter(None, messages))) or [text.strip()]
    if len(causes) > MAX_CAUSES:  # a chain starts with its root, and ends with what was raised
        causes = [causes[0], *causes[1 - MAX_CAUSES :]]
    return [_shortened(cause) for cause in causes]


def _message_lines(text: str) -> list[list[str]]:
    """Return the runs of lines that lie between the stacks."""
    runs: list[list[str]] = [[]]
    in_frame = False
    for line in text.splitlines():
        # The lines of code that Python quotes are indented beneath their frame.
        in_frame = bool(_PYTHON_FRAME.match(line)) or (in_frame and line.startswith(" "))
        if in_frame or _STACK_LINE.match(line):
            runs.append([])
        elif not _HELP_LINK.match(line):
            runs[-1].append(line)
    return runs


def _shortened(cause: str) -> str:
    if len(cause) <= MAX_CAUSE_LENGTH:
        return cause
    half = MAX_CAUSE_LENGTH // 2
    return f"{cause[:half]} … {cause[-half:]}"
