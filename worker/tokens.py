"""Making and revoking access tokens, which the web app can only read."""

import secrets
from collections.abc import Sequence
from datetime import UTC, datetime

import sqlalchemy as sa

from agentaudit.shared import jsontext
from agentaudit.shared.errors import AuditError
from agentaudit.shared.event.normalize import read_id
from agentaudit.shared.redaction import Redactor
from agentaudit.shared.store.tables import tokens
from agentaudit.shared.store.tokens import PREFIX, Role, digest_of, read_tokens

MAX_NAME_LENGTH = 64


def create_token(
    connection: sa.Connection,
    redactor: Redactor,
    name: str,
    role: Role,
    scenarios: Sequence[str] = (),
) -> str:
    """Return a new token, which cannot be seen again. Call it under the write lock."""
    if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable() and name == name.strip()):
        raise AuditError(
            f"A name is 1 to {MAX_NAME_LENGTH} printable characters, with no space at either end."
        )
    if redactor.text(name) != name:
        raise AuditError("Names go into the log, and redaction would hide this one. Pick another.")
    if not all(scenarios):  # most likely a shell variable that is not set
        raise AuditError("A scenario's id cannot be empty. Leave out --scenario to allow all.")
    if any(token.name == name and not token.revoked_at for token in read_tokens(connection)):
        raise AuditError(f"A token named {name} is in use. Revoke it, or pick another name.")
    scope = sorted({redactor.identifier(read_id(scenario)) for scenario in scenarios})
    secret = PREFIX + secrets.token_hex(32)
    connection.execute(
        tokens.insert().values(
            digest=digest_of(secret),
            name=name,
            role=role,
            scenarios=jsontext.dump(scope or None),
            created_at=datetime.now(UTC),
        )
    )
    return secret


def revoke_token(connection: sa.Connection, name: str) -> None:
    """Revoke a token. Its row stays, which keeps the app closed when the last one is revoked."""
    named = [token.digest for token in read_tokens(connection) if token.name == name]
    if not named:  # the name is not repeated, since it may be the token itself
        raise AuditError("No token has that name. See `agentaudit token list`.")
    in_use = tokens.c.digest.in_(named) & tokens.c.revoked_at.is_(None)
    connection.execute(tokens.update().where(in_use).values(revoked_at=datetime.now(UTC)))
