"""Rewrites messages in the shape that a chat template expects."""

from orchestrator.images.messages import with_text_part
from orchestrator.records import Message
from orchestrator.rollout.chat_format import ChatFormat, ThinkingKey
from orchestrator.thinking import THINK_CLOSE, THINK_OPEN, ReplyParts, split_thinking

REASONING = "reasoning_content"


def message_parts(message: Message) -> ReplyParts:
    """The thinking and the answer of an assistant's message, wherever it holds the thinking."""
    parts = split_thinking(message.get("content") or "")
    thoughts = filter(None, [message.get(REASONING), parts.thinking])
    return parts._replace(thinking="\n".join(thoughts))


def with_parts(message: Message, thinking: str, answer: str) -> Message:
    others = {key: value for key, value in message.items() if key != REASONING}
    return others | {"content": answer} | ({REASONING: thinking} if thinking else {})


def with_template_thinking(message: Message, chat_format: ChatFormat) -> Message:
    """Puts a reply's thinking where the template looks for it. A content part is made later, by
    `in_template_shape`, since the calls are adapted first and that takes text."""
    marks = chat_format.thinking
    is_inline = marks.has_think_tags and not marks.key and not message.get(REASONING)
    if message["role"] != "assistant" or is_inline:
        return message
    thinking, answer, _ = message_parts(message)
    if not message.get(REASONING) and answer != message.get("content"):
        thinking, answer = marks.unpadded(thinking, answer)
    if message.get("tool_calls") and answer.strip() and not chat_format.takes_text_beside_calls:
        thinking, answer = "\n\n".join(filter(None, [thinking, answer])), ""
    if not marks.key or not thinking:
        return with_parts(message, "", marks.write(thinking) + answer)
    key: ThinkingKey = "reasoning_content" if marks.key == "part" else marks.key
    return with_thinking_at(key, with_parts(message, "", answer), thinking)


def in_template_shape(messages: list[Message], chat_format: ChatFormat) -> list[Message]:
    has_calls = any(message.get("tool_calls") for message in messages)
    if not chat_format.takes_system or (has_calls and not chat_format.keeps_system_after_calls):
        messages = _without_system_role(messages)
    if chat_format.needs_system:
        messages = with_system_message(messages)
    if chat_format.thinking.key == "part":
        messages = [
            with_thinking_at("part", with_parts(each, "", each["content"]), each[REASONING])
            if each.get(REASONING)
            else each
            for each in messages
        ]
    return list(map(with_text_part, messages)) if chat_format.needs_parts else messages


def with_thinking_at(key: ThinkingKey, message: Message, thinking: str) -> Message:
    answer = message["content"] or ""
    if key == "content":
        return message | {"content": f"{THINK_OPEN}{thinking}{THINK_CLOSE}{answer}"}
    if key == "part":
        thought = {"type": "thinking", "thinking": thinking}
        return message | {"content": [thought, {"type": "text", "text": answer}]}
    return message | {key: thinking}


def with_system_message(messages: list[Message]) -> list[Message]:
    has_one = bool(messages) and messages[0]["role"] == "system"
    return messages if has_one else [{"role": "system", "content": ""}, *messages]


def _without_system_role(messages: list[Message]) -> list[Message]:
    """Puts the text of a system message at the start of the user's next message."""
    rewritten: list[Message] = []
    follows_system = False
    for message in messages:
        is_system = message["role"] == "system"
        if follows_system and (is_system or message["role"] == "user"):
            content = f"{rewritten.pop()['content']}\n\n{message['content']}"
            rewritten.append(message | {"role": "user", "content": content})
        else:
            rewritten.append(message | {"role": "user"} if is_system else message)
        follows_system = is_system
    return rewritten
