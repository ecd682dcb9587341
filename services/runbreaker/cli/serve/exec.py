"""`runbreaker exec`, which reads its own arguments: the small distribution has it too, and has no click."""

import click

from runbreaker.exec.arguments import SUMMARY
from runbreaker.exec.main import main


class _Unparsed(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.params["words"] = args
        return []


@click.command("exec", cls=_Unparsed, help=SUMMARY)
def command(words: list[str]) -> None:
    raise SystemExit(main(words))
