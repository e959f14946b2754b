"""Where a request comes from: this machine or another, our own pages or another site."""

import ipaddress
from urllib.parse import urlsplit

from flask import request

FIRST_TOKEN = "agentaudit token create NAME --role read"

_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-", "x-real-ip", "x-script-name", "x-original-")
_CLIENT_HEADERS = ("client-ip", "connecting-ip")


def is_loopback(host: str) -> bool:
    """Judge a host by its spelling. A name that only resolves to this machine may be anyone's."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def why_not_local() -> str | None:
    names = [name.lower() for name, _ in request.headers]
    if any(name.startswith(_PROXY_HEADERS) or name.endswith(_CLIENT_HEADERS) for name in names):
        return "came through a proxy"
    if not is_loopback(request.remote_addr or ""):
        return "came from another machine"
    if not is_loopback(_host_name()):
        return "names another host"
    return None


def is_cross_site() -> bool:
    """Say whether another site's page sent the request, by headers that no page can set."""
    if site := request.headers.get("Sec-Fetch-Site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("Origin")
    return origin is not None and origin.partition("://")[2].lower() != request.host.lower()


def _host_name() -> str:
    try:
        return urlsplit(f"//{request.host}").hostname or ""
    except ValueError:
        return ""
