"""A level's log gives the same bytes for ever: in this code, and in the release that brought the level."""

import subprocess
from typing import get_args

import pytest
from msgspec import msgpack

from runbreaker.schemas.codec import COMMANDS, MalformedError
from runbreaker.schemas.commands import Command
from runbreaker.schemas.levels import LEVEL
from tests.simulation import replay, stored
from tests.simulation.fuzz import exists_at
from tests.support.tools.release import COMMITS

LEVELS = range(1, LEVEL + 1)
ADVICE = {
    False: "A released level's output has changed. Keep its old behaviour, and change the newest level only.",
    True: "The newest level's output has changed. If that is meant: python -m tests.simulation.stored",
}


def replay_in(release, logs):
    command = [release.python, "-P", replay.__file__]
    return msgpack.decode(subprocess.check_output(command, input=msgpack.encode(logs)))


def commands_in(log):
    for _, value in log:
        try:
            yield from COMMANDS.decode(value).commands
        except MalformedError:
            continue


@pytest.mark.parametrize("level", LEVELS)
def test_a_levels_stored_log_gives_its_digests(level):
    logs, digests = stored.read(level)
    assert stored.digests_of([list(replay.replay(log)) for log in logs]) == digests, ADVICE[level not in COMMITS]


@pytest.mark.parametrize("level", LEVELS)
def test_a_levels_stored_log_has_every_command(level):
    found = {type(command) for log in stored.read(level)[0] for command in commands_in(log)}
    assert found == {kind for kind in get_args(Command) if exists_at(kind, level)}


@pytest.mark.parametrize("level", COMMITS)
def test_a_release_gives_its_levels_digests(releases, level):
    logs, digests = stored.read(level)
    assert stored.digests_of(replay_in(releases(level), logs)) == digests


@pytest.mark.tools
@pytest.mark.parametrize("level", COMMITS)
def test_fresh_logs_replay_to_the_same_bytes_as_in_the_release(releases, level):
    release = releases(level)
    logs = [stored.simulated_log(seed, 1500, level) for seed in range(100, 106)]
    logs += [stored.fuzzed_log(seed, 300, level) for seed in range(100, 110)]
    for log, outputs in zip(logs, replay_in(release, logs), strict=True):
        for (_, value), ours, theirs in zip(log, replay.replay(log), outputs, strict=True):
            for part, *both in zip(replay.PARTS, ours, theirs, strict=True):
                assert both[0] == both[1], (part, *commands_in([(0, value)]))
