"""What a call's admission and its ending say besides money: who called, at which step, and what it left stored."""

from functools import partial

from msgspec.structs import replace

from runbreaker.edge.auth.caller import Caller
from runbreaker.edge.http.traffic import Exchange
from runbreaker.edge.objects.ownership import name_of, record_soon
from runbreaker.log.link import Link
from runbreaker.metering.steps.conversation import Conversation
from runbreaker.metering.steps.last_step import Fingerprints, action_of, kept_name, last_step, tools_of
from runbreaker.metering.steps.reply import KeptReply
from runbreaker.schemas.commands import Admit, Bill, Defer, Settle, Step


class CallNotes:
    """It stays on the caller, where the call's span finds `admit` and `bill`."""

    __slots__ = ("_conversation_id", "_prints", "admit", "bill", "reply")

    def __init__(
        self, link: Link, exchange: Exchange, caller: Caller, admit: Admit, conversation: Conversation | None
    ) -> None:
        """Completes `admit`."""
        self.admit = caller.sign(admit)
        self.bill: Bill | None = None
        self.reply: KeptReply | None = None
        self._prints: Fingerprints | None = None  # kept only if the reply's half step is wanted
        self._conversation_id = b""
        admit.agent_id, admit.trace_id = caller.agent_id, caller.trace_id
        if link.level(admit.org_id) < 2:
            return
        kept_by = conversation.kept_by if conversation else ""
        if kept_by or exchange.request.path.endswith("/responses"):
            self.reply = KeptReply(partial(record_soon, link, admit.org_id), deltas=kept_by == "thread")
        if conversation and caller.run.id and (self.reply or len(conversation.messages) > 1):
            prints = Fingerprints(caller.secret)
            admit.step = last_step(conversation, prints, caller.agent_id)
            if admit.step is None or not admit.step.action:
                self._prints = prints
                self._conversation_id = kept_name(conversation) if kept_by == "conversation" else b""

    def complete(self, ending: Settle | Defer) -> None:
        reply_id, deed = self.reply.end() if self.reply else ("", None)
        if reply_id:
            ending.owns = [name_of(reply_id)]
        if isinstance(ending, Settle):
            if reply_id and deed and (deed.calls or deed.text) and (prints := self._prints):
                turn = prints.of(self._conversation_id or reply_id.encode())
                ending.bill = replace(ending.bill, reply=Step(action_of(deed, prints), turn=turn, tools=tools_of(deed)))
            self.bill = ending.bill
