"""Choosing the client's transport."""

from agentaudit.shared.queue.outbox import Outbox
from agentaudit.shared.settings import Settings


def open_outbox(settings: Settings, min_timeout: float = 0) -> Outbox:
    """Return an outbox for the server that the settings name or, with none, for Redis."""
    if not settings.server_url:
        return Outbox(settings, min_timeout)
    from agentaudit.client.http_transport import HttpTransport, ServerAddress  # slow to import

    spool_name = ServerAddress(settings.server_url).spool_name
    return Outbox(settings, min_timeout, HttpTransport, spool_name)
