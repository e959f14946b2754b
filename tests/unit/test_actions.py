from decimal import Decimal

import pytest

from agentaudit.shared.actions.actions import MAX_IDS, read_action
from agentaudit.shared.policy.model import NO_POLICY, Policy
from agentaudit.shared.runs.calls import read_tool_calls


def action(name, arguments=None, result="ok", policy=NO_POLICY, **more):
    (call,) = read_tool_calls([{"name": name, "arguments": arguments, "result": result, **more}])
    return read_action(call, policy)


NAMES = {
    "write": """cancel_reservation cancelOrder CANCEL_ORDER issue_refund book_flight Edit rebook
        mcp__search__delete_index chat.postMessage get_or_create_user find_and_replace check_in
        checkOutCart mark_as_read save_search post_status archive_list orders-update 取消订单 退款
        查询并取消订单 发送邮件 订单修改""",
    "read": """get_refund_status getOrder Read Grep WebSearch list_commits order_status users.list
        mcp__post_office__list_parcels slack_get_users think calculate look_up_order check_inventory
        查询订单 订单查询 查询退款状态 退款查询 获取用户信息""",
    "unknown": """Bash run_query query query_database execute_sql search_replace list_update
        frobnicate frobnicate_list http_request 执行命令 löschen""",
}


@pytest.mark.parametrize("effect", NAMES)
def test_the_effect_is_guessed_from_the_name(effect):
    guessed = {name: action(name).effect for name in NAMES[effect].split()}
    assert guessed == dict.fromkeys(guessed, effect)


def test_the_policy_outranks_the_sender_who_outranks_the_guess():
    policy = Policy(tools={"get_*": {"effect": "unknown"}})
    found = [
        action("get_x"),
        action("get_x", effect="write"),
        action("get_x", effect="write", policy=policy),
    ]
    assert [(one.effect, one.is_guess) for one in found] == [
        ("read", True),
        ("write", False),
        ("unknown", False),
    ]


@pytest.mark.parametrize(
    ("name", "arguments", "result", "about"),
    [
        ("cancel_trip", {"trip_id": "HXDUBJ"}, {"trip_id": "HXDUBJ", "user_id": "u1"}, ["HXDUBJ"]),
        ("book_trip", {"seats": [{"seatId": 7}]}, {"trip_id": "T", "owner_id": "u"}, ["T", "7"]),
        ("cancel", {"order": "#W1"}, {"data": {"refund_id": "r"}, "user": {"id": 1}}, ["r", "#W1"]),
        ("list_orders", {"date": "2024-05-01", "page_number": 2}, {"id": "W100"}, []),
        ("send_voucher", {}, "Voucher v_123 added to user u_456 at 2024-05-01.", ["v_123"]),
        ("send", {"to": ["a.b@c.example"], "body": "https://x.example"}, "", ["a.b@c.example"]),
        ("post", {"target": "https://x.example/a?b=1"}, "", ["https://x.example/a?b=1"]),
        ("Edit", {"file_path": "/my work/a.py", "new_string": "abc123"}, "", ["/my work/a.py"]),
        ("Bash", {"command": "rm -r src/a /tmp/b; ls 2> /dev/null"}, "c/d", ["src/a", "/tmp/b"]),
        (
            "取消订单",
            {"订单号": "20240501", "原因": "A1234"},
            {"退款单号": "T9"},
            ["T9", "20240501"],
        ),
        ("apply_patch", "*** Begin Patch\n*** Add File: a b.py\n+import c/d", "", ["a b.py"]),
        ("pay", {"account_id": "[REDACTED:card]", "user_id": True, "model": "gpt-2024"}, "", []),
    ],
)
def test_a_call_is_about_what_it_was_given_or_created(name, arguments, result, about):
    assert list(action(name, arguments, result).about) == about


def test_a_failed_call_created_nothing_and_ids_are_bounded():
    assert action("create_ticket", {}, {"ticket_id": "T1"}, error="No").about == ()
    assert len(action("delete", {"ids": list(range(50_000))}).about) == MAX_IDS


@pytest.mark.parametrize(
    ("arguments", "amount"),
    [
        ({"amount": 19.99}, Decimal("19.99")),
        ({"refundAmount": "5"}, 5),
        ({"退款金额": 8}, 8),
        ({"amount": 1, "tax_amount": 2}, 1),
        ({"old_amount": 1, "new_amount": 2}, None),
        ({"max_amount": 1, "count": 2, "parts": [{"amount": 3}]}, None),
        ({"amount": True}, None),
        ({"amount": "NaN"}, None),
        ({"amount": 1e300}, None),
    ],
)
def test_without_a_policy_only_a_plain_argument_is_the_amount(arguments, amount):
    assert action("refund", arguments).amount == amount
