"""Measures source tracing: its accuracy on labelled statements, and its speed.

    python benchmarks/explain.py DATA_FOLDER

The folder holds support-zh.jsonl and support-en.jsonl, one {statement, references, supported}
a line, and runs-airline.jsonl, one event a line. The weights that a fit on all cases gives are
printed too: they are the ones that belong in shared/explain/wording.py.
"""

import argparse
import json
import math
import random
import re
import statistics
import time
from collections import Counter, defaultdict
from pathlib import Path
from unittest import mock

from agentaudit.shared.explain import explain, wording

FOLDS, REPEATS = 5, 3
RIDGE = 0.3
MEGABYTE = 1_000_000


def read(path):
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def is_supported(sentences):
    verdicts = {sentence.verdict for sentence in sentences}
    return "supported" in verdicts and "unsupported" not in verdicts


def rates(guesses, cases):
    """The share of supported statements called supported, and of the others called not."""
    pairs = list(zip(guesses, (case["supported"] for case in cases), strict=True))
    return [statistics.mean(g == kind for g, label in pairs if label == kind) for kind in (1, 0)]


def measures_of(case):
    """The measures of each sentence, or None if a fixed rule rejects the statement anyway."""
    seen = []

    def accept(match):
        seen.append(wording.measure(match))
        return True

    with mock.patch.object(wording, "model_accepts", accept):
        return seen if is_supported(explain(case["statement"], case["references"])) else None


def score(weights, measures):
    return sum(weight * value for weight, value in zip(weights, measures, strict=True))


def fit(rows, used):
    """Logistic regression by Newton's method, with the two classes weighted equally."""
    sizes = Counter(label for _, label in rows)
    points = [(min(m, key=lambda x: x.coverage), label) for m, label in rows if m]
    weights = [0.0] * len(wording.Measures._fields)
    for _ in range(8):
        system = [[RIDGE * (i == j) for j in used] + [-RIDGE * weights[i]] for i in used]
        for x, label in points:
            share = len(rows) / 2 / sizes[label]
            p = 1 / (1 + math.exp(-score(weights, x)))
            for row, i in zip(system, used, strict=True):
                for column, j in enumerate(used):
                    row[column] += share * p * (1 - p) * x[i] * x[j]
                row[-1] += share * (label - p) * x[i]
        for i, step in zip(used, solve(system), strict=True):
            weights[i] += step
    return weights


def solve(system):
    for i, pivot in enumerate(system):
        pivot[:] = [value / pivot[i] for value in pivot]
        for row in system:
            if row is not pivot:
                row[:] = [a - row[i] * b for a, b in zip(row, pivot, strict=True)]
    return [row[-1] for row in system]


def cross_validated(rows, cases, used):
    results = []
    for seed in range(REPEATS):
        order = random.Random(seed).sample(range(len(rows)), len(rows))
        guesses = [False] * len(rows)
        for fold in range(FOLDS):
            held = set(order[fold::FOLDS])
            weights = fit([row for i, row in enumerate(rows) if i not in held], used)
            for i in held:
                measures = rows[i][0]
                guesses[i] = measures is not None and all(score(weights, m) > 0 for m in measures)
        results.append(statistics.mean(rates(guesses, cases)))
    return statistics.mean(results)


def report_accuracy(name, cases, shipped):
    results = [explain(case["statement"], case["references"]) for case in cases]
    found, caught = rates(map(is_supported, results), cases)
    rows = [(measures_of(case), case["supported"]) for case in cases]
    used = [i for i, weight in enumerate(shipped) if weight]
    print(f"{name}: {len(cases)} statements")
    print(f"  balanced accuracy {(found + caught) / 2:.1%}", end=", ")
    print(f"cross-validated {cross_validated(rows, cases, used):.1%}")
    print(f"  supported but flagged {1 - found:.1%}, unsupported but passed {1 - caught:.1%}")
    print("  fitted:", wording.Measures(*(round(weight, 2) for weight in fit(rows, used))))
    marked = [(c, r) for c, r in zip(cases, results, strict=True) if c.get("supporting")]
    for label, some in ("all", marked), ("supported", [m for m in marked if m[0]["supported"]]):
        if some:
            right = statistics.mean(first_source(r) in c["supporting"] for c, r in some)
            print(f"  right first source, of {label} {len(some)} with evidence: {right:.1%}")
    passed = [c for c, r in zip(cases, results, strict=True) if c["supported"] and is_supported(r)]
    for label, change in ("a figure changed", with_other_figure), ("negated", negated):
        changed = [(text, c) for c in passed if (text := change(c["statement"])) != c["statement"]]
        flagged = statistics.mean(not is_supported(explain(t, c["references"])) for t, c in changed)
        print(f"  flagged once {label}, of {len(changed)}: {flagged:.1%}")


def first_source(sentences):
    return next((s.sources[0].index for s in sentences if s.sources), None)


def with_other_figure(text):
    return re.sub(r"\d{2,}", lambda number: str(int(number[0]) + 3), text, count=1)


def negated(text):
    text, count = re.subn(r"\b(is|was|are|were|has|had) (?!not)", r"\1 not ", text, count=1)
    verb = r"(?<![不没但于别还可就总或而要其的])(是|可以|会(?=[导让使有出对被])|需要)"
    return text if count else re.sub(verb, r"不\1", text, count=1)


def report_conversations(events):
    turns, verdicts, seconds = defaultdict(list), Counter(), []
    for event in events:
        result, earlier = event["agent_result"], turns[event["conversation_id"]]
        turn = {"user_input": event["user_input"], "tool_calls": result.get("tool_calls")}
        started = time.perf_counter()
        sentences = explain(result.get("answer"), **turn, earlier=earlier)
        seconds.append(time.perf_counter() - started)
        verdicts.update(sentence.reason or sentence.verdict for sentence in sentences)
        earlier.append(turn)
    print(f"airline: {len(events)} turns, {dict(verdicts.most_common())}")
    print(f"  median {statistics.median(seconds) * 1000:.0f} ms, most {max(seconds) * 1000:.0f} ms")


def report_large(chinese, english):
    def grown(cases):
        text = "\n".join(reference for case in cases for reference in case["references"])
        return (text * 40).encode()[: 10 * MEGABYTE].decode(errors="ignore")

    def said(cases):
        return "\n".join(case["statement"] for case in cases[:20])

    zh, en = grown(chinese), grown(english)
    rows = [{"id": f"R{n}", "price": n % 977, "note": en[n : n + 60]} for n in range(100_000)]
    logs = {
        "one English chunk": (said(english), [en], []),
        "one Chinese chunk": (said(chinese), [zh], []),
        "5,000 chunks": (said(english), [en[i : i + 2000] for i in range(0, len(en), 2000)], []),
        "100,000 records": ("R77777 costs $594.", [], [{"name": "list", "result": rows}]),
        "the answer itself": (zh[: len(zh) // 2], [zh[: len(zh) // 2]], []),
    }
    print("10 MB logs, in seconds of processor time:")
    for name, arguments in logs.items():
        started = time.process_time()
        explain(*arguments)
        print(f"  {name}: {time.process_time() - started:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder of labelled statements")
    folder = parser.parse_args().data
    chinese, english = read(folder / "support-zh.jsonl"), read(folder / "support-en.jsonl")
    report_accuracy("Chinese", chinese, wording.CHINESE)
    report_accuracy("English", english, wording.ENGLISH)
    report_conversations(read(folder / "runs-airline.jsonl"))
    report_large(chinese, english)


if __name__ == "__main__":
    main()
