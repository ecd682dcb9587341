"""The GitHub workflow and the shell scripts."""

import re

import pytest

from tests.deploy.tools import ROOT, attempt, output, tool


def test_actionlint_passes_the_workflow():
    tool("shellcheck")  # actionlint runs it on each step, if it is there
    assert output(tool("actionlint"), *(ROOT / ".github/workflows").iterdir()) == ""


def test_shellcheck_passes_the_scripts():
    assert output(tool("shellcheck"), *(ROOT / "infra").glob("*.sh")) == ""


def test_make_env_writes_new_secrets_once(tmp_path):
    secrets = []
    for file in tmp_path / "one", tmp_path / "two":
        output(ROOT / "infra/make-env.sh", file)
        assert file.stat().st_mode & 0o777 == 0o600
        lines = [line for line in file.read_text().splitlines() if line[:1].isupper()]
        secrets += [value for line in lines if (value := line.partition("=")[2])]
    assert len(set(secrets)) == len(secrets) == 10
    assert {len(secret) for secret in secrets} == {64}

    before = file.read_text()
    again = attempt(ROOT / "infra/make-env.sh", file)
    assert (again.returncode, file.read_text()) == (1, before)
    assert "exists" in again.stderr


@pytest.mark.parametrize("ending", ["", "\r\n"])
def test_make_env_adds_only_the_secrets_that_an_older_file_lacks(tmp_path, ending):
    kept = ["\ufeffRUNBREAKER_OWNER_TOKEN=a", "export RUNBREAKER_WEBHOOK_KEY = 'b'", "CLICKHOUSE_PASSWORD=c"]
    others = ['KAFKA_PASSWORD=""', "# KAFKA_SUBSCRIBER_PASSWORD=d", "RUNBREAKER_KAFKA_PASSWORD=e"]
    (file := tmp_path / "env").write_bytes(((ending or "\n").join(kept + others) + ending).encode())
    output(ROOT / "infra/make-env.sh", file)
    lines = [re.sub("[0-9a-f]{64}", "NEW", line) for line in file.read_text().splitlines()]
    assert lines == [*kept, "KAFKA_PASSWORD=NEW", *others[1:], "KAFKA_SUBSCRIBER_PASSWORD=NEW"]
