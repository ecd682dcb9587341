import json
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from runbreaker.cli.main import SECTIONS, main
from runbreaker.edge.settings import EdgeSettings
from runbreaker.runtime.settings import with_settings
from tests.cli.reference import reference
from tests.support.processes import run


def edge_settings(*arguments, **variables):
    @click.command()
    @with_settings(settings=EdgeSettings)
    def command(settings):
        return settings

    result = CliRunner().invoke(command, arguments, env=variables, standalone_mode=False)
    return result.exception or result.return_value


def test_a_flag_wins_over_its_variable_and_an_empty_variable_is_unset():
    assert edge_settings(RUNBREAKER_EDGE_PORT="1").edge_port == 1
    assert edge_settings("--edge-port", "2", RUNBREAKER_EDGE_PORT="1").edge_port == 2
    assert edge_settings(RUNBREAKER_EDGE_PORT="").edge_port == 8400


def test_the_link_that_kubernetes_sets_for_a_service_is_ignored():
    assert edge_settings(RUNBREAKER_EDGE_PORT="tcp://10.0.0.1:80").edge_port == 8400
    assert isinstance(edge_settings("--edge-port", "tcp://10.0.0.1:80"), click.UsageError)


@pytest.mark.parametrize(
    ("command", "name", "value"),
    [
        ("up", "RUNBREAKER_EDGE_PORT", "10.0.0.1:8400"),
        ("up", "RUNBREAKER_CONSOLE_PORT", "70000"),
        ("up", "RUNBREAKER_FULL_SYNC", "perhaps"),
        ("up", "RUNBREAKER_OPENAI_BASE_URL", "api.openai.com"),
        ("up", "RUNBREAKER_OWNER_TOKEN", "two secret-words"),
        ("edge", "RUNBREAKER_UPSTREAMS", '{"a": {"api_key": "secret-words"}}'),
        ("edge", "RUNBREAKER_UPSTREAMS", '{"a": secret-words'),
        ("edge", "RUNBREAKER_WORKERS", "0"),
        ("ledger", "RUNBREAKER_LOG_FORMAT", "xml"),
        ("console", "RUNBREAKER_CLICKHOUSE", "mysql://me:secret-words@db"),
    ],
)
def test_a_malformed_setting_stops_the_start_by_name_and_shows_no_secret(command, name, value):
    result = CliRunner().invoke(main, [command], env={name: value})
    assert result.exit_code == 2
    assert name in result.output
    assert "secret-words" not in result.output


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("RUNBREAKER_OPENAI_API_KEY", '"secret-words"'),
        ("RUNBREAKER_ANTHROPIC_API_KEY", "'secret-words' "),
        ("RUNBREAKER_GEMINI_API_KEY", 'secret-words"'),
        ("RUNBREAKER_OPENAI_BASE_URL", '"https://example.com/v1"'),
        ("RUNBREAKER_EDGE_PORT", '"8400"'),
        ("RUNBREAKER_UPSTREAMS", """'{"a": {"base_url": "http://a"}}'"""),
        ("RUNBREAKER_UPSTREAMS", json.dumps({"a": {"base_url": "http://a", "api_key": "'secret-words'"}})),
    ],
)
def test_quotes_that_an_env_file_left_on_a_value_are_named(name, value):
    message = str(edge_settings(**{name: value}))
    assert name in message
    assert "quotes" in message
    assert "secret-words" not in message


@pytest.mark.parametrize("saved", [b"sk-1", b"sk-1\n", b"sk-1\r\n\r\n", b"\xef\xbb\xbfsk-1\r\n"])
def test_a_secret_is_read_from_a_file_however_it_was_saved(tmp_path, saved):
    (tmp_path / "key").write_bytes(saved)
    settings = edge_settings(RUNBREAKER_OPENAI_API_KEY_FILE=str(tmp_path / "key"))
    assert settings.openai_api_key.get_secret_value() == "sk-1"


@pytest.mark.parametrize(("saved", "cause"), [(None, "cannot read"), (b"\n", "empty"), ("k".encode("utf-16"), "UTF-8")])
def test_a_file_that_cannot_serve_is_named(tmp_path, saved, cause):
    if saved is not None:
        (tmp_path / "key").write_bytes(saved)
    message = str(edge_settings("--openai-api-key-file", str(tmp_path / "key")))
    assert "RUNBREAKER_OPENAI_API_KEY_FILE" in message
    assert cause in message


def test_an_unknown_variable_draws_a_warning_and_another_roles_does_not():
    variables = {"RUNBREAKER_EDGE_PROT": "1", "RUNBREAKER_LEDGER_PORT": "1", "RUNBREAKER_LOG_FORMAT": "json"}
    warning, error = map(json.loads, run("migrate", variables=variables).stderr.splitlines())
    assert warning["message"].startswith("RUNBREAKER_EDGE_PROT is not a setting")
    assert warning["message"].endswith("Did you mean RUNBREAKER_EDGE_PORT?")
    assert (error["level"], "RUNBREAKER_KAFKA" in error["message"]) == ("error", True)


@pytest.mark.parametrize("name", [name for names in SECTIONS.values() for name in names])
def test_every_option_is_explained(name):
    command = main.get_command(click.Context(main), name)
    assert command.help
    assert [each.name for each in command.params if isinstance(each, click.Option) and not each.help] == []


def test_the_settings_page_is_current():
    page = (Path(__file__).parents[2] / "docs/settings.md").read_text()
    assert page.endswith(reference()), "run `python -m tests.cli.reference`"
