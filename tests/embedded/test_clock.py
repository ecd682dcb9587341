"""A step of the machine's clock."""

import time

from runbreaker.log.clock import SteadyClock
from tests.support.agents.agent import Agent
from tests.support.deployment import checked
from tests.support.embedded import Embedded
from tests.support.processes import eventually
from tests.support.tools.clocks import SteppedClock

HOURS_8 = 8 * 3600


class Machine:
    def __init__(self):
        self.uptime = self.ahead = 0
        self.clock = SteadyClock(lambda: 1000 + self.uptime + self.ahead, lambda: self.uptime)

    def error_after(self, seconds, ahead):
        self.uptime, self.ahead = self.uptime + seconds, ahead
        return self.clock() - 1000 - self.uptime


def test_a_step_is_followed_only_once_it_has_lasted():
    for step in HOURS_8, -HOURS_8, 2:
        machine = Machine()
        assert [machine.error_after(seconds, step) for seconds in (1, 29, 1)] == [0, 0, step]


def test_separate_steps_do_not_add_up_to_a_lasting_one():
    machine = Machine()
    assert [machine.error_after(20, ahead) for ahead in (HOURS_8, 0, HOURS_8, 3600, HOURS_8, 0)] == [0] * 6


def test_sleep_and_small_corrections_count_at_once():
    assert Machine().error_after(HOURS_8, 0.5) == 0.5


def test_up_rides_out_a_clock_that_is_8_hours_ahead_for_3_seconds(tmp_path, provider):
    clock = SteppedClock(tmp_path)
    with Embedded(tmp_path, provider.environment() | clock.variables) as up:
        agent = Agent(org := up.new_org(), provider)
        agent.chat(budget="1", ttl="3600")
        clock.set_ahead(HOURS_8)
        agent.chat()
        time.sleep(3)
        clock.set_ahead(0)

        checked(agent.post("/runbreaker/v1/holds", json={"amount_usd": "0.5", "ttl_seconds": 1}))
        assert eventually(lambda: org.run("r")["held_usd"] == "0.000000"), "time goes on"
        assert org.run("r")["state"] == "open"
        assert "clock jumped by +28800 s" in up.process.output

        clock.set_ahead(HOURS_8)  # a real gap, while it was stopped
        up.process.stop()
        up.process.start().wait_until_ready()
        assert org.run("r")["state"] == "expired"
