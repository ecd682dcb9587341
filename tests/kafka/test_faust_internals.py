"""The private parts of Faust that the processor overrides or calls. An upgrade that moves one must fail here."""

import ast
import inspect
from importlib.metadata import version
from pathlib import Path

import faust
import pytest
from faust.app.base import BootStrategy
from faust.stores.rocksdb import Store
from faust.tables.manager import TableManager
from faust.transport.consumer import Fetcher
from faust.transport.drivers import aiokafka as driver

from runbreaker.processor import faust_internals

Thread = driver.AIOKafkaConsumerThread


def parameters(function):
    return [(each.name, each.kind) for each in inspect.signature(function).parameters.values()]


def test_the_versions_are_those_that_the_overrides_were_written_for():
    found = {name: version(name) for name in ("faust-streaming", "aiokafka", "rocksdict")}
    assert found == {"faust-streaming": "0.15.3", "aiokafka": "0.14.0", "rocksdict": "0.3.29"}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (faust_internals._SameLoop, Thread),
        (faust_internals._Consumer, driver.Consumer),
        (faust_internals._Transport, driver.Transport),
        (faust_internals._Tables, TableManager),
        (faust_internals._Boot, BootStrategy),
        (faust_internals.App, faust.App),
    ],
)
def test_each_override_still_overrides_something_of_the_same_shape(ours, theirs):
    (body,) = ast.parse(inspect.getsource(ours)).body
    methods = [node.name for node in body.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    attributes = [node.targets[0].id for node in body.body if isinstance(node, ast.Assign)]
    methods = [name for name in methods if name not in ("__init__", "_hand_to_agent")]
    assert methods or attributes
    assert [name for name in methods + attributes if not hasattr(theirs, name)] == []
    for name in methods:
        assert parameters(getattr(ours, name)) == parameters(getattr(theirs, name)), name
        assert inspect.iscoroutinefunction(getattr(ours, name)) == inspect.iscoroutinefunction(getattr(theirs, name))


@pytest.mark.parametrize(
    ("where", "uses"),
    [
        (Fetcher, "consumer._drain_messages(self)"),
        (faust.App, "self._new_transport()"),
        (faust.App, "def _fetcher("),
        (faust.App, "self.tables.on_rebalance"),
        (faust.App, "self.tables.on_partitions_revoked"),
        (driver.ThreadDelegateConsumer, "self._thread = self._new_consumer_thread()"),
        (driver.Consumer, "def _to_message("),
        (driver.Consumer, "generation_id=self.app.consumer_generation_id"),
        (driver.ConsumerRebalanceListener, "app.consumer_generation_id = generation"),
        (Thread, "def _ensure_consumer("),
        (Thread, "return self._consumer"),
        (TableManager, "self._tables_finalized ="),
        (TableManager, "self._tables_registered ="),
        (Store, "def _db_for_partition("),
        (Store, "self._dbs[partition] ="),
        (Store, "def partition_path("),
        (Store, "offset_key ="),
    ],
)
def test_faust_still_goes_through_the_parts_that_are_used(where, uses):
    assert uses in inspect.getsource(where)


def test_no_other_module_reaches_into_private_parts():
    reaching = [
        f"{path.name}:{node.lineno}"
        for path in Path(faust_internals.__file__).parent.glob("*.py")
        if path.name != "faust_internals.py"
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr.startswith("_")
        if ast.unparse(node) not in (f"self.{node.attr}", "os._exit")
    ]
    assert reaching == []
