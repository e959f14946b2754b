"""`check`: the findings of the runs in some files, with nothing running."""

import json
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import click

from agentaudit.cli.common import progress_bar
from agentaudit.cli.reading import file_options, read_events
from agentaudit.shared.checks.checks import finding_names
from agentaudit.shared.checks.policy_file import read_policy
from agentaudit.shared.checks.report import NO_RUNS, Report
from agentaudit.shared.errors import AuditError
from agentaudit.shared.files import FileOptions
from agentaudit.shared.policy.model import NO_POLICY
from agentaudit.shared.system.settings import Settings
from agentaudit.worker.checking import MAX_BYTES, TOO_LARGE, Checker
from agentaudit.worker.processes import tune_garbage_collector


@click.command()
@file_options
@click.option(
    "policy_path", "--policy", type=click.Path(dir_okay=False), help="A policy with your own rules."
)
@click.option(
    "--fail-on",
    multiple=True,
    metavar="NAME",
    help="Fail for this finding or rule, and not for every flagged run. Repeatable.",
)
@click.option("as_json", "--json", is_flag=True, help="Print a line of JSON for each run.")
def check(
    files: Sequence[str],
    scenario: str,
    fields: dict[str, str],
    encoding: str | None,
    policy_path: str | None,
    fail_on: tuple[str, ...],
    as_json: bool,
) -> None:
    """Show the findings of the runs in FILES (- is standard input). It stores nothing.

    It reads what `send` reads, up to 1 GiB of runs, and needs no server. Exits with 1 if a run is
    flagged, a record cannot be read, or there is no run.
    """
    policy = read_policy(policy_path) if policy_path is not None else NO_POLICY
    if not set(fail_on) <= set(names := finding_names(policy)):
        raise click.BadParameter(f"the names are {', '.join(names)}.", param_hint="--fail-on")
    if any(file.is_file() and file.stat().st_size > MAX_BYTES for file in map(Path, files)):
        raise AuditError(TOO_LARGE)
    settings, tally = Settings.load_for_client(), Counter[str]()
    with closing(Checker(settings, policy)) as checker:
        options = FileOptions(checker.context.redactor, scenario, fields, encoding)
        tune_garbage_collector()  # collections took a tenth of the time
        checker.add(read_events(files, settings, options, tally))
        with progress_bar("Checking", len(checker.sources)) as bar:
            checker.check(bar.update)
    report = checker.report
    if tally["refused"]:  # each was named on standard error
        report.refused.append(f"Records that could not be read: {tally['refused']:,}.")
    if as_json:
        _print_json(report)
    else:
        click.echo(report.describe(*fail_on).encode(sys.stdout.encoding, "backslashreplace"))
    raise SystemExit(int(not report.passes(*fail_on)))


def _print_json(report: Report) -> None:
    for run in report:
        line = json.dumps(run, ensure_ascii=False)
        click.echo((line if line.isprintable() else json.dumps(run)).encode())
    for refusal in report.refused if report else [NO_RUNS]:
        click.echo(refusal, err=True)
