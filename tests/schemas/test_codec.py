import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runbreaker.schemas import avsc
from runbreaker.schemas.codec import ANSWERS, COMMANDS, DIRECTORY, EVENTS, TRIPS, MalformedError, check
from runbreaker.schemas.commands import Admit, Commands, Quote, RunTerms, Tick
from runbreaker.schemas.errors import NewerSchemaError
from runbreaker.schemas.events import Events, Receipt, chain_hash
from runbreaker.schemas.fields import partition_of
from runbreaker.schemas.levels import LEVEL
from tests.schemas.formats import schema_of

ADMIT = Admit(counter=1, org_id="o", key_id="k", run=RunTerms("r", 5), tags={"é": "ü"}, model="m", quote=Quote(7))


@pytest.mark.parametrize("message", avsc.VERSIONS)
def test_the_avsc_files_match_the_typed_messages(message):
    assert json.loads(avsc.path_of(message, LEVEL).read_bytes()) == schema_of(message)


@pytest.mark.parametrize(
    "released",
    [
        "c301f01753a6346cb91d c301e8d7b3c3d2fc33a6 c3015617692066b3c571 c3018f63339d8cf71cd9 c3016eaed93a289e7166",
        "c301e477c69e84bf3165 c3016a9d3575de9b3592 c3019e8e3925badb328b c301941df8b917adca71 c3016eaed93a289e7166",
    ],
    ids=["level 1", "level 2"],
)
def test_released_schemas_never_change(released):
    """Stored records name their schema by these fingerprints. Change a message by adding a version."""
    for codec, header in zip((COMMANDS, ANSWERS, EVENTS, DIRECTORY, TRIPS), released.split(), strict=True):
        with pytest.raises(MalformedError, match="does not fit its schema"):
            codec.decode(bytes.fromhex(header))


def test_stored_data_depends_on_the_hash_and_the_partitioner():
    assert chain_hash("", Receipt("o", 1, "opened", 5, run_id="r", tags={"b": "1", "a": "2"})) == (
        "21f66bc104811fbe5932dcd95607b7c279000b320fda4b86b3834a794dea7012"
    )
    assert [partition_of(org, 4) for org in ("default", "a", "b", "d")] == [3, 3, 1, 0]


def test_messages_come_back_as_they_went():
    commands = Commands("edge", 3, [ADMIT, Tick()])
    events = Events([Receipt("o", 1, "corrected", 5, cost=-3, detail={"a": "b"})], [])
    assert COMMANDS.decode(COMMANDS.encode(commands)) == commands
    assert EVENTS.decode(EVENTS.encode(events)) == events


def test_an_unknown_schema_stops_the_reader():
    with pytest.raises(NewerSchemaError, match="Upgrade"):
        COMMANDS.decode(b"\xc3\x01" + bytes(20))


def test_a_value_out_of_bounds_is_caught_at_both_ends():
    bad = Admit(counter=1, org_id="o", key_id="k", quote=Quote(-1))
    with pytest.raises(MalformedError, match="estimate"):
        check(bad)
    with pytest.raises(MalformedError, match="estimate"):
        COMMANDS.decode(COMMANDS.encode(Commands("edge", 0, [bad])))


@given(st.data())
def test_damaged_bytes_give_commands_or_a_malformed_error(data):
    record = bytearray(COMMANDS.encode(Commands("edge", 3, [ADMIT])))
    record[data.draw(st.integers(10, len(record) - 1))] = data.draw(st.integers(0, 255))
    try:
        assert isinstance(COMMANDS.decode(bytes(record)), Commands)
    except MalformedError as error:
        assert str(error)
