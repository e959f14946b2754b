"""A policy, and runs for it."""

from click.testing import CliRunner

from agentaudit.cli import main
from tests.events import event

ABOVE_PRICE = """\
[[rule]]
name = "above_price"
title = { en = "Refund above the price", zh = "退款高于售价" }
tools = ["refund"]
when = 'call.arguments.amount > latest("order_id", call.arguments.order_id).price'
"""
ORDER = {"name": "get_order", "result": '{"orders": [{"order_id": "A1", "price": 49.9}]}'}


def rule(when, name="mine", tools=("refund",)):
    return f"[[rule]]\nname = '{name}'\ntools = {list(tools)}\nwhen = '''{when}'''\n"


def refund(amount, order_id="A1", **more):
    arguments = {"order_id": order_id, "amount": amount}
    return {"name": "refund", "arguments": arguments, "result": "Done"} | more


def turn(event_id, *calls, **more):
    ids = {"scenario_id": "support", "conversation_id": "c", "user_input": "Refund A1 or B2"}
    return event(event_id, answer="", tool_calls=list(calls)) | ids | more


def command(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)
