import re
from typing import Annotated

from pydantic import TypeAdapter

from agentaudit.api.notes import Notes
from agentaudit.api.openapi import operations_of
from agentaudit.api.replies import JsonReply, json_reply
from agentaudit.shared.store.queries import Filters
from tests.events import event

FOR_PEOPLE = ("pages.", "access.")


def test_every_route_for_programs_is_described(web):
    rules = web.application.url_map.iter_rules()
    endpoints = {
        rule.endpoint
        for rule in rules
        if rule.rule.startswith("/api/") or not rule.endpoint.startswith(FOR_PEOPLE)
    }
    assert endpoints == {name for name, one in operations_of(web.application).items() if one.reply}


def test_a_new_route_is_described_and_checked_by_its_signature_alone(open_app):
    def count(filters: Filters, unit: Annotated[str, {"type": "string"}] = "") -> JsonReply[Notes]:
        """Count."""
        return json_reply([filters.user_id, unit])

    web = open_app()
    web.application.get("/api/v1/count")(count)
    assert web.get("/api/v1/count?user_id=li&unit=runs").json == [["li"], "runs"]
    assert web.get("/api/v1/count?user=li").json["place"] == "user"
    described = web.get("/api/v1/openapi.json").json["paths"]["/api/v1/count"]["get"]
    assert {"unit", "user_id"} < {one["name"] for one in described["parameters"]}
    schema = described["responses"]["200"]["content"]["application/json"]["schema"]
    assert schema == {"$ref": "#/components/schemas/Notes"}


def test_the_document_is_whole(web, make_token):
    make_token()
    response = web.get("/api/v1/openapi.json", base_url="http://localhost/under/")
    document = response.json
    assert document["servers"] == [{"url": "/under"}]
    named = set(re.findall(r'"\$ref": "#/components/schemas/(.+)"', response.text))
    assert named == document["components"]["schemas"].keys()
    operations = [one for path in document["paths"].values() for one in path.values()]
    assert len(operations) == len(operations_of(web.application))
    assert all(one["summary"] for one in operations)
    listing = document["paths"]["/api/v1/logs"]["get"]
    names = [one["name"].removesuffix(".KEY") for one in listing["parameters"]]
    assert names == list(Filters.model_fields)
    assert document["paths"]["/api/v1/events"]["post"]["security"] == [{"token": ["write"]}]
    assert "required" not in document["components"]["schemas"]["Event"]


def test_replies_fit_their_models(store, redis_server, web):
    store(event(references=["Refunds are allowed within 30 days."]))
    urls = web.application.url_map.bind("")
    for rule in web.application.url_map.iter_rules():
        operation = operations_of(web.application).get(rule.endpoint)
        if operation and "GET" in rule.methods and "application/json" in operation.reply:
            response = web.get(urls.build(rule.endpoint, dict.fromkeys(rule.arguments, 1)))
            assert response.status_code == operation.status, rule
            model = TypeAdapter(operation.reply["application/json"])
            read = model.validate_json(response.data)
            assert model.dump_python(read, mode="json") == response.json
