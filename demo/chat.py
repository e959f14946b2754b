"""The chat page, and the three routes that its script calls."""

from dataclasses import asdict
from typing import Any
from urllib.parse import urlencode

from flask import Flask, Response, redirect, render_template, request
from flask.typing import ResponseReturnValue

from agentaudit import AuditClient
from agentaudit.demo.desk import AUDIT_FAILURE, Desk, new_conversation, suggestions
from agentaudit.demo.languages import WORDING, language_of
from agentaudit.demo.model import Model

MAX_QUESTION_LENGTH = 2000
LOG_PATIENCE_SECONDS = 10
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
            longest=MAX_QUESTION_LENGTH,
            model=model,
            pages_url=pages_url,
        )

    @app.post("/ask")
    def ask() -> ResponseReturnValue:
        sent = request.get_json()  # JSON only, which another site's form cannot send
        question = sent.get("question") if isinstance(sent, dict) else None
        if not isinstance(question, str) or not 0 < len(question.strip()) <= MAX_QUESTION_LENGTH:
            return {"error": _says("too_long", limit=MAX_QUESTION_LENGTH)}, 400
        reply = desk.ask(
            question.strip(),
            language_of(question, _language()),
            str(sent.get("conversation_id") or ""),
            clash=sent.get("suggestion") == AUDIT_FAILURE,
        )
        return asdict(reply)

    @app.get("/failures")
    def failures() -> list[dict[str, Any]]:
        return [asdict(f) for f in audit.poll_failures(request.args["conversation_id"])]

    @app.get("/log/<event_id>")
    def log(event_id: str) -> ResponseReturnValue:
        """A reply never waits for its log. The link does, if it must."""
        if audit.status(event_id).state == "unknown":  # Redis forgets, so let the list look
            query = urlencode({"event_id": event_id, "lang": _language()})
            return redirect(f"{pages_url}/audit/?{query}")
        status = audit.wait(event_id, timeout=LOG_PATIENCE_SECONDS)
        if status.state == "stored":
            return redirect(f"{pages_url}/audit/{status.log_id}/?lang={_language()}")
        text = f"{_says('no_log_yet', state=status.state)}\n{status.error or ''}"
        return Response(text, 404, mimetype="text/plain")

    @app.after_request
    def harden(response: Response) -> Response:
        response.headers["Content-Security-Policy"] = POLICY
        response.headers["X-Content-Type-Options"] = "nosniff"
        return response

    return app


def _language() -> str:
    asked = [request.args.get("lang", ""), *request.accept_languages.values()]
    return next((tag[:2].lower() for tag in asked if tag[:2].lower() in WORDING), "en")


def _says(name: str, **values: object) -> str:
    return str(WORDING[_language()]["page"][name]).format(**values)
