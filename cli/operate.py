"""The commands of whoever runs the service."""

import click

COMMANDS: tuple[click.Command, ...] = ()
