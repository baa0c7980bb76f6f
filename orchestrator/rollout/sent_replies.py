"""Recognises the replies that a harness sends back, so that they come out as the sampled tokens."""

from itertools import pairwise

from orchestrator.records import Message
from orchestrator.rollout.chat_model import Reply


class SentReplies:
    """Most clients drop thinking, and none keeps the white space around it. Some also spell
    arguments their own way, rename calls, or put each call straight before its result."""

    def __init__(self) -> None:
        self._sent: dict[str, Message] = {}
        """For the content of each reply, the message that the harness was last sent."""
        self._neighbours: set[tuple[str, str]] = set()
        """The ids of calls that followed each other within a reply."""

    def add(self, reply: Reply) -> None:
        self._sent[reply.content] = reply.message_for_client
        self._neighbours.update(pairwise(_call_ids(reply.message)))

    def restored(self, messages: list[Message], context: list[Message]) -> list[Message]:
        """Puts the context's own replies in the place of those that say the same."""
        restored: list[Message] = []
        own_ids: dict[str, str] = {}
        for number, given in enumerate(self._with_calls_together(messages)):
            message = given
            if given["role"] == "assistant":
                if number < len(context) and self._is_same(given, context[number]):
                    message = context[number]
                own_ids = dict(zip(_call_ids(given), _call_ids(message), strict=True))
            elif own_id := own_ids.get(given.get("tool_call_id", "")):
                message = given | {"tool_call_id": own_id}
            restored.append(message)
        return restored

    def _is_same(self, given: Message, own: Message) -> bool:
        if own["role"] != "assistant" or not (sent := self._sent.get(own["content"])):
            return False
        thinking = given.get("reasoning_content", "").strip()
        is_same = message_key(given) == message_key(own | {"content": sent["content"]})
        return is_same and thinking in ("", sent.get("reasoning_content", "").strip())

    def _with_calls_together(self, messages: list[Message]) -> list[Message]:
        joined: list[Message] = []
        last = None  # the position of the reply, while only its results have followed
        for message in messages:
            if last is not None and self._continues(joined[last], message):
                calls = joined[last]["tool_calls"] + message["tool_calls"]
                joined[last] = joined[last] | {"tool_calls": calls}
                continue
            if message["role"] != "tool":
                last = len(joined) if message.get("tool_calls") else None
            joined.append(message)
        return joined

    def _continues(self, reply: Message, message: Message) -> bool:
        ids = _call_ids(message)
        is_bare = bool(ids) and not (message["content"] or message.get("reasoning_content"))
        return is_bare and (_call_ids(reply)[-1], ids[0]) in self._neighbours


def message_key(message: Message) -> object:
    """Two messages with the same key differ at most in their thinking, ids and outer spaces."""
    calls = [call.get("function") for call in message.get("tool_calls") or ()]
    return message["role"], (message.get("content") or "").strip(), calls, message.get("images")


def _call_ids(message: Message) -> list[str]:
    return [call.get("id", "") for call in message.get("tool_calls") or ()]
