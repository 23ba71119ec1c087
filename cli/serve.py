"""The commands that run the services."""

from pathlib import Path
from typing import Any

import click

from cli.options import FOLDER, device_option, store_options


@click.command(epilog="Example: couchside serve --send-to TPS@planning.example:104")
@store_options
@click.option("--dicom-port", type=int, help="[default: 11112]")
@click.option("--http-port", type=int, help="[default: 8080]")
@click.option("--send-to", metavar="AET@HOST:PORT", help="Where results that pass are sent.")
@click.option("--shadow", is_flag=True, default=None, help="Compute, and send nothing.")
@click.option("--broker-url", metavar="URL", help="redis://...  [default: files in the data folder]")
@device_option
def serve(**overrides: Any) -> None:
    """Run the DICOM listener, the workers and the review page.

    Options override COUCHSIDE_* environment variables, which override the file that `init` writes.
    """
    from cli import supervisor
    from couchside.settings import load_settings

    supervisor.serve(load_settings(**overrides))


@click.command()
@click.option(
    "--out",
    type=FOLDER,
    default="couchside-demo",
    show_default=True,
    help="The folder for the picture, the RTSTRUCTs and the demo's data.",
)
@click.option("--reopen", is_flag=True, help="Open the review page on the last demo's cases.")
def demo(out: Path, reopen: bool) -> None:
    """Send a phantom's plan, a good CBCT and a bad one through the real services, and review the bad one."""
    from cli.demo import reopen_demo, run_demo

    (reopen_demo if reopen else run_demo)(out)


COMMANDS = (serve, demo)
