"""A limit on failed sign-ins, by address, in this process's memory."""

import ipaddress
import math
import threading
import time

MAX_FAILURES = 10
WINDOW_SECONDS = 60
MAX_ADDRESSES = 10_000


class SignInLimiter:
    def __init__(self) -> None:
        self._failures: dict[str, list[float]] = {}  # the latest to fail comes last
        self._lock = threading.Lock()

    def seconds_to_wait(self, address: str) -> int:
        times = self._failures.get(_network(address), [])
        if len(times) < MAX_FAILURES:
            return 0
        return max(0, math.ceil(times[0] + WINDOW_SECONDS - time.monotonic()))

    def record_failure(self, address: str) -> None:
        key = _network(address)
        with self._lock:
            times = [*self._failures.pop(key, []), time.monotonic()]
            self._failures[key] = times[-MAX_FAILURES:]
            if len(self._failures) > MAX_ADDRESSES:
                del self._failures[next(iter(self._failures))]


def _network(address: str) -> str:
    """Return what is counted as one sender. A machine commonly has a whole IPv6 /64."""
    try:
        parsed = ipaddress.IPv6Address(address)
    except ValueError:
        return address
    return str(parsed.ipv4_mapped or ipaddress.IPv6Network((int(parsed), 64), strict=False))
