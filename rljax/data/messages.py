"""Conversations as chat templates expect them, however the file stored them."""

import re
from collections.abc import Mapping
from typing import Any

from rljax.data.rows import as_text, unquoted, without_nulls
from rljax.errors import InputError
from rljax.task import Message, Text

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_SPELT_OUT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")


def text_or_messages(value: Any, column: str) -> Text:
    if isinstance(value, str) and _SPELT_OUT.match(value):
        value = unquoted(value)
        if isinstance(value, str):
            raise InputError(f"{column!r} looks like a list of messages but is not valid JSON")
    if isinstance(value, list):
        return [_message(item, column) for item in value]
    if isinstance(value, Mapping | bytes):
        raise InputError(f"{column!r} must be text or a list of messages, not {value!r:.60}")
    return _checked(as_text(value), column)


def _message(item: Any, column: str) -> Message:
    message = without_nulls(unquoted(item))
    if isinstance(message, dict):
        if message.keys() >= {"from", "value"}:
            role = _SHAREGPT_ROLES.get(str(message["from"]), message["from"])
            message = {"role": role, "content": message["value"]}
        if "tool_calls" in message:
            message.setdefault("content", "")
        if isinstance(message.get("role"), str) and "content" in message:
            return {**message, "content": _content(message["content"], column)}
    raise InputError(f"each message in {column!r} needs a role and content, unlike {item!r:.60}")


def _content(content: Any, column: str) -> str:
    """Typed parts are joined, because text-only chat templates take a string."""
    if isinstance(content, list):
        if not all(isinstance(part, dict) and "text" in part for part in content):
            raise InputError(f"a message in {column!r} has a part that is not text")
        content = "".join(as_text(part["text"]) for part in content)
    return _checked(as_text(content), column)


def _checked(text: str, column: str) -> str:
    """JSON can spell half an emoji, which would crash the tokenizer with no line number."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{column!r} has the broken character {text[error.start]!a}") from None
    return text
