"""What each route for programs takes and gives, read from its signature.

    def stats(filters: Filters, group_by: Annotated[str, SCHEMA] = "") -> JsonReply[StatsReply]:

From that follow its arguments, the check of its parameters, and its part of the OpenAPI document.
A parameter named `body` takes the JSON body, as its model.
"""

import difflib
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.metadata import version
from typing import Any, TypeVar, get_args, get_origin

from flask import Blueprint, Flask, current_app, request
from pydantic import TypeAdapter
from pydantic.json_schema import JsonSchemaMode
from werkzeug.routing import Rule

from agentaudit.api.access.permissions import permission_for, public
from agentaudit.api.bodies import read_model
from agentaudit.api.context import services
from agentaudit.api.problems import MEDIA_TYPE, Problem, ProblemDetails
from agentaudit.api.replies import JsonReply
from agentaudit.shared.store.queries import Filters, Page
from agentaudit.shared.store.queries.filters import ActionFilters
from agentaudit.shared.values import jsontext
from agentaudit.shared.values.jsontext import Json

blueprint = Blueprint("openapi", __name__)

Content = dict[str, Any]
"""For each media type, the model of the body, or None for bytes."""

_JSON = "application/json"
_PATH_PARAMETER = re.compile(r"<(?:(\w+):)?(\w+)>")
_FOR_PEOPLE = ("pages.", "access.")
_PLAIN_NAME = re.compile(r"[\w.\[\] ;-]{1,40}")

_View = TypeVar("_View", bound=Callable[..., object])


def text_parameter(description: str) -> Json:
    return {"type": "string", "description": description}


def _filter_parameters(kind: type[Filters], paged: bool) -> dict[str, Json]:
    parameters = {}
    for name, schema in kind.model_json_schema()["properties"].items():
        if name in ("since", "until"):  # a bare date will do, which `date-time` would forbid
            parameters[name] = text_parameter(schema["description"])
        elif name == "meta":
            values = schema["additionalProperties"]
            parameters["meta.KEY"] = values | {"description": schema["description"]}
        elif paged or name not in ("limit", "cursor"):
            parameters[name] = schema
    return parameters


@dataclass(frozen=True)
class Operation:
    reply: Content
    status: int
    query: Mapping[str, Json]
    body: Content
    error: Content


def operation(
    reply: object, status: int = 200, *, body: object = None, error: object = None
) -> Callable[[_View], _View]:
    """State what a signature cannot, such as a file's media type or a body that is read raw.

    `reply`, `body` and `error` are each a `Content`, or a model of JSON.
    """

    def describe(view: _View) -> _View:
        vars(view)["stated"] = reply, status, body, error
        return view

    return describe


def operations_of(app: Flask) -> dict[str, Operation]:
    views = app.view_functions.items()
    return {name: _operation_of(view) for name, view in views if not name.startswith(_FOR_PEOPLE)}


@cache
def _operation_of(view: Callable[..., object]) -> Operation:
    types = view.__annotations__
    reply = next(iter(get_args(types.get("return"))), None)
    query = _texts_of(view)
    if "filters" in types:
        query |= _filter_parameters(types["filters"], paged=get_origin(reply) is Page)
    status = 202 if "body" in types else 200  # what is sent is only enqueued
    reply, status, body, error = getattr(view, "stated", (reply, status, types.get("body"), None))
    problem = _as_content(error) or {MEDIA_TYPE: ProblemDetails}
    return Operation(_as_content(reply), status, query, _as_content(body), problem)


def _texts_of(view: Callable[..., object]) -> dict[str, Json]:
    """Return the schema of each query parameter that a view takes as text."""
    annotated = {
        name: getattr(one, "__metadata__", ()) for name, one in view.__annotations__.items()
    }
    return {name: schemas[0] for name, schemas in annotated.items() if schemas}


def _as_content(given: object) -> Content:
    if isinstance(given, dict):
        return given
    return {_JSON: given} if given else {}


@blueprint.get("/api/v1/openapi.json")
@public
def document() -> JsonReply[dict[str, Json]]:
    """Describe the routes for programs, in OpenAPI 3.1."""
    whole = {
        "openapi": "3.1.0",
        "info": {"title": "agentaudit", "version": version("agentaudit")},
        "servers": [{"url": request.script_root or "/"}],
        "paths": _paths(current_app),
        "components": {
            "schemas": _schemas(current_app)[1],
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }
    return JsonReply(jsontext.dump(whole, indent=2))


def _paths(app: Flask) -> dict[str, Json]:
    paths: dict[str, Json] = {}
    operations = operations_of(app)
    for rule in app.url_map.iter_rules():
        if rule.endpoint in operations:
            methods = paths.setdefault(_PATH_PARAMETER.sub(r"{\2}", rule.rule), {})
            for method in (rule.methods or set()) - {"HEAD", "OPTIONS"}:
                methods[method.lower()] = _describe(app, rule, operations[rule.endpoint])
    return paths


def _describe(app: Flask, rule: Rule, operation: Operation) -> dict[str, Json]:
    def content(models: Content) -> dict[str, Json]:
        schemas = _schemas(app)[0]
        return {kind: {"schema": schemas[model]} if model else {} for kind, model in models.items()}

    permission = permission_for(app, rule.endpoint)
    docstring = app.view_functions[rule.endpoint].__doc__ or ""
    in_path = [
        {"name": name, "in": "path", "required": True}
        | {"schema": {"type": "integer" if converter == "int" else "string"}}
        for converter, name in _PATH_PARAMETER.findall(rule.rule)
    ]
    in_query = [
        {"name": name, "in": "query", "description": one.get("description", ""), "schema": one}
        for name, one in operation.query.items()
    ]
    described = {
        "operationId": rule.endpoint.replace(".", "_"),
        "summary": docstring.partition("\n")[0],
        "security": [{"token": [role]} for role in permission.roles] if permission else [],
        "parameters": in_path + in_query,
        "responses": {
            str(operation.status): {"description": "Done.", "content": content(operation.reply)},
            "default": {"description": "Not done.", "content": content(operation.error)},
        },
    }
    if operation.body:
        described["requestBody"] = {"required": True, "content": content(operation.body)}
    return described


@lru_cache(maxsize=1)
def _schemas(app: Flask) -> tuple[dict[Any, Json], dict[str, Json]]:
    """Return each model's schema, and the named ones that they refer to."""
    contents = (c for one in operations_of(app).values() for c in (one.reply, one.body, one.error))
    models = dict.fromkeys(model for content in contents for model in content.values() if model)
    mode: JsonSchemaMode = "serialization"
    by_model, shared = TypeAdapter.json_schemas(
        [(model, mode, TypeAdapter(model)) for model in models],
        ref_template="#/components/schemas/{model}",
    )
    named = shared["$defs"]
    for sent in ("Event", "Result"):  # the models are of a whole event; a sender may leave out any
        del named[sent]["required"]
        named[sent]["properties"] = {
            name: {"anyOf": [one, {"type": "null"}]}
            for name, one in named[sent]["properties"].items()
        }
    return {model: by_model[model, mode] for model in models}, named


def read_arguments() -> None:
    """Give a route under `/api/` the filters, texts and body that its signature names."""
    view = current_app.view_functions.get(request.endpoint or "")
    if view is None or request.view_args is None or not request.path.startswith("/api/"):
        return
    _refuse_unknown_parameters(_operation_of(view).query)
    arguments, types = request.view_args, view.__annotations__
    arguments |= {name: text for name in _texts_of(view) if (text := request.args.get(name))}
    if "filters" in types:
        arguments["filters"] = types["filters"].from_query(request.args)
    if "body" in types:
        arguments["body"] = read_model(types["body"])


def _refuse_unknown_parameters(known: Collection[str]) -> None:
    """A mistyped filter would select every log. Clients add a name with `_` to get past a cache."""
    takes_filters = "scenario_id" in known
    for name in request.args:
        if name in known or name.startswith("_") or (takes_filters and Filters.accepts(name)):
            continue
        raise _unknown(name, known)
    if takes_filters:
        given = {name: one for name, one in request.args.lists() if ActionFilters.accepts(name)}
        ActionFilters.refuse_mistakes(given)


def _unknown(name: str, known: Collection[str]) -> Problem:
    advice = f"This route takes {', '.join(sorted(known)) or 'none'}."
    for similar in difflib.get_close_matches(name[:40].lower(), known, n=1):
        advice = f"Did you mean {similar}? {advice}"
    if not _PLAIN_NAME.fullmatch(name) or services().redactor.text(name) != name:
        return Problem(400, "bad_request", f"A parameter is unknown. {advice}")
    return Problem(400, "bad_request", f"{name}: unknown parameter. {advice}", place=name)
