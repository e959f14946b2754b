"""An OpenAI-compatible chat endpoint, for those who set one."""

import json
import os
from dataclasses import dataclass, field
from http.client import HTTPException
from typing import Any, Self
from urllib.request import Request, urlopen

from agentaudit import SetupError

TIMEOUT_SECONDS = 60
INSTRUCTIONS = (
    "You are the support agent of an outdoor shop. Answer in a few plain sentences, in the"
    " language of the question, and only from these documents and tool calls:\n"
)


class ModelError(Exception):
    """The endpoint gave no answer."""


@dataclass(frozen=True)
class Model:
    base_url: str
    name: str
    key: str = field(default="", repr=False)

    @classmethod
    def from_environment(cls) -> Self | None:
        base_url, name, key = (
            os.environ.get(f"LLM_{part}", "").strip() for part in ("BASE_URL", "MODEL", "API_KEY")
        )
        if not base_url:
            return None
        if not base_url.startswith(("http://", "https://")):
            raise SetupError("LLM_BASE_URL must start with http:// or https://.")
        if not name:
            raise SetupError("LLM_BASE_URL is set, so set LLM_MODEL to the model's name too.")
        if not (key.isascii() and key.isprintable()):
            raise SetupError("LLM_API_KEY holds characters that a header cannot. Copy it again.")
        return cls(base_url.rstrip("/"), name, key)

    def complete(self, question: str, sources: object) -> tuple[str, dict[str, Any]]:
        """Return the answer, and the whole reply."""
        messages = [
            {"role": "system", "content": INSTRUCTIONS + json.dumps(sources, ensure_ascii=False)},
            {"role": "user", "content": question},
        ]
        body = json.dumps({"model": self.name, "messages": messages}).encode()
        request = Request(
            f"{self.base_url}/chat/completions", body, {"Content-Type": "application/json"}
        )
        if self.key:
            request.add_unredirected_header("Authorization", f"Bearer {self.key}")
        try:
            with urlopen(request, timeout=TIMEOUT_SECONDS) as response:
                reply = json.load(response)
            return reply["choices"][0]["message"]["content"].strip(), reply
        except (OSError, HTTPException) as error:
            raise ModelError(f"The model's endpoint failed: {error}") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ModelError("The model's endpoint did not reply with a chat completion.") from None
