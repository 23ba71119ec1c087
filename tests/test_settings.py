import re
import tomllib
from pathlib import Path

import pytest
from click.testing import CliRunner

from cli.main import commands
from couchside.errors import InputError
from couchside.settings import Address, Settings, load_settings, table_of

PAGE = (Path(__file__).parents[1] / "docs" / "settings.md").read_text()
MODELS = [Settings, *filter(None, (table_of(field.annotation) for field in Settings.model_fields.values()))]


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", **overrides):
        (tmp_path / "clinic.toml").write_text(text, encoding)
        return load_settings(tmp_path / "clinic.toml", **overrides)

    return read


@pytest.mark.parametrize(
    ("text", "parsed"),
    [
        ("TPS@host.example:104", ("TPS", "host.example", 104)),
        ("MY TPS@[::1]:11112", ("MY TPS", "::1", 11112)),
        ("TPS @ host.example: 104", ("TPS", "host.example", 104)),
    ],
)
def test_addresses(text, parsed):
    assert Address.parse(text) == parsed


def test_init_writes_every_setting_and_changes_none(tmp_path, monkeypatch, certificates):
    monkeypatch.chdir(tmp_path)
    defaults = load_settings()
    assert CliRunner().invoke(commands, ["init"]).exit_code == 0 and load_settings() == defaults
    file = tmp_path / "couchside.toml"
    assert file.stat().st_mode & 0o077 == 0

    text = re.sub(r"(?m)^# ", "", file.read_text())
    file.write_text(text)
    assert (
        isinstance(CliRunner().invoke(commands, ["init"]).exception, InputError) and file.read_text() == text
    )
    assert tomllib.loads(text).keys() == Settings.model_fields.keys()
    (tmp_path / "models").mkdir()
    (tmp_path / "rules.toml").touch()
    for name, source in {
        "couchside.crt": "us.crt",
        "couchside.key": "us.key",
        "clinic-ca.crt": "ca.crt",
    }.items():
        (tmp_path / name).symlink_to(certificates / source)
    settings = load_settings()
    assert settings.tls.incoming and list(settings.all_destinations) == ["send_to", "example"]


def test_every_setting_is_described_and_documented(read):
    fields = [(key, field) for model in MODELS for key, field in model.model_fields.items()]
    assert [key for key, field in fields if not field.description or f"`{key}`" not in PAGE] == []
    example = read(re.search(r"```toml\n(.*?)```", PAGE, re.DOTALL)[1])
    assert list(example.routes("LINAC1")) == ["eclipse", "research"] and list(example.routes("ARIA")) == [
        "eclipse"
    ]


def test_paths_are_relative_to_the_file_and_options_to_the_working_folder(
    read, tmp_path, monkeypatch, certificates
):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "keys").symlink_to(certificates)
    monkeypatch.chdir(tmp_path / "elsewhere")
    tls = '[tls]\ncertificate = "keys/us.crt"\nkey = "keys/us.key"\ntrusted = "keys/ca.crt"'
    settings = read(f'rules = "clinic.toml"\nmodels = ""\n{tls}')
    assert (settings.data, settings.rules) == (tmp_path / "couchside-data", tmp_path / "clinic.toml")
    assert settings.models is None and settings.tls.key == certificates / "us.key"
    assert read('data = "a"', data=Path("b")).data == tmp_path / "elsewhere" / "b"


def test_options_beat_variables_which_beat_the_file(read, monkeypatch):
    for key, value in {"DICOM_PORT": "2", "HTTP_PORT": "2", "DESTINATIONS__TPS__SHADOW": "true"}.items():
        monkeypatch.setenv(f"COUCHSIDE_{key}", value)
    text = 'dicom_port = 1\r\nhttp_port = 1\r\nidle_seconds = 1\r\n[destinations.TPS]\r\naddress = "A@b:1"'
    settings = read(text, "utf-8-sig", http_port=3)
    assert (settings.idle_seconds, settings.dicom_port, settings.http_port) == (1, 2, 3)
    assert [(each.address, each.shadow) for each in settings.destinations.values()] == [("A@b:1", True)]
    assert Settings().destinations == {} and Settings().dicom_port == 11112


def test_a_child_gets_the_same_settings_and_reads_no_file(read, tmp_path, monkeypatch, certificates):
    tls = {
        "certificate": certificates / "us.crt",
        "key": certificates / "us.key",
        "trusted": certificates / "ca.crt",
    }
    text = '[destinations.Main-TPS]\naddress = "A@b:1"\nsenders = "X, Y"\n[archive]\naddress = "C@d:2"'
    settings = read(text, allowed_senders=" A@127.0.0.1, B@127.0.0.2,", settle_seconds=3, tls=tls)
    (tmp_path / "couchside.toml").write_text('send_to = "CLINIC@tps.example:104"')
    monkeypatch.chdir(tmp_path)
    for key, value in settings.to_environment().items():
        monkeypatch.setenv(key, value)
    assert load_settings() == settings and settings.allowed_senders == ["A@127.0.0.1", "B@127.0.0.2"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('dicom_host = "0.0.0.0"', "needs allowed_senders"),
        ("dicom_port = 70000", "dicom_port: Input should be less"),
        ("dicom_port = true", "dicom_port: this takes a number"),
        ("shaddow = true", r"shaddow: there is no such setting \(did you mean shadow"),
        ('allowed_senders = ["LINAC"]', "allowed_senders: 'LINAC' is not AET@ADDRESS"),
        ('cbct_senders = ["LINAC@192.0.2.1"]', "cbct_senders: .* AE title alone"),
        ('rules = "absent.toml"', "rules: Path does not point to a file"),
        ("[destinations.tps]", "destinations.tps.address: Field required"),
        ('[destinations.tps]\naddress = "A@b:1"\nholes = "xor"', "destinations.tps.holes: Input should be"),
        ('[destinations.tps]\naddress = "A@b:1"\ndicom_port = 1', r"tps.dicom_port: .* last \[table\] above"),
        ('[destinations.tps]\naddress = "A@b:1"\ntls = true', r"destinations.tps.tls: it needs a \[tls\]"),
        (
            '[tls]\ncertificate = "clinic.toml"\nkey = "clinic.toml"\ntrusted = "clinic.toml"',
            "tls: trusted cannot",
        ),
        ("shadow = yes", "not valid TOML.*line 1"),
        ("_env_prefix = 'x'", "_env_prefix: there is no such setting"),
    ],
)
def test_a_mistake_is_named_by_its_key(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_mistakes_outside_the_file_are_named_and_no_password_is_shown(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="cannot read the settings file"):
        load_settings(tmp_path / "absent.toml")
    monkeypatch.setenv("COUCHSIDE_SHADDOW", "1")
    monkeypatch.setenv("COUCHSIDE_DATABASE_URL", "postgres://user:secret@db.example/x")
    with pytest.raises(InputError, match=r"COUCHSIDE_SHADDOW: .*database_url: ") as caught:
        load_settings()
    assert "secret" not in str(caught.value)


def test_a_table_in_a_variable_is_json_and_other_variables_add_to_it(monkeypatch):
    variables = {
        "couchside_destinations__tps__senders": "A, B",
        "COUCHSIDE_DESTINATIONS": '{"tps": {"address": "A@b:1", "senders": ["C"]}}',
        "COUCHSIDE_DICOM_PORT": "",
        "COUCHSIDE_SERVICE_HOST": "192.0.2.1",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert load_settings() == Settings(destinations={"tps": {"address": "A@b:1", "senders": ["A", "B"]}})
    monkeypatch.setenv("COUCHSIDE_ARCHIVE", "{address: 'A@b:1'}")
    with pytest.raises(InputError, match="archive"):
        load_settings()
