"""The `runbreaker` command of the small distribution."""

import sys
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec

from runbreaker.exec import main as exec_main
from runbreaker.exec import say


def main() -> None:
    if find_spec("runbreaker.cli"):  # both are installed, and this one wrote the script last
        import_module("runbreaker.cli.main").main()
    match sys.argv[1:]:
        case ["exec", *words]:
            sys.exit(exec_main.main(words))
        case [] | ["-h" | "--help"]:
            sys.exit(exec_main.main(["--help"]))
        case ["--version"]:
            print(f"runbreaker-client, version {version('runbreaker-client')}")
        case _:
            say("runbreaker-client has only `runbreaker exec`. Install runbreaker in full for the other commands.")
            sys.exit(2)
