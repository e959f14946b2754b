"""Work that the product does once at its start, and that each test would otherwise do again."""

import gc
from functools import cache

from flask import Flask
from jinja2 import BytecodeCache
from werkzeug.routing import Rule


class TemplateCache(BytecodeCache):
    """Keeps compiled templates in memory. Jinja checks that the source is still the same."""

    def __init__(self):
        self._compiled = {}

    def load_bytecode(self, bucket):
        bucket.bytecode_from_string(self._compiled.get(bucket.key, b""))

    def dump_bytecode(self, bucket):
        self._compiled[bucket.key] = bucket.bytecode_to_string()


def on_first_use(compile_builder):
    """Werkzeug compiles two URL builders for each route, which is most of the cost of an app."""

    def compile_later(rule, append_unknown=True):
        compiled = cache(lambda: compile_builder(rule, append_unknown))
        return lambda rule, /, *arguments, **values: compiled()(rule, *arguments, **values)

    return compile_later


def apply(patch):
    patch.setattr(Flask, "jinja_options", {"bytecode_cache": TemplateCache()})
    if hasattr(Rule, "_compile_builder"):  # it is not public
        patch.setattr(Rule, "_compile_builder", on_first_use(Rule._compile_builder))
    patch.setenv("PIP_COMPILE", "0")  # an installed package compiles only what it imports
    patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    gc.freeze()  # collections need not walk the imports and the collected tests
