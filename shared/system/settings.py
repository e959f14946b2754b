"""Settings. Each field is the variable `AUDIT_<NAME>`, or the file named by `AUDIT_<NAME>_FILE`."""

import hashlib
import os
import tomllib
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import quote

import platformdirs
from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from agentaudit.shared.errors import SetupError

MIB = 1024 * 1024
MAX_SOCKET_PATH_LENGTH = 100  # bytes; Linux allows 107 and macOS 103


# The client reads only these from the environment, and each that begins with one of the prefixes.
_CLIENT_SETTINGS = (
    *("data_dir", "server_url", "token", "overdue_seconds", "trace_timeout_seconds"),
    *("max_event_bytes", "max_depth", "max_spool_bytes", "redact_", "redis_"),
)

Model = TypeVar("Model", bound=BaseModel)


def _default_data_dir() -> Path:
    with suppress(KeyError, RuntimeError):
        path = platformdirs.user_data_path("agentaudit", False)
        if path.is_absolute():
            return path
    return Path("/var/lib/agentaudit")  # for a user with no home, as in some containers


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    data_dir: Path = Field(default_factory=_default_data_dir)
    redis_url: str = Field("", repr=False)
    database_url: str = Field("", repr=False)
    server_url: str = Field("", repr=False)
    token: str = Field("", repr=False)
    host: str = "127.0.0.1"
    port: int = Field(8000, ge=1, le=65535)
    demo_port: int | None = Field(None, ge=1, le=65535)
    url_prefix: str = Field("", pattern=r"^/?([A-Za-z0-9_~-][A-Za-z0-9_.~-]*(/|$))*$")
    proxy_count: int = Field(0, ge=0)

    oidc_issuer: str = ""
    oidc_client_id: str = ""
    oidc_client_secret: str = Field("", repr=False)
    oidc_groups: str = ""
    oidc_groups_claim: str = "groups"
    oidc_scopes: str = "email profile"

    redact_pii: bool = False
    redact_rules: Path | None = None

    max_event_bytes: int = Field(16 * MIB, ge=4096)
    max_depth: int = Field(100, ge=5, le=180)  # the JSON reader stops at 200
    max_body_bytes: int = Field(32 * MIB, gt=0)
    max_spool_bytes: int = Field(1024 * MIB, ge=0)

    redis_timeout_seconds: float = Field(0.2, gt=0)
    redis_replicas: int | None = Field(None, ge=0)
    overdue_seconds: float = Field(15, gt=0)
    notice_seconds: int = Field(24 * 3600, gt=0)
    retention_days: float | None = Field(None, gt=0)
    trace_quiet_seconds: float = Field(2, ge=0)
    trace_timeout_seconds: float = Field(300, gt=0)

    prices: Path | None = None
    alerts: Path | None = None

    private_key_dir: Path | None = None
    public_key_dir: Path | None = None

    @classmethod
    def load(cls, **overrides: Any) -> Self:
        """Read the environment. Keyword arguments that are not None override it."""
        values = {name: value for name, value in overrides.items() if value is not None}
        for name in cls.model_fields:
            if name == "token" and not values["server_url"]:
                continue  # programs set it for curl too
            if name not in values:
                values[name] = _read_variable(variable_name(name))
        try:
            return cls(**{name: value for name, value in values.items() if value != ""})
        except ValidationError as error:
            causes = (f"{variable_name(str(e['loc'][0]))}: {e['msg']}" for e in error.errors())
            raise SetupError(f"Wrong setting. {'; '.join(causes)}") from None

    @classmethod
    def load_for_client(cls, **overrides: Any) -> Self:
        """Like `load`, but a variable that only servers need is not read, and so cannot fail."""
        values = {name: "" for name in cls.model_fields if not name.startswith(_CLIENT_SETTINGS)}
        with suppress(SetupError):  # only for the status of old events, which can do without
            values["database_url"] = _read_variable(variable_name("database_url"))
        if overrides.get("redis_url"):
            values["server_url"] = ""  # an argument says more than the environment
        given = {name: value for name, value in overrides.items() if value is not None}
        return cls.load(**values | given)

    @field_validator("port", "demo_port", mode="before")
    @classmethod
    def _ignore_service_link(cls, port: Any, info: ValidationInfo) -> Any:
        """Kubernetes sets `AUDIT_PORT=tcp://…` in every pod beside a service named `audit`."""
        if isinstance(port, str) and port.startswith("tcp://"):
            return cls.model_fields[str(info.field_name)].default
        return port

    @field_validator("redact_rules", "prices", "alerts", mode="before")
    @classmethod
    def _refuse_content(cls, path: Any) -> Any:
        """A later message would quote the path, and a file's content or a URL may hold secrets."""
        if isinstance(path, str) and ("\n" in path or "://" in path):
            raise ValueError("it should be a file's path, given without _FILE")
        return path

    @field_validator(
        "data_dir", "redact_rules", "prices", "alerts", "private_key_dir", "public_key_dir"
    )
    @classmethod
    def _absolute(cls, path: Path | None) -> Path | None:
        try:
            return path and path.expanduser().absolute()
        except RuntimeError:
            raise ValueError("it begins with ~, and this user has no home folder") from None

    @property
    def sqlite_path(self) -> Path:
        return self.data_dir / "audit.db"

    @property
    def spool_dir(self) -> Path:
        return self.data_dir / "spool"

    @property
    def key_dir(self) -> Path:
        return self.data_dir / "keys"

    @property
    def signing_key_path(self) -> Path:
        return (self.private_key_dir or self.key_dir) / "signing.key"

    @property
    def public_key_path(self) -> Path:
        return (self.public_key_dir or self.key_dir) / "signing.pub"

    @property
    def redis_socket(self) -> Path:
        """Where the private Redis listens: in the data folder, unless that path is too long."""
        path = self.data_dir.resolve() / "redis.sock"
        if len(bytes(path)) <= MAX_SOCKET_PATH_LENGTH:
            return path
        name = hashlib.sha256(bytes(path)).hexdigest()[:16]
        return platformdirs.user_cache_path("agentaudit", False) / f"{name}.sock"

    @property
    def effective_redis_url(self) -> str:
        return self.redis_url or f"unix://{quote(str(self.redis_socket))}"


def variable_name(field: str) -> str:
    return f"AUDIT_{field.upper()}"


def _read_variable(name: str) -> str:
    path = os.environ.get(f"{name}_FILE")
    if not path or os.environ.get(name):
        return os.environ.get(name, "").strip()
    try:
        return Path(path).read_text(encoding="utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "not UTF-8")
        raise SetupError(f"{name}_FILE names a file that cannot be read: {cause}") from None


class ConfigTable(BaseModel):
    """A table of a TOML file. An unknown key is refused, and no error quotes a value."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", hide_input_in_errors=True, defer_build=True
    )


def read_config(path: Path, model: type[Model], variable: str, hint: str = "") -> Model:
    """Read a TOML file that a setting names. Raises SetupError, with `hint` if it is wrong."""
    try:
        config: Model = _parse(path.read_text(encoding="utf-8-sig"), model)
        return config
    except OSError as error:
        cause = str(error.strerror)
    except UnicodeError:
        cause = "it is not UTF-8"
    except tomllib.TOMLDecodeError as error:
        cause = f"it is not TOML: {error}"
    except ValidationError as error:
        cause = "; ".join(_describe(fault["loc"], fault["msg"]) for fault in error.errors()) + hint
    raise SetupError(f"{variable} names a file that cannot be used ({path}): {cause}")


@lru_cache(maxsize=16)
def _parse(text: str, model: type[BaseModel]) -> Any:
    return model.model_validate(tomllib.loads(text))


def _describe(location: tuple[int | str, ...], message: str) -> str:
    place = " ".join(str(part + 1) if isinstance(part, int) else part for part in location)
    return f"{place}: {message.removeprefix('Value error, ')}".removeprefix(": ")
