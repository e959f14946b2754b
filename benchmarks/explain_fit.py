"""Fits the weights of source tracing. `explain.py` calls it, and needs SciPy for it."""

from collections import Counter, defaultdict

import numpy as np
from scipy import optimize, sparse, special

KINDS = ("prose", "alone", "mixed", "fields", "chinese")
SIGNED = ("bias", "length")  # every other measure can only raise the risk
NOT_FOR_CHINESE = ("beside_missing", "answer_missing")  # its data has no answers
MIN_SOURCES = 3  # in which a word must be missing, to get a weight of its own
RIDGE, WORD_RIDGE, SHARING = 0.1, 4.0, 2.0
FLAG = 0.25
# People marked a tenth even of the sentences that copy fields exactly, so doubt starts above that.
LOOSE = {"prose": 0.064, "alone": 0.064, "mixed": 0.064, "fields": 0.13, "chinese": 0.064}


def fit(rows):
    """Return a logistic model. The English kinds are pulled towards their common mean."""
    rows = [row for row in rows if row.found.kind and row.weight]
    sources = defaultdict(set)
    for row in rows:
        # Words of the one domain that is all fields would hide what carries over to another.
        for word in row.found.words if row.found.kind != "fields" else ():
            sources[word].add(row.source)
    words = sorted(word for word in sources if len(sources[word]) >= MIN_SOURCES)
    names = sorted({name for row in rows for name in row.found.features})
    columns = [(kind, name) for kind in KINDS for name in names] + [("words", w) for w in words]
    matrix = _matrix(rows, {column: place for place, column in enumerate(columns)})
    wrong = np.array([row.wrong for row in rows])
    weight = np.array([row.weight for row in rows])
    ridge = np.array([WORD_RIDGE if kind == "words" else RIDGE for kind, _ in columns])
    shared = (len(KINDS) - 1) * len(names)

    def loss(weights):
        scores = matrix @ weights
        table = weights[:shared].reshape(-1, len(names))
        spread = (table - table.mean(axis=0)).ravel()
        value = weight @ (np.logaddexp(0, scores) - wrong * scores)
        value += (ridge @ weights**2 + SHARING * spread @ spread) / 2
        slope = matrix.T @ (weight * (special.expit(scores) - wrong)) + ridge * weights
        slope[:shared] += SHARING * spread
        return value, slope

    bounds = [_bounds(*column) for column in columns]
    best = optimize.minimize(
        loss, np.zeros(len(columns)), jac=True, bounds=bounds, method="L-BFGS-B"
    )
    model = {"flag": FLAG, "loose": LOOSE} | {kind: {} for kind in (*KINDS, "words")}
    conflicts = [row.wrong for row in rows if row.found.against and row.weight == 1]
    model["conflict"] = round(float(np.mean(conflicts)), 2)  # the least risk of a conflict
    for (kind, name), value in zip(columns, best.x, strict=True):
        if abs(value) >= (0.1 if kind == "words" else 0.005):
            model[kind][name] = round(float(value), 2)
    return model


def _bounds(kind, name):
    if kind == "chinese" and name in NOT_FOR_CHINESE:
        return 0, 0
    return (None if kind == "words" or name in SIGNED else 0), None


def _matrix(rows, places):
    cells = {}
    for number, row in enumerate(rows):
        values = {(row.found.kind, name): value for name, value in row.found.features.items()}
        values |= Counter(("words", word) for word in row.found.words)
        cells |= {(number, places[key]): float(v) for key, v in values.items() if key in places}
    return sparse.csr_array(
        (list(cells.values()), tuple(zip(*cells, strict=True))), (len(rows), len(places))
    )


def as_toml(model):
    lines = [
        "# Written by `python benchmarks/explain.py DATA_FOLDER --fit`. See docs/explain.md.",
        "# `words` holds what a stem adds to the score when it is in no source.",
        f"flag = {model['flag']}",
        f"conflict = {model['conflict']}",
    ]
    for kind in ("loose", *KINDS, "words"):
        lines += ["", f"[{kind}]", *(f'"{name}" = {value}' for name, value in model[kind].items())]
    return "\n".join(lines) + "\n"
