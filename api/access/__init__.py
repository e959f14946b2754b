"""Who may do what. A route needs a `read` token, unless one of these decorators says otherwise."""

from agentaudit.api.access.decorators import any_role, monitors, public, reviews, writes

__all__ = ["any_role", "monitors", "public", "reviews", "writes"]
