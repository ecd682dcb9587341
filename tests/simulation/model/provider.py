"""A model provider, with a bill of its own. It knows nothing of holds, and goes on writing until it is stopped."""

from dataclasses import dataclass

from tests.simulation.model.tenant import TOKEN
from tests.simulation.model.world import SECOND


@dataclass(frozen=True, slots=True)
class Prompt:
    """`wants` is how many tokens the model would write with no limit, and the first `hidden` of them are reasoning.

    Closing a `stoppable` stream stops its bill. Any other reply is billed whole.
    """

    input_cost: int
    wants: int
    hidden: int
    speed: int  # tokens a second
    stoppable: bool


@dataclass(slots=True)
class Reply:
    """`out_of_touch` is the longest that its edge went without an answer to a heartbeat."""

    prompt: Prompt
    tokens: int
    began_at: int
    closed_at: int
    out_of_touch: int = 0

    @property
    def rate(self):
        """Of its cost, for each millisecond."""
        return self.prompt.speed * TOKEN // SECOND

    @property
    def bill(self):
        """As it will stand, unless the connection is closed sooner."""
        tokens = self.written(self.closed_at) if self.prompt.stoppable else self.tokens
        return self.prompt.input_cost + tokens * TOKEN

    def written(self, now):
        return min((now - self.began_at) * self.prompt.speed // SECOND, self.tokens)


class Provider:
    def __init__(self, world):
        self.replies = {}  # by the ledger's id of the call
        self._world = world

    @property
    def now(self):
        return self._world.now

    def begin(self, call_id, prompt, output_limit):
        tokens = min(prompt.wants, output_limit)
        ends_at = self.now + 1 + tokens * SECOND // prompt.speed
        self.replies[call_id] = reply = Reply(prompt, tokens, self.now, ends_at)
        return reply

    def close(self, reply):
        reply.closed_at = min(reply.closed_at, self.now)
