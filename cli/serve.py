"""The commands that run the services."""

from pathlib import Path
from typing import Any

import click

from cli.options import FOLDER, device_option, examples, store_options

SERVICES = {
    "listener": "listener",
    "reconciler": "reconciler",
    "compute-worker": "compute",
    "export-worker": "export",
    "review": "web",
}
"""Each subcommand's `db.heartbeats.Service`, which is too slow to import for `--help`."""


@click.command(epilog=examples("couchside serve --send-to TPS@planning.example:104"))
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


@click.command(epilog=examples("couchside demo"))
@click.option(
    "--out",
    type=FOLDER,
    default="couchside-demo",
    show_default=True,
    help="The folder for the picture, the RTSTRUCTs and the demo's data.",
)
@click.option("--reopen", is_flag=True, help="Open the review page on the last demo's cases.")
def demo(out: Path, reopen: bool) -> None:
    """Try the real services on a phantom.

    It sends a plan, a good CBCT and a bad one, and ends on the bad one's review page.
    """
    from cli.demo import reopen_demo, run_demo

    (reopen_demo if reopen else run_demo)(out)


@click.command(epilog=examples("couchside migrate"))
@store_options
def migrate(**overrides: Any) -> None:
    """Make the tables, or bring them up to date. `serve` does this by itself."""
    from cli import service
    from couchside.settings import load_settings

    service.migrate(load_settings(**overrides))


def _service_command(name: str, purpose: str) -> click.Command:
    @click.command(
        name,
        help=f"{purpose}\n\nOne of the services that `serve` runs. Run `migrate` first.",
        epilog=examples(f"couchside {name} --config /etc/couchside/couchside.toml"),
    )
    @store_options
    @click.option("--supervised", is_flag=True, hidden=True)
    def command(supervised: bool, **overrides: Any) -> None:
        from cli import service
        from couchside.settings import load_settings
        from db.heartbeats import Service

        service.run(Service(SERVICES[name]), load_settings(**overrides), supervised)

    return command


@click.command(epilog=examples("couchside health compute-worker"))
@click.argument("name", type=click.Choice(list(SERVICES)))
@store_options
def health(name: str, **overrides: Any) -> None:
    """Exit 0 if a service is ready on this host."""
    from cli import service
    from couchside.settings import load_settings
    from db.heartbeats import Service

    service.check_health(Service(SERVICES[name]), load_settings(**overrides))


COMMANDS = (
    *(serve, demo, migrate, health),
    _service_command("listener", "Receive DICOM objects, and match scans to plans."),
    _service_command("reconciler", "Hand out jobs, take back lost ones, and send alerts."),
    _service_command("compute-worker", "Make contours, one case at a time."),
    _service_command("export-worker", "Send results to their destinations."),
    _service_command("review", "Serve the review page and its API."),
)
