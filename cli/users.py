"""The commands that say who may use the review page and its API."""

import getpass
import sys
from typing import Any

import click

from cli.options import examples, json_option, open_database, store_options
from cli.output import print_json

_ROLES = click.Choice(["viewer", "reviewer", "admin"])


def _password() -> str:
    """An option would show it in the process list."""
    if sys.stdin.isatty():
        return str(click.prompt("Password", hide_input=True, confirmation_prompt=True))
    return sys.stdin.readline().rstrip("\r\n")


@click.group(epilog=examples("couchside users add physicist --role reviewer"))
def users() -> None:
    """Manage logins and API tokens. A password is asked for, or read from standard input."""


@users.command(epilog=examples("couchside users add physicist --role reviewer"))
@click.argument("name")
@click.option("--role", type=_ROLES, required=True)
@click.option("--no-password", is_flag=True, help="For a program, which uses a token.")
@store_options
def add(name: str, role: str, no_password: bool, **overrides: Any) -> None:
    """Add a user. This works before the first `serve`."""
    from couchside.settings import load_settings
    from db.database import Database
    from db.models import Role
    from db.users import add_user

    password, database = None if no_password else _password(), Database(load_settings(**overrides))
    database.migrate()
    add_user(database, name, Role(role), password, getpass.getuser())
    click.echo(f"Added the {role} {name} to {database.engine.url}.")


@users.command("list", epilog=examples("couchside users list --json"))
@json_option
@store_options
def list_(as_json: bool, **overrides: Any) -> None:
    """List users, with the labels of their tokens."""
    from cli.tables import print_table
    from db.users import list_users

    found = list_users(open_database(overrides))
    if as_json:
        print_json(found)
    else:
        rows = ([user["name"], user["role"], "disabled" * user["disabled"], user["tokens"]] for user in found)
        print_table(["Name", "Role", "State", "Tokens"], rows)


@users.command("set", epilog=examples("couchside users set physicist --password"))
@click.argument("name")
@click.option("--role", type=_ROLES)
@click.option("--password", is_flag=True, help="Give a new one, and end the user's sessions.")
@click.option("--disable/--enable", default=None, help="Disabling ends the user's sessions and tokens.")
@store_options
def set_(name: str, role: str | None, password: bool, disable: bool | None, **overrides: Any) -> None:
    """Change a user. None is deleted, so that a name in the audit trail means one person."""
    from db.models import Role
    from db.users import change_user, hash_password

    if not (role or password or disable is not None):
        raise click.UsageError("give --role, --password, --disable or --enable")
    database, hashed = open_database(overrides), hash_password(_password()) if password else None
    change_user(database, name, getpass.getuser(), Role(role) if role else None, hashed, disable)
    click.echo(f"Changed {name}.")


@users.command(epilog=examples("couchside users token dashboard wall-screen --days 90"))
@click.argument("name")
@click.argument("label")
@click.option(
    "--days", type=click.IntRange(1, 3650), default=365, show_default=True, help="How long it lasts."
)
@click.option("--metrics", is_flag=True, help="It reads /metrics, and no patient data.")
@store_options
def token(name: str, label: str, days: int, metrics: bool, **overrides: Any) -> None:
    """Print a new API token with the user's role. It cannot be shown again."""
    from db.users import make_token

    click.echo(make_token(open_database(overrides), name, label, days, getpass.getuser(), metrics=metrics))


@users.command(epilog=examples("couchside users revoke dashboard wall-screen"))
@click.argument("name")
@click.argument("label")
@store_options
def revoke(name: str, label: str, **overrides: Any) -> None:
    """End a user's API tokens with this label."""
    from db.users import revoke_tokens

    revoke_tokens(open_database(overrides), name, label, getpass.getuser())
    click.echo("Revoked.")


@users.command(epilog=examples("couchside users link physicist"))
@click.argument("name")
@store_options
def link(name: str, **overrides: Any) -> None:
    """Print a link that logs a user in once, within ten minutes."""
    from couchside.settings import load_settings
    from db.users import one_time_link

    click.echo(
        one_time_link(open_database(overrides), load_settings(**overrides).page_url, name, getpass.getuser())
    )


COMMANDS = (users,)
