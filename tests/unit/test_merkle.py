"""The tree against Certificate Transparency's vectors for RFC 6962, which RFC 9162 hashes alike.

They are published in github.com/transparency-dev/merkle, testonly/constants.go.
"""

from datetime import datetime
from hashlib import sha256

import pytest

from agentaudit.shared.ledger.leaf import SEALED_FIELDS, log_hash
from agentaudit.shared.ledger.merkle import Frontier, leaf_hash, root_from_path, siblings
from agentaudit.shared.store.tables import logs

INPUTS = [
    "",
    "00",
    "10",
    "2021",
    "3031",
    "40414243",
    "5051525354555657",
    bytes(range(96, 112)).hex(),
]
LEAVES = [leaf_hash(bytes.fromhex(text)) for text in INPUTS]
ROOTS = [
    "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855",
    "6e340b9cffb37a989ca544e6bb780a2c78901d3fb33738768511a30617afa01d",
    "fac54203e7cc696cf0dfcb42c92a1d9dbaf70ad9e621f4bd8d98662f00e3c125",
    "aeb6bcfe274b70a14fb067a5e5578264db0fa9b51af5e0ba159158f329e06e77",
    "d37ee418976dd95753c1c73862b9398fa2a2cf9b4ff0fdfe8b30cd95209614b7",
    "4e3bbb1f7b478dcfe71fb631631519a3bca12c9aefca1612bfce4c13a86264d4",
    "76e67dadbcdf1e10e1b74ddc608abd2f98dfb16fbce75277b5232a127f2087ef",
    "ddb89be403809e325750d3d263cd78929c2942b7942a34b77e122c9594a74c8c",
    "5dc9da79a70659a9ad559cb701ded9a2ab9d823aad2f4960cfe370eff4604328",
]
PATHS_OF_EIGHT = {
    0: [
        "96a296d224f285c67bee93c30f8a309157f0daa35dc5b87e410b78630a09cfc7",
        "5f083f0a1a33ca076a95279832580db3e0ef4584bdff1f54c8a360f50de3031e",
        "6b47aaf29ee3c2af9af889bc1fb9254dabd31177f16232dd6aab035ca39bf6e4",
    ],
    5: [
        "bc1a0643b12e4d2d7c77918f44e0f4f79a838b6cf9ec5b5c283e1f4d88599e6b",
        "ca854ea128ed050b41b35ffc1b87b8eb2bde461e9e3b5596ece6b9d5975a0ae0",
        "d37ee418976dd95753c1c73862b9398fa2a2cf9b4ff0fdfe8b30cd95209614b7",
    ],
}


def root(leaves):
    tree = Frontier()
    for leaf in leaves:
        tree.append(leaf)
    return tree.root()


def path(index, size):
    return [root(LEAVES[start:end]) for start, end in siblings(index, size)]


@pytest.mark.parametrize("size", range(9))
def test_roots_are_the_published_ones(size):
    assert root(LEAVES[:size]).hex() == ROOTS[size]


@pytest.mark.parametrize("index", PATHS_OF_EIGHT)
def test_paths_are_the_published_ones(index):
    assert [node.hex() for node in path(index, 8)] == PATHS_OF_EIGHT[index]


@pytest.mark.parametrize("size", range(1, 9))
def test_a_path_leads_to_the_root_only_from_its_own_place(size):
    for index in range(size):
        ends = [root_from_path(LEAVES[index], i, size, path(index, size)) for i in range(-1, 10)]
        assert [i - 1 for i, end in enumerate(ends) if end and end.hex() == ROOTS[size]] == [index]


def test_every_column_is_sealed():
    # The hash only leads to a shared text, which is sealed as `instructions`.
    assert sorted([*SEALED_FIELDS, "instructions_hash"]) == sorted(logs.c.keys())


def test_the_canonical_form_is_the_documented_one():
    row = dict.fromkeys(SEALED_FIELDS, "") | {
        "salt": "ab",
        "id": 7,
        "position": 12,
        "event_id": "你好",
        "created_at": datetime.fromisoformat("2026-01-01T08:00:00+08:00"),
        "stored_at": datetime.fromisoformat("0001-01-01T00:00:00.5Z"),
        "latency_ms": None,
    }
    text = (
        "\0agentaudit log 1\n2:ab,1:7,2:12,6:你好,26:2026-01-01 00:00:00.000000,"
        "26:0001-01-01 00:00:00.500000," + "0:," * 6 + "-," + "0:," * 10
    )
    assert log_hash(row | {"instructions": None, "steps": None}) == sha256(text.encode()).digest()
    text = text.replace("log 1", "log 2") + "3:Hi.,2:[],"
    assert log_hash(row | {"instructions": "Hi.", "steps": "[]"}) == sha256(text.encode()).digest()
