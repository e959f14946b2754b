"""The redactor."""

import re

from agentaudit.shared.jsontext import Json
from agentaudit.shared.redaction.known import known_values
from agentaudit.shared.redaction.markers import marker, pseudonym
from agentaudit.shared.settings import Settings

_KEY = re.compile(r"(?<![A-Za-z0-9])sk-[\w-]{20,}", re.ASCII)


class Redactor:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def redact(self, value: Json) -> Json:
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, list):
            items = [self.redact(item) for item in value]
            return value if items == value else items
        if isinstance(value, dict):
            fields = {self.identifier(key): self.redact(item) for key, item in value.items()}
            return value if fields == value else fields
        return value

    def text(self, text: str) -> str:
        for secret in known_values():
            text = text.replace(secret, marker("known_secret"))
        return _KEY.sub(marker("api_key"), text)

    def identifier(self, text: str) -> str:
        return text if len(text) <= 256 and self.text(text) == text else pseudonym(text)
