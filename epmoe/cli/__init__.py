"""The `epmoe` command."""

import argparse
from collections.abc import Sequence

from epmoe.cli import run
from epmoe.cli.ranks import launch, positive


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="epmoe", description="Expert-parallel MoE inference.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    command = commands.add_parser("run", help=run.SUMMARY, description=run.SUMMARY)
    run.add_arguments(command)
    command.add_argument(
        "--ranks", type=positive, help="start this many ranks; not needed under torchrun"
    )
    command.add_argument(
        "--device", choices=("cuda", "cpu"), help="default: cuda if there is a GPU"
    )
    command.set_defaults(command=run.run)
    options = parser.parse_args(arguments)
    return launch(options.command, options)
