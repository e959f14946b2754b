"""An OpenID Connect provider on loopback, whose ID tokens a test may alter."""

import json
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import oidc_provider_mock
from flask import request
from joserfc import jwt
from joserfc.jwk import RSAKey
from oidc_provider_mock import User
from oidc_provider_mock._storage import storage
from werkzeug.serving import make_server

GROUPS = {
    "auditors": {"role": "read"},
    "refund-leads": {"role": "review", "scenarios": ["refunds"]},
    "hr-team": {"role": "read", "scenarios": ["hr"]},
}
PEOPLE = {
    "li": ["refund-leads", "staff"],
    "both": ["auditors", "refund-leads"],
    "outsider": ["staff"],
}


@contextmanager
def identity_provider(monkeypatch):
    """Set the app's settings, and give `claims` to change and a `key` to sign with instead."""
    people = [
        User(sub=name, claims={"email": f"{name}@corp.example", "groups": groups})
        for name, groups in PEOPLE.items()
    ]
    app = oidc_provider_mock.app(user_claims=people, require_nonce=True)
    provider = SimpleNamespace(claims={}, key=None)

    @app.after_request
    def alter(response):
        if response.mimetype == "text/html":  # its pages load a style sheet from the internet
            response.data = response.text.replace("https://cdn.jsdelivr.net", "")
        if request.path.endswith("/token") and "id_token" in response.json:
            key = RSAKey.import_key(storage.jwk.as_dict(is_private=True))
            token = jwt.decode(response.json["id_token"], key)
            claims = {k: v for k, v in (token.claims | provider.claims).items() if v is not None}
            signed = jwt.encode(token.header, claims, provider.key or key)
            response.data = json.dumps(response.json | {"id_token": signed})
        return response

    server = make_server("127.0.0.1", 0, app, threaded=True)
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    monkeypatch.setenv("AUTHLIB_INSECURE_TRANSPORT", "1")  # for the provider's side
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("AUDIT_OIDC_ISSUER", f"http://127.0.0.1:{server.port}")
    monkeypatch.setenv("AUDIT_OIDC_CLIENT_ID", "agentaudit")
    monkeypatch.setenv("AUDIT_OIDC_CLIENT_SECRET", "not-" + "checked")
    monkeypatch.setenv("AUDIT_OIDC_GROUPS", json.dumps(GROUPS))
    try:
        yield provider
    finally:
        server.shutdown()
        thread.join()
