from tests.support.console_fixtures import acme, live, receiver, receivers, restart  # noqa: F401 (fixtures)
