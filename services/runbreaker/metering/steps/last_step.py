"""Finds a conversation's last step, which is what the agent did and what came of it, and gives its fingerprints.

Only the last two steps are read, unless the last is a repeat. The ledger gets keyed hashes and the tools' names, never
arguments or results.
"""

import re
from collections.abc import Iterator, Sequence
from hashlib import sha256
from itertools import islice, takewhile
from typing import Final

import msgspec

from runbreaker.metering.steps.conversation import Conversation, Message
from runbreaker.metering.wire.body import UNREADABLE
from runbreaker.schemas.commands import MAX_TOOL_NAME, MAX_TOOLS, Step
from runbreaker.schemas.loop_rule import MOST_STEPS, period_of

MOST_MESSAGES: Final = 512  # in all the steps that are read
_MOST_SORTED: Final = 2048  # bytes of arguments
_ENDS: Final = 160
_MOST_SEARCHED: Final = 4096  # bytes of a result, or of each end of a task
_LEAST_ID: Final = 8
_OPENING: Final = 4  # messages
_MOST_REMEMBERED: Final = 50_000  # steps
# What Codex and Gemini CLI write around a command's output, and what differs each time that it is run.
_HEAD_NOISE: Final = re.compile(rb"(?:Chunk ID: \w+\n|(Exit code: -?\d+\n)|Wall time: [\d.]+ seconds\n){1,3}")
_TAIL_NOISE: Final = re.compile(rb'Process Group PGID: \d+|"duration_seconds": ?[\d.]+')
_REMINDER, _REMINDER_END = b"<system-reminder>", b"</system-reminder>"
_encode_sorted: Final = msgspec.json.Encoder(order="sorted").encode
_first_places: Final[dict[int, int]] = {}


class Fingerprints:
    """Keyed with the caller's secret, which the log does not have, so that no reader of it can test a guess."""

    __slots__ = ("_keyed",)

    def __init__(self, secret: str) -> None:
        self._keyed = sha256(b"step:" + secret.encode(errors="surrogatepass"))

    def of(self, *pieces: bytes) -> int:
        """Never 0, which means none."""
        digest = self._keyed.copy()
        for piece in pieces:
            digest.update(b"%d:" % len(piece))
            digest.update(piece)
        return int.from_bytes(digest.digest()[:8]) >> 1 or 1


def last_step(conversation: Conversation, prints: Fingerprints, agent_id: str) -> Step | None:
    """None for a conversation in which the agent has yet to act."""
    depth, more = _groups(conversation)
    groups = list(islice(more, 4))
    agent, outcome = agent_id.encode(), groups[0]
    if len(groups) <= 2 and (name := kept_name(conversation)):  # some clients send the last call again
        previous, result = prints.of(name), _result(outcome, outcome.answered, name, prints)
        turn = prints.of(agent, name, b"%d" % result, *outcome.answered)
        return Step(0, result, turn, previous, depth)
    if len(groups) == 1:
        return None

    reply = groups[1]
    action = action_of(reply, prints)
    turn = _turn(conversation, reply, action, agent, prints)
    previous = _turn(conversation, groups[3], action_of(groups[3], prints), agent, prints) if len(groups) == 4 else 0
    result = _step_result(outcome, reply, b"%d/%d" % (turn, depth), prints)
    period = 0
    if _is_repeat(action ^ result, turn + depth) or groups[:2] == groups[2:]:
        period = _period_in([*groups, *islice(more, 2 * MOST_STEPS - len(groups))], prints)
    if period:  # in a sliding history without ids, nothing else tells this request from a retry of the last
        turn = prints.of(b"%d" % turn)
    return Step(action, result, turn, previous, depth, tools_of(reply), period)


def kept_name(conversation: Conversation) -> bytes:
    """The id under which the provider keeps the earlier messages, if it does."""
    try:
        name = msgspec.json.decode(conversation.kept) if conversation.kept else None
    except UNREADABLE:
        return b""
    if isinstance(name, dict):
        name = name.get("id") or name.get("previous_message_id")
    return name.encode() if isinstance(name, str) else b""


def action_of(reply: Message, prints: Fingerprints) -> int:
    """What the agent says beside a tool call is not part of its action, nor is the order of parallel calls."""
    if reply.calls:
        return prints.of(b"calls", *sorted([b"%b\0%b" % (call.name, _sorted(call.arguments)) for call in reply.calls]))
    return prints.of(b"text", b"".join(reply.text).strip())


def tools_of(reply: Message) -> list[str]:
    names = [call.name.decode(errors="replace")[:MAX_TOOL_NAME] for call in reply.calls[:MAX_TOOLS]]
    return [name for name in names if name and name.isprintable()]


def _groups(conversation: Conversation) -> tuple[int, Iterator[Message]]:
    """The conversation's depth, and its messages from the newest, with each party's consecutive ones merged.

    So the groups alternate: what came back to the agent, what the agent did, what came back before that, and so on.
    """
    messages, read = conversation.messages, conversation.read
    newest_first = map(read, islice(reversed(messages), MOST_MESSAGES))
    depth, last = len(messages), Message(False)
    for last in newest_first:
        if not last.by_agent:
            break
        depth, last = depth - 1, Message(False)  # a reply that the caller has begun for the model

    def merged(group: Message) -> Iterator[Message]:
        for message in newest_first:
            if message.by_agent == group.by_agent:
                _put_before(group, message)
            else:
                yield group
                group = message
        yield group

    return depth, merged(last)


def _task(conversation: Conversation) -> bytes:
    """Enough of what precedes the agent's first turn to tell one agent from another."""
    opening = takewhile(lambda message: not message.by_agent, map(conversation.read, conversation.messages[:_OPENING]))
    text = b"".join([piece for message in opening for piece in message.text])
    return b"%d:%b%b" % (len(text), text[:_MOST_SEARCHED], text[_MOST_SEARCHED:][-_MOST_SEARCHED:])


def _is_repeat(step: int, place: int) -> bool:
    """Whether this process has met the step at another place. Only then is it worth reading further back."""
    if len(_first_places) >= _MOST_REMEMBERED:
        _first_places.clear()
    return _first_places.setdefault(step, place) != place


def _period_in(groups: list[Message], prints: Fingerprints) -> int:
    steps = [
        prints.of(b"%d/%d" % (action_of(reply, prints), _step_result(outcome, reply, b"%d" % place, prints)))
        for place, (outcome, reply) in enumerate(zip(groups[::2], groups[1::2], strict=False))
    ]
    return period_of(steps[::-1])


def _put_before(group: Message, message: Message) -> None:
    group.text[:0] = message.text
    group.calls[:0] = message.calls
    group.results[:0] = message.results
    group.answered[:0] = message.answered
    group.unread |= message.unread


def _turn(conversation: Conversation, reply: Message, action: int, agent: bytes, prints: Fingerprints) -> int:
    """Without ids of their own, the steps of agents that act alike would be linked into one another's chains."""
    ids = [call.id for call in reply.calls]
    task = b"" if any(len(each) >= _LEAST_ID for each in ids) else _task(conversation)
    return prints.of(agent, b"%d" % action, task, *ids)


def _step_result(outcome: Message, reply: Message, place: bytes, prints: Fingerprints) -> int:
    # The Vercel AI SDK sends reasoning and text by reference, which hides nothing if each result has its call.
    outcome.unread |= reply.unread and not 0 < len(outcome.results) <= len(reply.calls)
    return _result(outcome, [call.id for call in reply.calls], place, prints)


def _result(outcome: Message, ids: list[bytes], place: bytes, prints: Fingerprints) -> int:
    """Content that could not be read counts as new, so that it never stops a run as a loop."""
    pieces = sorted([_quiet(result, ids) for result in outcome.results]) or [_quiet(b"".join(outcome.text), ())]
    return prints.of(*pieces, place if outcome.unread else b"")


def _sorted(arguments: bytes) -> bytes:
    """A model may give the same arguments in another order, or with other spaces."""
    if len(arguments) <= _MOST_SORTED and arguments.startswith(b"{"):
        try:
            return _encode_sorted(msgspec.json.decode(arguments))
        except UNREADABLE:
            pass
    return arguments


def _quiet(result: bytes, ids: Sequence[bytes]) -> bytes:
    """A result without what the agent's own program added to it, and without the id of its call."""
    if head := _HEAD_NOISE.match(result):
        result = (head[1] or b"") + result[head.end() :]
    if tail := _TAIL_NOISE.search(result, max(len(result) - _ENDS, 0)):
        result = result[: tail.start()] + result[tail.end() :]
    result = result.strip()
    end = len(result)
    while result.endswith(_REMINDER_END, 0, end) and (start := result.rfind(_REMINDER, 0, end)) >= 0:
        end = start
        while end and result[end - 1] in b" \n":
            end -= 1
    result = result[:end]
    if len(result) <= _MOST_SEARCHED:
        for call_id in ids[:MAX_TOOLS]:
            if len(call_id) >= _LEAST_ID:
                result = result.replace(call_id, b"")
    return result
