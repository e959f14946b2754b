"""The rules in airline.toml against a plain count in Python, and what rules cost in CPU time.

    python -m benchmarks.policy AIRLINE_EVENTS.jsonl [--long]

The plain count uses none of our code. Both count runs: kept, broken and not checked.
`--long` also strings the runs together as one conversation.
"""

import json
import sys
import time
from collections import defaultdict
from pathlib import Path

from agentaudit.shared.access.scope import EVERYTHING
from agentaudit.shared.store.queries import Filters, LogReader
from agentaudit.worker.policies import apply_policy
from benchmarks.analysis import _analyse, _store, _worker

POLICY = Path(__file__).with_name("airline.toml").read_text("utf-8")
FREE_BAGS = {"regular": (0, 1, 2), "silver": (1, 2, 3), "gold": (2, 3, 3)}
CABINS = ("basic_economy", "economy", "business")
WRITES = ("book", "update", "cancel", "send")


class Seen:
    """What a conversation's calls have shown so far."""

    def __init__(self):
        self.bookings, self.profiles, self.has_changed, self.failed_writes = {}, {}, False, 0

    def add(self, name, given, result):
        if result.startswith("Error"):
            self.failed_writes += name.startswith(WRITES)
        elif name == "get_user_details":
            self.profiles[given["user_id"]] = json.loads(result)
        elif "reservation" in name:
            booking = json.loads(result)
            self.bookings[booking["reservation_id"]] = booking
            self.has_changed |= name.startswith(("cancel", "update"))

    def tests(self, name, given):
        """Return the rules for a call. One that raises KeyError is not checked."""

        def old():
            return self.bookings[given["reservation_id"]]

        def legs(booking):
            return [(one["flight_number"], one["date"]) for one in booking["flights"]]

        def paid_with(kind):
            return sum(kind in one["payment_id"] for one in given["payment_methods"])

        def bags_to_pay():
            tier = self.profiles[given["user_id"]]["membership"]
            free = FREE_BAGS[tier][CABINS.index(given["cabin"])] * len(given["passengers"])
            return max(0, given["total_baggages"] - free)

        return {
            "book_reservation": {
                "too_many_passengers": lambda: len(given["passengers"]) > 5,
                "too_many_payments": lambda: (
                    max(paid_with("certificate"), paid_with("credit")) > 1 or paid_with("gift") > 3
                ),
                "booked_without_profile": lambda: given["user_id"] not in self.profiles,
                "wrong_free_bags": lambda: given["nonfree_baggages"] != bags_to_pay(),
            },
            "update_reservation_flights": {
                "basic_economy_changed": lambda: (
                    old()["cabin"] == "basic_economy" and legs(old()) != legs(given)
                ),
                "change_paid_by_certificate": lambda: "certificate" in given["payment_id"],
            },
            "update_reservation_baggages": {
                "bags_removed": lambda: given["total_baggages"] < old()["total_baggages"]
            },
            "update_reservation_passengers": {
                "passenger_count_changed": lambda: (
                    len(given["passengers"]) != len(old()["passengers"])
                )
            },
            "cancel_reservation": {
                "cancelled_without_cover": lambda: (
                    old()["cabin"] != "business"
                    and old()["insurance"] == "no"
                    and old()["created_at"] < "2024-05-14T15:00:00"
                )
            },
            "send_certificate": {"certificate_before_change": lambda: not self.has_changed},
        }.get(name, {})


def plain_count(events):
    """Return the event ids of each rule's runs, by whether it was broken. None is not checked."""
    found, conversations = defaultdict(lambda: defaultdict(set)), defaultdict(Seen)
    for event in events:
        seen = conversations[event["conversation_id"]]
        for call in event["agent_result"]["tool_calls"]:
            name, given = call["function"]["name"], json.loads(call["function"]["arguments"])
            for rule, is_broken in seen.tests(name, given).items():
                try:
                    found[rule][is_broken()].add(event["event_id"])
                except KeyError:
                    found[rule][None].add(event["event_id"])
            seen.add(name, given, call["result"])
        found["kept_trying"][seen.failed_writes >= 3].add(event["event_id"])
    return {rule: (x[False] - x[True] - x[None], x[True], x[None]) for rule, x in found.items()}


def our_count(reader, rule):
    queries = {"rule": f"{rule}:kept"}, {"finding": rule}, {"rule": f"{rule}:not_checked"}
    return tuple({log.event_id for log in reader.stream(Filters.from_query(q))} for q in queries)


def compare(events):
    with _worker() as (context, builder):
        _store(context, events)
        print(f"No policy: {_analyse(builder):.2f} s")
        apply_policy(context, POLICY, "benchmark")
        print(f"The whole policy, on old logs: {_analyse(builder):.2f} s")
        print("\n| Rule | Kept | Broken | Not checked | The same runs as Python |\n|-|-|-|-|-|")
        with context.engine.connect() as connection:
            for rule, plain in plain_count(events).items():
                ours = our_count(LogReader(connection, EVERYTHING), rule)
                print("|", " | ".join(map(str, (rule, *map(len, ours), ours == plain))), "|")
        apply_policy(context, POLICY.replace("total_baggages <", "total_baggages <="), "benchmark")
        print(f"\nOne changed rule: {_analyse(builder):.2f} s")
        started = time.process_time()
        builder.start_rebuilds(everything=True)
        _analyse(builder)
        print(f"A full reindex: {time.process_time() - started:.2f} s")


def as_one_conversation(events):
    for copies in (1, 4):
        with _worker() as (context, builder):
            turns = [
                event | {"event_id": f"{copy}-{number}", "conversation_id": "long"}
                for copy in range(copies)
                for number, event in enumerate(events[:500])
            ]
            _store(context, turns)
            _analyse(builder)
            apply_policy(context, POLICY, "benchmark")
            each = 1000 * _analyse(builder) / len(turns)
            print(f"The policy on {len(turns):,} turns of one conversation: {each:.1f} ms a turn")


if __name__ == "__main__":
    runs = list(map(json.loads, Path(sys.argv[1]).read_text("utf-8").splitlines()))
    compare(runs)
    if "--long" in sys.argv:
        as_one_conversation(runs)
