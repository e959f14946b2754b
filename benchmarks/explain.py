"""Measures source tracing on labelled answers, and refits its weights.

    python benchmarks/explain.py DATA_FOLDER [--fit] [--only accuracy|speed]

The folder holds answers-en.jsonl, support-zh.jsonl, support-en.jsonl, runs-rag-zh.jsonl and
runs-airline.jsonl, whose origins are in docs/explain.md. `--fit` writes
shared/explain/weights.toml. Accuracy is always measured on sources that were left out of the fit.
It needs SciPy, and git for the first release.
"""

import argparse
import json
import random
import re
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from unittest import mock

from explain_fit import as_toml, fit

from agentaudit.shared.explain import engine, explain, scoring, verdicts

ROOT = Path(__file__).parents[1]
RELEASE = "c4b2c75"
FOLDS = 5
MEGABYTE = 1_000_000
RAGTRUTH = ("qa", "summary", "data2txt")
# Half or more of the single statements are wrong. They are weighted so that this share is, about
# as in real answers on prose.
WRONG_SHARE = 0.05
STATEMENT_WEIGHT = 3


@dataclass
class Row:
    """One sentence. `result` is its verdict under weights that were fitted without its source."""

    set: str
    source: tuple[str, int]
    answer: int
    found: verdicts.Assessment
    wrong: bool
    weight: float = 1
    result: object = None


def read(path):
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def assessed(answer, run):
    """Return each sentence with the assessment from which it was decided."""
    with mock.patch.object(engine, "decide", wraps=verdicts.decide) as decide:
        given = (run.get(name, ()) for name in ("references", "tool_calls"))
        sentences = explain(answer, *given, run.get("user_input", ""))
    return zip(sentences, (call.args[0] for call in decide.call_args_list), strict=False)


def labelled_rows(folder):
    rows = []
    for number, source in enumerate(read(folder / "answers-en.jsonl")):
        for place, answer in enumerate(source["answers"]):
            for one, found in assessed(answer["answer"], source):
                wrong = any(start < one.end and end > one.start for start, end in answer["wrong"])
                rows.append(Row(source["set"], (source["set"], number), place, found, wrong))
    for name in ("support-zh", "support-en"):
        cases = read(folder / f"{name}.jsonl")
        good = sum(case["supported"] for case in cases)
        rare = good / (len(cases) - good) * WRONG_SHARE / (1 - WRONG_SHARE)
        for number, case in enumerate(cases):
            weight = STATEMENT_WEIGHT * (1 if case["supported"] else rare)
            for _, found in assessed(case["statement"], case):
                rows.append(Row(name, (name, number), 0, found, not case["supported"], weight))
    return rows


def cross_validate(rows):
    for fold in range(FOLDS):
        model = fit([row for row in rows if row.source[1] % FOLDS != fold])
        for row in rows:
            if row.source[1] % FOLDS == fold:
                row.result = verdicts.decide(row.found, model)


def is_flagged(sentence):
    return sentence.verdict == "unsupported"


def is_doubted(sentence):
    return is_flagged(sentence) or sentence.match == "loose"


def scores(pairs):
    """Describe (flagged, wrong) pairs."""
    count = Counter(pairs)
    right, false, missed = count[True, True], count[True, False], count[False, True]
    return (
        f"flags right {right / max(right + false, 1):.1%},"
        f" wrong caught {right / (right + missed):.1%},"
        f" good flagged {false / (false + count[False, False]):.1%},"
        f" F1 {2 * right / (2 * right + false + missed):.3f}"
    )


def report_sentences(name, rows):
    missed = statistics.mean(not is_doubted(row.result) for row in rows if row.wrong)
    doubted = statistics.mean(is_doubted(row.result) for row in rows if not row.wrong)
    answers = defaultdict(list)
    for row in rows:
        answers[row.source, row.answer].append(row)
    whole = [
        (any(is_flagged(row.result) for row in own), any(row.wrong for row in own))
        for own in answers.values()
    ]
    print(f"{name}: {len(rows)} sentences, {statistics.mean(row.wrong for row in rows):.1%} wrong")
    print("  sentences:", scores((is_flagged(row.result), row.wrong) for row in rows))
    print(f"  wrong, neither flagged nor loose {missed:.1%}; good, but either {doubted:.1%}")
    print(f"  {len(whole)} whole answers:", scores(whole))


def report_calibration(rows):
    print("  risk, and the share that people marked:")
    for low, high in (0, 0.03), (0.03, 0.07), (0.07, 0.15), (0.15, 0.27), (0.27, 0.6), (0.6, 1.01):
        some = [row for row in rows if low <= row.result.risk < high]
        risk = statistics.mean(row.result.risk for row in some)
        print(f"    {len(some):5} at {risk:.2f}: {statistics.mean(r.wrong for r in some):.2f}")


def report_statements(name, rows):
    statements = defaultdict(list)
    for row in rows:
        statements[row.source, row.wrong].append(row.result)
    passed = {False: [], True: []}
    for (_, wrong), sentences in statements.items():
        is_supported = any(one.verdict == "supported" for one in sentences)
        passed[wrong].append(is_supported and not any(map(is_doubted, sentences)))
    good, bad = (statistics.mean(passed[wrong]) for wrong in (False, True))
    print(f"{name}: {len(statements)} statements, balanced accuracy {(good + 1 - bad) / 2:.1%}")
    print(f"  supported but doubted {1 - good:.1%}, unsupported but passed {bad:.1%}")


def report_first_sources(cases):
    right = []
    for case in (case for case in cases if case["supported"]):
        sentences = explain(case["statement"], case["references"])
        first = next((source.index for one in sentences for source in one.sources), None)
        right.append(first in case["supporting"])
    print(f"support-en: the first source is right for {statistics.mean(right):.1%} of {len(right)}")


def chinese_rows(folder):
    """Return the one labelled statement of each whole answer, as judged inside that answer."""
    rows = []
    runs, cases = (read(folder / f"{name}.jsonl") for name in ("runs-rag-zh", "support-zh"))
    for number, (run, case) in enumerate(zip(runs, cases, strict=True)):
        answer = run["agent_result"]["answer"]
        start = answer.find(case["statement"])
        for one, found in assessed(answer, case | {"user_input": run["user_input"]}):
            if start >= 0 and one.start < start + len(case["statement"]) and one.end > start:
                wrong = not case["supported"]
                rows.append(Row("answers-zh", ("answers-zh", number), 0, found, wrong, weight=0))
    return rows


def report_accuracy(rows):
    cross_validate(rows)
    ragtruth = [row for row in rows if row.set in RAGTRUTH]
    report_sentences("RAGTruth", ragtruth)
    report_calibration(ragtruth)
    for name in (*RAGTRUTH, "gsmarena", "answers-zh"):
        report_sentences(name, [row for row in rows if row.set == name])
    for name in ("support-zh", "support-en"):
        report_statements(name, [row for row in rows if row.set == name])
    model = fit([row for row in rows if row.set != "gsmarena"])
    held_out = [row for row in rows if row.set == "gsmarena"]
    for row in held_out:
        row.result = verdicts.decide(row.found, model)
    report_sentences("gsmarena, with the whole domain left out", held_out)


def report_conversations(events):
    """Count the flags on real turns, none of which is used for fitting, and change a price."""
    turns, flagged, whys, caught, seconds = defaultdict(list), 0, Counter(), [], []
    chance = random.Random(0)
    for event in events:
        result, earlier = event["agent_result"], turns[event["conversation_id"]]
        answer = result.get("answer") or ""
        turn = {"user_input": event["user_input"], "tool_calls": result.get("tool_calls")}
        sources = turn | {"earlier": earlier, "instructions": result["instructions"]}
        started = time.process_time()
        sentences = explain(answer, **sources)
        seconds.append(time.process_time() - started)
        flagged += any(map(is_flagged, sentences))
        whys.update(sentence.why for sentence in sentences if sentence.why)
        prices = [
            price
            for one in sentences
            for price in re.compile(r"(?<=\$)\d+(?![\d,])").finditer(answer, one.start, one.end)
            if one.verdict == "supported"
        ]
        if prices:
            price = chance.choice(prices)
            other = int(price[0]) + chance.randint(1, 40)
            changed = explain(f"{answer[: price.start()]}{other}{answer[price.end() :]}", **sources)
            caught.append(any(is_flagged(s) and s.start <= price.start() < s.end for s in changed))
        earlier.append(turn | {"answer": answer})
    print(f"airline: {len(events)} runs, {flagged / len(events):.1%} flagged; {dict(whys)}")
    print(f"  flagged once a price is changed, of {len(caught)}: {statistics.mean(caught):.1%}")
    median, most = statistics.median(seconds) * 1000, max(seconds) * 1000
    print(f"  CPU: median {median:.0f} ms, most {most:.0f} ms")


# It explains one source for each line that it is sent, and answers with the CPU time taken.
TIMER = """
import json, sys, time
from agentaudit import explain
for line in sys.stdin:
    run = json.loads(line)
    sources = run.get("references", ()), run.get("tool_calls", ()), run["user_input"]
    seconds = []
    for answer in run["answers"]:
        started = time.process_time()
        explain(answer["answer"], *sources)
        seconds.append(time.process_time() - started)
    print(json.dumps(seconds), flush=True)
"""


def report_speed(sources):
    """Time this code and the release by turns, so that both meet the same load."""
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True, check=True)
    with (
        tempfile.TemporaryDirectory() as folder,
        tarfile.open(fileobj=BytesIO(archive.stdout)) as tar,
    ):
        tar.extractall(folder, filter="data")
        package = Path(folder, "src", "agentaudit")
        for room in ("api", "shared"):
            Path(folder, room).rename(package / room)
        # The release is found first if no other `agentaudit` is installed by an import hook.
        prefix = (
            f"import sys; sys.path.insert(0, {str(package.parent)!r})\n"
            "sys.meta_path[:] = [f for f in sys.meta_path if 'importlib' in f.__module__]\n"
        )
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with (
            subprocess.Popen([sys.executable, "-c", TIMER], **pipes) as today,
            subprocess.Popen([sys.executable, "-c", prefix + TIMER], **pipes) as release,
        ):
            times = {today: [], release: []}
            for source in sources:
                for process, seconds in times.items():
                    print(json.dumps(source), file=process.stdin, flush=True)
                    seconds.append(json.loads(process.stdout.readline()))
    for name, part in ("every answer", slice(None)), ("the first for each source", slice(1)):
        now, then = (statistics.mean(s for run in t[1:] for s in run[part]) for t in times.values())
        print(
            f"CPU, {name}: {now * 1000:.1f} ms, the release {then * 1000:.1f} ms: {now / then:.2f}"
        )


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
    parser.add_argument("data", type=Path, help="the folder of labelled data")
    parser.add_argument("--fit", action="store_true", help="write the weights fitted on all of it")
    parser.add_argument("--only", choices=("accuracy", "speed"))
    options = parser.parse_args()
    folder = options.data
    if options.only != "speed":
        rows = labelled_rows(folder) + chinese_rows(folder)
        if options.fit:
            scoring.MODEL = fit(rows)
            (ROOT / "shared/explain/weights.toml").write_text(as_toml(scoring.MODEL), "utf-8")
        report_accuracy(rows)
        report_first_sources(read(folder / "support-en.jsonl"))
        report_conversations(read(folder / "runs-airline.jsonl"))
    if options.only != "accuracy":
        report_speed([one for one in read(folder / "answers-en.jsonl") if one["set"] in RAGTRUTH])
        report_large(read(folder / "support-zh.jsonl"), read(folder / "support-en.jsonl"))


if __name__ == "__main__":
    main()
