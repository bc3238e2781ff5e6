"""The `epmoe` command."""

import argparse
from collections.abc import Sequence
from importlib import metadata

from epmoe.cli import bench, doctor, generate, run
from epmoe.cli.ranks import launch, positive

# Each has a SUMMARY, add_arguments(parser) and run(options, device).
COMMANDS = {"run": run, "generate": generate, "bench": bench, "doctor": doctor}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="epmoe", description="Expert-parallel MoE inference.")
    parser.add_argument("--version", action="version", version=f"epmoe {_version()}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.SUMMARY, description=module.SUMMARY)
        module.add_arguments(command)
        if command.get_default("ranks") is None:  # a command may fix their number
            command.add_argument(
                "--ranks", type=positive, help="start this many ranks; not needed under torchrun"
            )
        command.add_argument(
            "--device", choices=("cuda", "cpu"), help="default: cuda if there is a GPU"
        )
        command.set_defaults(command=module.run)
    options = parser.parse_args(arguments)
    return launch(options.command, options)


def _version() -> str:
    try:
        return metadata.version("epmoe")
    except metadata.PackageNotFoundError:  # `python -m epmoe` in a checkout
        return "(not installed)"
