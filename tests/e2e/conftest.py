import pytest

from tests.support.agents.agent import Agent


@pytest.fixture
def agent(org, provider):
    agent = Agent(org, provider)
    yield agent
    provider.release(agent.tag)
