"""The chat page, and the routes that its script calls."""

from dataclasses import asdict
from typing import Any
from urllib.parse import urlencode

from flask import Flask, Response, redirect, render_template, request
from flask.typing import ResponseReturnValue

from agentaudit import AuditClient, AuditError, AuditWriteError, EventStatus, Failure, redact
from agentaudit.demo.desk import AUDIT_FAILURE, CLASH, Desk, new_conversation, suggestions
from agentaudit.demo.languages import WORDING, language_of
from agentaudit.demo.model import Model

MAX_TEXT_LENGTH = 2000
LOG_TIMEOUT_SECONDS = 10
DELAYS = ("spooled", "queued", "unknown")
POLICY = "default-src 'self'; base-uri 'none'; frame-ancestors 'none'"


def create_chat(audit: AuditClient, pages_url: str, model: Model | None = None) -> Flask:
    app = Flask(__name__)
    # The chat has no sign-in, so it answers only under this machine's own names.
    app.config.update(TRUSTED_HOSTS=["localhost", "127.0.0.1"], MAX_CONTENT_LENGTH=64 * 1024)
    desk = Desk(audit, model)

    @app.get("/")
    def page() -> str:
        language = _language()
        return render_template(
            "chat.html",
            language=language,
            wording=WORDING,
            suggestions=suggestions(language),
            conversation_id=new_conversation(),
            max_length=MAX_TEXT_LENGTH,
            model=model,
            pages_url=pages_url,
        )

    @app.post("/ask")
    def ask() -> ResponseReturnValue:
        sent = request.get_json()  # JSON only, which another site's form cannot send
        question = sent.get("question") if isinstance(sent, dict) else None
        if not isinstance(question, str) or not 0 < len(question.strip()) <= MAX_TEXT_LENGTH:
            return {"error": _says("too_long", limit=MAX_TEXT_LENGTH)}, 400
        reply = desk.ask(
            question.strip(),
            language_of(question, _language()),
            str(sent.get("conversation_id") or ""),
            clash=sent.get("suggestion") == AUDIT_FAILURE,
        )
        return asdict(reply) | {
            "question": redact(question.strip()),  # the browser keeps this, perhaps on its disk
            "has_log": not reply.event_id.startswith(CLASH),
            "notice": _notice("unconfirmed", reply.audit_error) if reply.audit_error else None,
        }

    @app.post("/feedback")
    def feedback() -> ResponseReturnValue:
        sent = request.get_json()
        comment = sent.get("comment", "") if isinstance(sent, dict) else None
        if not isinstance(comment, str) or len(comment) > MAX_TEXT_LENGTH:
            return {"error": _says("bad_feedback", limit=MAX_TEXT_LENGTH)}, 400
        if str(sent.get("event_id")).startswith(CLASH):
            return {"error": _says("not_logged")}, 409
        try:
            receipt = audit.feedback(sent.get("event_id"), sent.get("rating"), comment.strip())
        except AuditWriteError:
            return {"error": _says("feedback_lost")}, 503
        except AuditError:
            return {"error": _says("bad_feedback", limit=MAX_TEXT_LENGTH)}, 400
        return asdict(receipt), 202

    @app.get("/failures")
    def failures() -> list[dict[str, Any]]:
        return [
            asdict(failure) | {"notice": _failure_notice(failure, audit.status(failure.event_id))}
            for failure in audit.poll_failures(request.args["conversation_id"])
        ]

    @app.get("/status/<event_id>")
    def status_of(event_id: str) -> dict[str, Any]:
        """Give a reply's status. Unlike the failure queue, it says when trouble is over."""
        status = audit.status(event_id)
        if status.state in ("stored", "unknown"):
            return {"state": status.state}
        return {"state": status.state, "notice": _notice(_cause_of(status), status.error)}

    @app.get("/log/<event_id>")
    def log(event_id: str) -> ResponseReturnValue:
        """Lead to a reply's log, and wait for it if need be. The reply itself never waits."""
        if audit.status(event_id).state == "unknown":  # Redis forgets, so let the list look
            query = urlencode({"event_id": event_id, "lang": _language()})
            return redirect(f"{pages_url}/audit/?{query}")
        status = audit.wait(event_id, timeout=LOG_TIMEOUT_SECONDS)
        if status.state == "stored":
            return redirect(f"{pages_url}/audit/{status.log_id}/?lang={_language()}")
        notice = _notice(_cause_of(status), status.error)
        text = f"{notice['heading']} {notice['text']}\n{_says('no_log_yet')}"
        if status.error:
            text += f"\n\n{_says('details')}\n{status.error}"
        return Response(text, 404, mimetype="text/plain")

    @app.after_request
    def harden(response: Response) -> Response:
        response.headers["Content-Security-Policy"] = POLICY
        response.headers["X-Content-Type-Options"] = "nosniff"
        return response

    return app


def _cause_of(status: EventStatus) -> str:
    if status.state == "failed" and status.log_id:
        return "conflict"
    return status.state


def _failure_notice(failure: Failure, status: EventStatus) -> dict[str, Any]:
    """Word a failure. The status gives its cause, unless that has changed meanwhile."""
    if failure.will_retry:
        cause: str = status.state if status.state in DELAYS else "unknown"
    else:
        cause = _cause_of(status) if status.state == "failed" else "failed"
    return _notice(cause, failure.error)


def _notice(cause: str, error: str | None) -> dict[str, Any]:
    """Word a cause in the page's language. The library's own message is always in English."""
    is_delay = cause in DELAYS
    return {
        "cause": cause,
        "is_delay": is_delay,
        "heading": _says("audit_delayed" if is_delay else "audit_failed"),
        "text": WORDING[_language()]["causes"][cause],
        "details": error,
    }


def _language() -> str:
    asked = [request.args.get("lang", ""), *request.accept_languages.values()]
    return next((tag[:2].lower() for tag in asked if tag[:2].lower() in WORDING), "en")


def _says(name: str, **values: object) -> str:
    return str(WORDING[_language()]["page"][name]).format(**values)
