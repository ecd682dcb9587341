"""`runbreaker owner`: the operator's way back in when an Owner's token is lost. It goes by the log, not the API."""

import asyncio
from contextlib import AsyncExitStack
from pathlib import Path

import click

from runbreaker.cli.display import harmless, json_option, note, print_json
from runbreaker.cli.operator.connect import UpSettings, open_link
from runbreaker.console.auth.bootstrap import OPERATOR
from runbreaker.console.auth.credentials import new_member, new_token
from runbreaker.log.directory import Directory
from runbreaker.log.interface import LogUnavailableError
from runbreaker.log.kafka.settings import KafkaSettings
from runbreaker.log.link import Link
from runbreaker.runtime.settings import with_settings
from runbreaker.schemas.commands import AddMember, Change, RemoveMember, ResumeWebhook
from runbreaker.schemas.directory import MemberEntry
from runbreaker.schemas.errors import SetupError
from runbreaker.schemas.fields import DEFAULT_ORG


@click.command("owner")
@click.option("--org", "org_id", default=DEFAULT_ORG, show_default=True, metavar="ID", help="The organization.")
@click.option("--member", "member_id", metavar="ID", help="The Owner whose token is lost, if there are several.")
@json_option
@with_settings(place=UpSettings, kafka=KafkaSettings)
def command(place: UpSettings, kafka: KafkaSettings, org_id: str, member_id: str | None, as_json: bool) -> None:
    """Replace a lost Owner token. The old one stops working, and the new one is shown this once.

    Give --data as `up` has it, running or not; or --kafka, with a ledger running.
    """
    asyncio.run(_replace(place.data, kafka, org_id, member_id, as_json))


async def _replace(data: Path, kafka: KafkaSettings, org_id: str, member_id: str | None, as_json: bool) -> None:
    async with AsyncExitStack() as stack:
        link = await open_link(stack, data, kafka)
        lost, token = _lost_owner(link.directory, org_id, member_id), new_token()
        member = new_member(org_id, lost.name, "owner", token)
        undone = f"No token was replaced. If a member {member.id} appears later, remove it: nobody has its token."
        await _change(link, AddMember(org_id=org_id, actor=OPERATOR, member=member), undone)
        # Shown before the old one goes, so that no failure leaves the organization without a usable Owner.
        if as_json:
            print_json({"org_id": org_id, "id": member.id, "name": member.name, "token": token})
        else:
            click.echo(token)
        undone = f"The new token works, but the old one may too: remove the member {lost.id} in the console."
        for webhook in [each for each in link.directory.orgs[org_id].webhooks.values() if each.added_by == lost.id]:
            await _change(link, ResumeWebhook(org_id=org_id, actor=member.id, webhook_id=webhook.id), undone)
        await _change(link, RemoveMember(org_id=org_id, actor=OPERATOR, member_id=lost.id), undone)
        note(f"That is the new token of {lost.name}, Owner of {org_id}. The old one no longer works.")


def _lost_owner(directory: Directory, org_id: str, member_id: str | None) -> MemberEntry:
    if not directory.orgs:
        raise SetupError("There is no organization yet. Start `runbreaker up`, or a console with an owner token.")
    if org_id not in directory.orgs:
        choices = "".join(harmless(f"  {each}  {org.entry.name}") + "\n" for each, org in directory.orgs.items())
        raise SetupError(f"No organization has that id. Give --org one of:\n{choices.rstrip()}")
    owners = [each for each in directory.orgs[org_id].members.values() if each.role == "owner" and not each.removed_at]
    chosen = [each for each in owners if member_id in (None, each.id)]
    if len(chosen) != 1:
        choices = "\n".join(harmless(f"  {each.id}  {each.name}") for each in owners)
        raise SetupError(f"Say whose token is lost. Give --member one of the Owners:\n{choices}")
    return chosen[0]


async def _change(link: Link, change: Change, otherwise: str) -> None:
    try:
        done = await link.change(change)
    except LogUnavailableError:
        raise SetupError(f"The ledger did not answer; is one running? {otherwise}") from None
    if done.error:
        raise SetupError(f"{done.message} {otherwise}")
