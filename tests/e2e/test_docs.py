"""The docs name everything that exists, link to nothing that does not, and their code runs."""

import re
import subprocess
import sys
from pathlib import Path
from urllib.request import urlopen

import click
import pytest

import agentaudit
from agentaudit.api.app import create_app
from agentaudit.cli import main
from agentaudit.shared.checks.policy_file import check_policy
from agentaudit.shared.system.settings import Settings, variable_name
from agentaudit.testing import capture
from tests.policies import rule
from tests.servers import eventually

pytestmark = pytest.mark.quick

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("README*.md"), *sorted((ROOT / "docs").glob("*.md"))]


def text_of(name):
    return (ROOT / name).read_text(encoding="utf-8")


def commands(group=main, words=()):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            yield from commands(command, (*words, name))
        else:
            yield " ".join((*words, name)), command


def test_the_reference_has_exactly_our_settings():
    listed = re.findall(r"^\| `(AUDIT_\w+)`", text_of("docs/reference.md"), re.MULTILINE)
    assert sorted(listed) == sorted(map(variable_name, Settings.model_fields))


@pytest.mark.parametrize(("name", "command"), [*commands()], ids=[name for name, _ in commands()])
def test_the_reference_has_each_command_and_option(name, command):
    [row] = re.findall(rf"^\| `{name}[ `].*", text_of("docs/reference.md"), re.MULTILINE)
    options = [p.opts for p in command.params if isinstance(p, click.Option)]
    assert [names for names in options if not any(name in row for name in names)] == []


def test_every_route_is_in_the_docs():
    def shape(text):
        return re.sub(r"<[^<>\n]*>", "<>", text)

    text = shape(text_of("docs/reference.md") + text_of("docs/http.md"))
    rules = [shape(rule.rule) for rule in create_app().url_map.iter_rules()]
    assert [rule for rule in rules if not re.search(rf"[ `]{re.escape(rule)}`", text)] == []


def test_every_public_name_is_in_the_docs():
    assert [name for name in agentaudit.__all__ if name not in text_of("docs/client.md")] == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("name", ["README.md", "README.zh-CN.md"])
def test_the_readme_lists_every_page(name):
    assert [
        p.name for p in PAGES if p.parent != ROOT and f"docs/{p.name}" not in text_of(name)
    ] == []


@pytest.mark.slow
def test_the_python_examples_run(stack, tmp_path):
    for number, name in enumerate(["README.md", "README.zh-CN.md", "docs/client.md"], start=1):
        program = "\n".join(re.findall(r"```python\n(.*?)```", text_of(name), re.DOTALL))
        printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
        assert printed.strip().rstrip("/").rpartition("/")[2] == str(number), "its log's id"


@pytest.mark.parametrize("name", ["README.md", "README.zh-CN.md"])
def test_the_readmes_run_breaks_its_rule(name):
    blocks = dict(re.findall(r"```(python|toml)\n(.*?)```", text_of(name), re.DOTALL))
    with capture() as events:
        exec(blocks["python"], {})

    [run] = agentaudit.check(events, blocks["toml"])
    assert {one["name"] for one in run["findings"]} == {"refund_above_price", "unsourced_figure"}


@pytest.mark.slow
def test_the_policy_page_leads_to_a_broken_rule(stack, tmp_path):
    [script] = re.findall(r"```sh\n(.*?)```", text_of("docs/policy.md"), re.DOTALL)
    command = f'agentaudit() {{ "{sys.executable}" -m agentaudit "$@"; }}\n{script}'
    subprocess.run(["bash", "-ec", command], cwd=tmp_path, check=True)

    def page(path):
        with urlopen(stack.url + path) as reply:
            return reply.read().decode()

    eventually(lambda: 'data-figure="broken">1<' in page("/audit/policy"))
    assert "<b>490</b>" in page("/audit/1/")


def test_the_example_expressions_are_accepted():
    table = text_of("docs/policy.md").partition("| To find |")[2].partition("\n\n")[0]
    examples = re.findall(r"\| `(.{10,})` \|$", table.replace("\\|", "|"), re.MULTILINE)
    rules = "".join(rule(when, f"r{number}") for number, when in enumerate(examples))
    assert len(check_policy(rules, "policy.md").rules) == 5
