"""`evidence` and `access`: what happened to someone, and who has looked at it."""

from pathlib import Path

import click
import sqlalchemy as sa

from agentaudit.cli.common import (
    one_subject,
    open_output,
    operator_name,
    read_snapshot,
    subject_options,
)
from agentaudit.shared.access.record import Access
from agentaudit.shared.access.scope import EVERYTHING
from agentaudit.shared.errors import AuditError
from agentaudit.shared.ledger.checkpoint import TrustedKeys
from agentaudit.shared.queue.payloads import AccessPayload, EvidencePayload
from agentaudit.shared.store.conversations import logs_of
from agentaudit.shared.store.database import snapshot, write_transaction
from agentaudit.shared.store.evidence import EvidenceWriter
from agentaudit.shared.store.records import Look, accesses_to, changed_access_records
from agentaudit.shared.store.tables import logs
from agentaudit.shared.system.settings import Settings
from agentaudit.shared.values import jsontext
from agentaudit.shared.values.jsontext import Json
from agentaudit.shared.values.text import printable
from agentaudit.worker.context import open_context
from agentaudit.worker.records import write_accesses, write_evidence

MAX_IDS_PRINTED = 20


@click.command()
@subject_options
@click.option(
    "--output",
    "-o",
    required=True,
    type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
    metavar="FILE",
    help="The zip file to write, or - for standard output.",
)
@click.option("--yes", is_flag=True, help="Replace FILE without asking.")
@click.option("--no-verify", is_flag=True, help="Do not verify the whole ledger. The file says so.")
def evidence(
    conversation: str | None, user: str | None, output: Path, yes: bool, no_verify: bool
) -> None:
    """Write one zip file of logs, notes, proofs and a transcript, which `check-proof` checks."""
    subject, given = one_subject(user, conversation)
    if str(output) != "-" and output.is_file() and not yes:  # it may be all that is left of a run
        click.confirm(f"{output} exists already. Replace it?", abort=True, err=True)
    with open_context() as context, open_output(output) as file:
        keys = TrustedKeys.read(context.settings.public_key_path)
        name = context.redactor.identifier(operator_name())
        with EvidenceWriter(file, keys, max_leaves=0 if no_verify else None) as writer:
            with snapshot(context.engine) as connection:
                ids = {f"{subject}_id": given}
                writer.collect(connection, EVERYTHING, ids, name)
            with write_transaction(context.engine) as connection:
                write_evidence(connection, context, [EvidencePayload(writer.digest)])
                seen = Access.now(name, "command", "evidence", writer.log_ids)
                write_accesses(connection, context, [AccessPayload(seen)])
                writer.finish(connection)
    click.echo(f"Logs in {output}: {len(writer.log_ids)}.", err=True)
    for line in writer.gaps:
        click.echo(line, err=True)


@click.command()
@subject_options
@click.option("--id", "log_id", type=int, metavar="N", help="One log, even an erased one.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON array.")
def access(user: str | None, conversation: str | None, log_id: int | None, as_json: bool) -> None:
    """List who was shown these logs, and when."""
    if [user, conversation, log_id].count(None) != 2:
        raise click.UsageError("Give one of --user, --conversation and --id.")
    settings = Settings.load()
    with read_snapshot(settings) as connection:
        log_ids = [log_id] if log_id is not None else []
        if not log_ids:
            subject, given = one_subject(user, conversation)
            owned = sa.select(logs.c.id).where(logs_of(connection, f"{subject}_id", given))
            log_ids = list(connection.scalars(owned))
        if not log_ids:
            raise AuditError("No log has this id. For a log that was erased, use --id.")
        found = accesses_to(connection, log_ids)
        keys = TrustedKeys.read_or_empty(settings.public_key_path)
        changed = changed_access_records(connection, keys, found)
    if as_json:
        click.echo(
            jsontext.dump([_as_json(one, one.record_id in changed) for one in found], indent=2)
        )
    else:
        for look in found:
            click.echo(_as_line(look, look.record_id in changed))
    if changed:
        raise AuditError(
            f"Access records that were edited or deleted: {len(changed)}."
            " So this list may be wrong or incomplete. Run `agentaudit verify`."
        )
    if not (found or as_json):
        click.echo("No access to these logs is on record.")


def _as_json(look: Look, is_changed: bool) -> dict[str, Json]:
    fields = look.access.model_dump(exclude={"access_id", "extent"}, exclude_none=True)
    marks = {"possibly": look.access.extent is not None, "changed": is_changed}
    return fields | {"logs": look.log_ids} | {name: True for name, is_so in marks.items() if is_so}


def _as_line(look: Look, is_changed: bool) -> str:
    each, shown = look.access, look.log_ids
    ids = "logs " + ", ".join(map(str, shown[:MAX_IDS_PRINTED]))
    if len(shown) > MAX_IDS_PRINTED:
        ids += f" and {len(shown) - MAX_IDS_PRINTED} more"
    if each.extent:
        ids = f"of many logs, possibly {ids}"
    who = printable(each.by) or "(local user)"
    if each.account:
        who += printable(f" ({each.account.get('sub')} at {each.account.get('issuer')})")
    if each.claimed_by is not None:
        who = f"(unconfirmed, claims to be {printable(each.claimed_by) or 'the local user'})"
    line = f"{each.at:%Y-%m-%dT%H:%M:%SZ}  {who}  {each.via} {each.action}  {ids}"
    return f"{line}  CHANGED after it was stored" if is_changed else line
