"""What a route works with: the app's services, this request's connection, and who is asking."""

import time
from contextlib import suppress
from dataclasses import dataclass, field

import sqlalchemy as sa
from flask import current_app, g, request

from agentaudit.api.access.reader import NotingReader
from agentaudit.shared.access.scope import EVERYTHING, Scope
from agentaudit.shared.checks.analysis import Analysis
from agentaudit.shared.intake.intake import Intake
from agentaudit.shared.ledger.checkpoint import TrustedKeys
from agentaudit.shared.queue.outbox import Outbox
from agentaudit.shared.queue.payloads import VOUCHING
from agentaudit.shared.redaction import Redactor
from agentaudit.shared.store.installation import key_for
from agentaudit.shared.store.integrity.checker import IntegrityChecker
from agentaudit.shared.store.tables import AgentAuditLog
from agentaudit.shared.system.settings import Settings

LANGUAGES = {"en": "English", "zh": "中文"}


class VouchingKey:
    """The key that vouches for a job. While the database is away, it is the last one read."""

    def __init__(self) -> None:
        self._key: bytes | None = None
        self._tried_at = float("-inf")

    def read(self, max_age: float = 0) -> bytes | None:
        if time.monotonic() - self._tried_at >= max_age:
            self._tried_at = time.monotonic()
            with suppress(sa.exc.SQLAlchemyError):
                self._key = key_for(database(), VOUCHING)
        return self._key


@dataclass(frozen=True)
class Services:
    """Made once, by `create_app`. The engine is read-only."""

    settings: Settings
    engine: sa.Engine
    redactor: Redactor
    intake: Intake
    outbox: Outbox
    vouching_key: VouchingKey = field(default_factory=VouchingKey)

    def keys(self) -> TrustedKeys:
        """Read the ledger's public keys. The file may change while the server runs."""
        return TrustedKeys.read_or_empty(self.settings.public_key_path)


@dataclass(frozen=True)
class Caller:
    """Who is asking, and what they may do."""

    name: str | None
    """The token's or the person's name, or None on this machine before any token is made."""
    role: str | None
    """None for someone who has not signed in."""
    scope: Scope
    review_scope: Scope = EVERYTHING
    """A further limit on what they may review. A person's groups may read more than that."""
    account: dict[str, str] | None = None
    """A person's `issuer` and `sub`. Unlike a name, they never change or pass to another."""

    @property
    def may_review(self) -> bool:
        return self.role == "review"

    def may_review_log(self, log: AgentAuditLog) -> bool:
        return self.may_review and self.review_scope.allows(log.scenario_id, log.conversation_id)


def services() -> Services:
    found: Services = current_app.extensions["agentaudit"]
    return found


def caller() -> Caller:
    """Return the caller, whom the guard has identified before the route runs."""
    found: Caller = g.caller
    return found


def accepted_language() -> str:
    """Return the first of our languages that the request accepts, in any region.

    Werkzeug's `best_match` would take `en` for `zh-CN,en;q=0.5`, since it is an exact match.
    """
    for tag, quality in request.accept_languages:
        code = tag.lower().replace("_", "-").split("-")[0]
        if quality and code in LANGUAGES:
            return code
    return "en"


def database() -> sa.Connection:
    """Return this request's connection, which is opened on first use."""
    if "connection" not in g:
        g.connection = services().engine.connect()
    found: sa.Connection = g.connection
    return found


def log_reader() -> NotingReader:
    """Return a reader of the logs that the caller may see."""
    return NotingReader(database(), caller().scope, services().keys())


def changed_turns(*analyses: Analysis) -> list[int]:
    """Return the ids of the earlier turns that were read, and differ from what was sealed."""
    positions = {each.history.turns[place].position for each in analyses for place in each.earlier}
    states = IntegrityChecker(database(), services().keys()).check_logs(list(positions))
    return sorted(log_id for log_id, state in states.items() if state == "changed")


def close_database(_: BaseException | None) -> None:
    if connection := g.pop("connection", None):
        connection.close()
