"""What all commands share: their help, their start, and how they fail."""

import json
import os
import pty
import re
import shlex
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import click
import pytest
import torch

from cli import output, tables
from cli.failures import Exit
from cli.main import commands, run
from couchside.settings import Settings
from db.database import Database
from tests.helpers import tiny_series
from tests.servers import free_port

COMMAND = Path(sys.executable).with_name("couchside")
DOCS = Path(__file__).parents[1] / "docs"


def walk(command=commands, words=()):
    yield words, command
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from walk(command.get_command(context, name), (*words, name))


def parse(words):
    """Check a command line's words as the command would, and run nothing."""
    command, parent = commands, None
    while isinstance(command, click.Group):
        parent = click.Context(command, parent)
        _, command, words = command.resolve_command(parent, words)
    command.make_context(command.name, words, parent)


@pytest.mark.parametrize("words", [words for words, _ in walk()], ids=" ".join)
def test_every_help_has_an_example_that_parses(words, capsys, monkeypatch):
    monkeypatch.setattr(click.Path, "convert", lambda _, value, *__: value)  # the files are made up
    assert run([*words, "--help"]) == 0
    section = re.split(r"\n +Examples?:\n", capsys.readouterr().out)[1]
    examples = [shlex.split(line)[1:] for line in re.findall(r"\bcouchside [^|>&\n]*", section)]
    assert any(tuple(example[: len(words)]) == words for example in examples)
    for example in examples:
        parse(example)


def test_the_help_lists_every_command_once_and_the_manual_every_exit_code(capsys):
    run(["--help"])
    listed = re.findall(r"(?m)^  ([a-z][a-z-]+)  ", capsys.readouterr().out)
    assert sorted(listed) == sorted(words[0] for words, _ in walk() if len(words) == 1)
    assert re.findall(r"(?m)^\| (\d+) \|", (DOCS / "commands.md").read_text()) == list(map(str, Exit))


@pytest.fixture
def data(tmp_path):
    database = Database(Settings(data=tmp_path / "data"))
    database.migrate()
    database.engine.dispose()
    return tmp_path / "data"


def test_help_the_queue_and_the_library_import_nothing_heavy(data):
    def imported(*command):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", *command], capture_output=True, text=True, check=True
        )
        return set(re.findall(r"\| +([\w.]+)", done.stderr))

    heavy = {"alembic", "celery", "fastapi", "numpy", "pydicom", "rich", "sqlalchemy.dialects.postgresql"}
    queue = imported(COMMAND, "cases", "--data", data)
    assert "db.queue" in queue and not heavy & queue
    for command in ([COMMAND, "--help"], ["-c", "import couchside"]):
        assert not {*heavy, "pydantic", "sqlalchemy"} & imported(*command)


def fail_with(error):
    def fail():
        raise error

    return fail


@pytest.mark.parametrize(
    ("fault", "code", "cause"),
    [
        (fail_with(KeyboardInterrupt()), 130, "interrupted"),
        (lambda: bytearray(1 << 60), 4, "out of memory"),
        (lambda: torch.empty(1 << 58), 4, "out of memory"),
        (fail_with(torch.OutOfMemoryError("CUDA out of memory.\nMore")), 4, "use --device cpu"),
        (lambda: Path("/dev/full").write_text("x"), 4, "No space left on device"),
        (
            lambda: {}["SECRET^NAME"],
            70,
            r"unexpected KeyError in test_command_line.py, line \d+: .*--traceback",
        ),
    ],
)
def test_any_failure_is_one_line_unless_a_traceback_is_asked_for(fault, code, cause, monkeypatch, capsys):
    monkeypatch.setattr("cli.cases.open_database", lambda _: fault())
    assert run(["cases"]) == code
    line = capsys.readouterr().err
    assert re.fullmatch(f"Error: .*{cause}.*\n", line) and "SECRET" not in line
    assert run(["--traceback", "cases"]) == code
    assert "Traceback (most recent call last)" in capsys.readouterr().err


def test_a_database_that_is_down_locked_or_damaged_is_named(data, monkeypatch, capsys):
    def cause(*words):
        assert run([*words, "--data", str(data)]) == 4
        (line,) = capsys.readouterr().err.splitlines()
        return line

    line = cause("cases", "--database-url", f"postgresql://us:secret@127.0.0.1:{free_port()}/db")
    assert "refused" in line and "secret" not in line
    impatient = lambda connection, _: connection.execute("PRAGMA busy_timeout=0")  # noqa: E731
    monkeypatch.setattr("db.database._configure_sqlite", impatient)
    with closing(sqlite3.connect(data / "couchside.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        assert "locked" in cause("retry", "1")
    (data / "couchside.db").write_text("Not a database. " * 100)
    assert "not a database" in cause("cases")


@pytest.mark.parametrize("command", ["adapt nowhere nowhere", "train .", "calibrate .", "evaluate ."])
def test_an_unwritable_out_is_found_before_any_input_is_read(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("file").touch()
    assert run([*command.split(), "--out", "file/out"]) == 4
    assert capsys.readouterr().err == "Error: file/out: cannot write there: Not a directory\n"


def test_a_missing_gpu_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert run(["adapt", "a", "b", "--out", str(tmp_path / "out"), "--device", "cuda"]) == 1
    assert "no CUDA GPU" in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_an_import_that_is_partly_refused_exits_3(data, tmp_path):
    (tmp_path / "scans").mkdir()
    (tmp_path / "scans" / "cut.dcm").write_bytes(tiny_series()[0][:-100])
    command = ["import", str(tmp_path / "scans"), "--data", str(data)]
    assert run(command) == 1
    (tmp_path / "scans" / "whole.dcm").write_bytes(tiny_series()[0])
    assert run(command) == 3


def test_a_closed_pipe_ends_quietly_and_an_open_one_gets_everything(data):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONUNBUFFERED"}
    command = [COMMAND, "cases", "--data", data]
    reader, writer = os.pipe()
    os.close(reader)
    closed = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, env=environment)
    os.close(writer)
    assert (closed.returncode, closed.stderr) == (141, b"")
    printed = subprocess.check_output([*command, "--json"], env=environment)
    assert json.loads(printed) == {"cases": [], "problems": []}


def test_progress_shows_on_a_terminal_only_and_leaves_the_output_alone(monkeypatch, capsys):
    def work():
        for item in output.track(["a", "b"], "Counting"):
            print(item)
        return capsys.readouterr()

    assert work() == ("a\nb\n", "")
    screen, terminal = pty.openpty()
    with os.fdopen(terminal, "w") as stream, monkeypatch.context() as patched:
        patched.setenv("TERM", "xterm")
        patched.setattr(sys, "stderr", stream)
        assert work().out == "a\nb\n"
    shown = b""
    with os.fdopen(screen, "rb", 0) as stream, suppress(OSError):  # how a terminal says that it has closed
        while part := stream.read(4096):
            shown += part
    assert b"Counting" in shown and b"2/2" in shown


@pytest.mark.parametrize(
    ("columns", "lines"),
    [
        (100, ["1     one two three four five six seven eight", "      nine"]),
        (40, ["1     one two three four five six seven", "      eight", "      nine"]),
        (30, ["1", "    one two three four five", "    six seven eight", "    nine"]),
    ],
)
def test_a_table_fits_its_terminal(columns, lines, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", str(columns))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    tables.print_table(["Case", "Reasons"], [[1, ["one two three four five six seven eight", "nine"]]])
    assert capsys.readouterr().out.splitlines() == ["Case  Reasons", *lines, ""]
