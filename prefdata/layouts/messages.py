"""Chat messages, in the spellings that data sets use."""

import json
import re
from typing import Any

from prefdata.io.limits import BadRow
from prefdata.io.values import ROLE_KEYS, decoded, is_message, text_of
from prefdata.table.conversation import Conversation, Message
from prefdata.table.reasoning import in_tags

_CALLS = ("function_call", "tool_call")  # Roles whose content is a call: ShareGPT's and ms-swift's.
_ROLES = {
    spelling: role
    for role, spellings in {
        "system": ("system",),
        "developer": ("developer",),
        "user": ("user", "human", "prompter"),
        "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai", *_CALLS),
        "tool": ("tool", "function", "observation", "ipython", "tool_response"),
    }.items()
    for spelling in spellings
}
_CONTENT_KEYS = ("content", "value", "text", "parts")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# The keys under which an object that is no message holds its text.
_TEXT_KEYS = {
    "assistant": ("response", "text", "content", "answer", "completion", "output", "message"),
    "user": ("full_text", "text", "content", "prompt", "question"),
}

_TURN_MARK = re.compile(r"\n?<extra_id_1>(User|Assistant)\n")
_SAVED_OBJECTS = re.compile(r"""\s*(?:array\()?\[?\s*\{\s*["']\w+["']\s*:""")
_SAVED_MARK = re.compile(
    rf"""["'](?:role|from)["']\s*:\s*["'](?:{"|".join(_ROLES)})["']"""
    r"""|["']type["']\s*:\s*["']text["']""",
    re.IGNORECASE,
)


def is_part(value: Any) -> bool:
    """A piece of one message's content. Bedrock's and Vertex's have no `type`."""
    return isinstance(value, dict) and ("type" in value or list(value) == ["text"])


def is_saved_messages(value: Any) -> bool:
    """Whether this text is a list of messages or parts, as a CSV cell holds one."""
    return isinstance(value, str) and bool(
        _SAVED_OBJECTS.match(value) and _SAVED_MARK.search(value)
    )


def marked_turns(text: str) -> Conversation:
    """Split a prompt of HelpSteer 2, in which `<extra_id_1>` starts each turn but the first."""
    parts = ["User", *_TURN_MARK.split(text)]
    return tuple(map(Message, map(str.lower, parts[::2]), parts[1::2]))


def text_keys(value: Any, role: str) -> list[str]:
    """Where an object that is no message holds its text, the likeliest key first."""
    is_holder = isinstance(value, dict) and "role" not in value
    return [key for key in _TEXT_KEYS[role] if key in value] if is_holder else []


def held_text(holder: dict[str, Any], key: str, but: str = "") -> Any:
    """What an object holds under this key, with any reasoning or calls that stand beside it."""
    beside = {
        name: holder[name]
        for name in (*_REASONING_KEYS, "tool_calls")
        if name != but and holder.get(name)
    }
    held = holder[key]
    is_in_parts = key == "content" and isinstance(held, list) and all(map(is_part, held))
    is_reply = is_in_parts or (beside and isinstance(held, str))
    return {"role": "assistant", "content": held, **beside} if is_reply else held


def conversation_of(value: Any, role: str, name: str) -> Conversation:
    """Read messages. Text is one message with this `role`."""
    if isinstance(value, str):
        return (Message(role, value),)
    if isinstance(value, dict):
        if "messages" in value:
            return conversation_of(value["messages"], role, name)
        keys = [] if is_message(value) or "type" in value else text_keys(value, role)
        if len(keys) == 1:
            held = held_text(value, keys[0]) if role == "assistant" else value[keys[0]]
            return conversation_of(held, role, name)
        value = [value]
    if not isinstance(value, list):
        return (Message(role, text_of(value, name)),)
    if all(map(is_message, value)):
        return _messages_of(value, name)
    # Several texts with no `type` could as well be several responses.
    if all(is_part(item) and ("type" in item or len(value) == 1) for item in value):
        thoughts, said = _apart(value, name)
        return (
            Message(
                role, content_of(said, name), (("reasoning_content", thoughts),) if thoughts else ()
            ),
        )
    raise BadRow(f"{name} holds neither text nor messages with a `role` and `content`")


def _messages_of(items: list[dict[str, Any]], name: str) -> Conversation:
    messages: list[Message] = []
    for item in items:
        message = _message_of(item, name)
        # ms-swift lists a turn's text and each of its calls apart.
        if item.get("role") == "tool_call" and messages and messages[-1].role == "assistant":
            message = _with_calls_of(messages.pop(), message)
        messages.append(message)
    return tuple(messages)


def _with_calls_of(turn: Message, call: Message) -> Message:
    fields = dict(turn.fields)
    calls = [
        entry
        for each in (fields, dict(call.fields))
        for entry in json.loads(each.get("tool_calls", "[]"))
    ]
    if calls:
        fields["tool_calls"] = json.dumps(calls, ensure_ascii=False)
    return turn._replace(fields=tuple(fields.items()))


def _message_of(item: dict[str, Any], name: str) -> Message:
    role, content = item.get("role"), item.get("content")
    if len(item) == 2 and isinstance(content, str) and role in ("user", "assistant", "system"):
        return Message(role, content)

    item = {str(key).casefold(): value for key, value in item.items()}
    spelling = str(_first(item, ROLE_KEYS)).strip().casefold()
    if spelling not in _ROLES:
        raise BadRow(f"{name} has a message with the unknown role {spelling[:40]!r}")
    content, calls = _first(item, _CONTENT_KEYS), _first(item, ("tool_calls", "function_call"))
    if spelling in _CALLS:
        content, calls = "", calls or content or ""
    thoughts, content = _apart(content, name)
    content = content_of(content, name)
    if calls is None and len(item) > 1 and not any(key in item for key in _CONTENT_KEYS):
        raise BadRow(f"{name} has a message with no `content`")
    fields = {
        "name": text_of(item.get("name"), name),
        "reasoning_content": text_of(_first(item, _REASONING_KEYS), name) or thoughts,
        "tool_call_id": text_of(item.get("tool_call_id"), name),
        "tool_calls": function_list(calls, f"a tool call in {name}"),
    }
    if reasoning := fields["reasoning_content"]:  # It may stand in the text too, in tags.
        content = content.removeprefix(in_tags(reasoning, ""))
    return Message(_ROLES[spelling], content, tuple((k, v) for k, v in fields.items() if v))


def function_list(value: Any, name: str) -> str | None:
    """Tool definitions or calls as JSON, in the form that transformers' templates expect."""
    value = decoded(value, name)
    entries = []
    for entry in value if isinstance(value, list) else [value] if value else []:
        entry = decoded(entry, name)
        if not isinstance(entry, dict):
            raise BadRow(f"{name} is not an object")
        if "function" not in entry:
            entry = {"type": "function", "function": entry}
        function = entry["function"]
        if not isinstance(function, dict):
            raise BadRow(f"{name} has no `function` object")
        if isinstance(function.get("arguments"), str):
            arguments = decoded(function["arguments"], f"the arguments of {name}") or {}
            entry = entry | {"function": function | {"arguments": arguments}}
        entries.append(entry)
    return json.dumps(entries, ensure_ascii=False, default=str) if entries else None


def _apart(content: Any, name: str) -> tuple[str, Any]:
    """The text of the parts that hold reasoning, and the other parts."""
    parts = content.get("parts") if isinstance(content, dict) else content
    if not isinstance(parts, list):
        return "", content
    thoughts = [
        part
        for part in parts
        if isinstance(part, dict)
        and (part.get("thought") is True or part.get("type") in _REASONING_KEYS)
    ]
    texts = (content_of(_first(part, (*_REASONING_KEYS, "text")), name) for part in thoughts)
    return "".join(texts), [part for part in parts if part not in thoughts]


def content_of(value: Any, name: str) -> str:
    """The text of a scalar, of a list of parts, or of Vertex's object that holds such a list."""
    if isinstance(value, dict) and "parts" in value:
        value = value["parts"]
    if not isinstance(value, list):
        return text_of(value, f"a message of {name}")
    texts = []
    for part in value:
        if isinstance(part, dict):
            kind = part.get("type") or ("text" if "text" in part else next(iter(part), "unknown"))
            if kind not in ("text", "input_text", "output_text"):
                raise BadRow(
                    f"{name} has a part of type {str(kind)[:40]!r}; only text is supported"
                )
            if not any(key in part for key in _CONTENT_KEYS):
                raise BadRow(f"{name} has a text part with no `text`")
            part = _first(part, ("text", *_CONTENT_KEYS))
        texts.append(text_of(part, f"a part of {name}"))
    return "".join(texts)


def _first(item: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((item[key] for key in keys if item.get(key) is not None), None)
