"""What every part of the worker needs."""

import sqlalchemy as sa

from agentaudit.shared.event import Intake
from agentaudit.shared.redaction import Redactor
from agentaudit.shared.settings import Settings
from agentaudit.worker.signing import Signer


class WorkerContext:
    """Made once by each process that writes. It reads the signing key, or creates it."""

    def __init__(self, settings: Settings, engine: sa.Engine) -> None:
        self.settings = settings
        self.engine = engine
        self.redactor = Redactor(settings)
        self.intake = Intake(settings, self.redactor)
        self.signer = Signer(settings)
