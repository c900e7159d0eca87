"""Checks a chat's messages and tools, and brings them into the form that chat templates expect."""

import copy
import json
from collections.abc import Callable
from typing import Any

Message = dict[str, Any]
ROLES = ("system", "developer", "user", "assistant", "tool")


def given_keys(record: dict[str, Any], ignored: list[str]) -> dict[str, Any]:
    """A table that is exported as JSON has null wherever a row lacks a column."""
    return {key: value for key, value in record.items() if value is not None and key not in ignored}


def decoded(value: Any, name: str) -> Any:
    """OpenAI's format, and tables, hold nested values as strings of JSON."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except json.JSONDecodeError as error:
        raise ValueError(f"{name} is a string, but not JSON at its character {error.pos + 1} ({error.msg})") from error


def function_of(call_or_tool: dict[str, Any]) -> dict[str, Any]:
    function = call_or_tool.get("function")
    return function if isinstance(function, dict) else call_or_tool


def with_arguments(message: Message, change: Callable[[Any], Any]) -> Message:
    """A copy in which each call has other arguments."""
    changed = copy.deepcopy(message)
    for function in map(function_of, changed["tool_calls"]):
        function["arguments"] = change(function["arguments"])
    return changed


def objects_in(value: Any, name: str) -> list[dict[str, Any]]:
    items = decoded(value, name) or []
    if isinstance(items, list):
        items = [decoded(item, f"an item of {name}") for item in items]
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise ValueError(f"{name} must be a list of objects")
    return items


def checked_tools(value: Any) -> list[dict[str, Any]] | None:
    tools = objects_in(value, '"tools"')
    for function in map(function_of, tools):
        if "parameters" in function:
            function["parameters"] = decoded(function["parameters"], 'a tool\'s "parameters"')
    return tools or None


def checked_calls(value: Any, number: int) -> list[dict[str, Any]]:
    calls = objects_in(value, f'"tool_calls" of message {number}')
    for function in map(function_of, calls):
        name = f'"arguments" in message {number}'
        arguments = decoded(function.get("arguments"), name)
        if not isinstance(arguments, dict | None):
            raise ValueError(f"{name} must be an object, or a string with the JSON of one")
        function["arguments"] = arguments or {}
    return calls


def checked_messages(messages: Any, ignored: list[str]) -> list[Message]:
    if not isinstance(messages, list):
        raise ValueError('"messages" must be a list')
    checked = []
    for number, message in enumerate(messages, 1):
        role = message.get("role") if isinstance(message, dict) else None
        if not isinstance(role, str) or role.strip().lower() not in ROLES:
            given = "" if role is None else f", but has {role!r}"
            raise ValueError(f'message {number} needs a "role", one of {", ".join(ROLES)}{given}')
        message = given_keys(message, [key for key in ignored if key != "content"]) | {"role": role.strip().lower()}
        is_answer = message["role"] == "assistant"
        if message.get("weight") in ("0", "1"):
            message["weight"] = int(message["weight"])
        if message.get("weight", 0) not in ((0, 1) if is_answer else (0,)):
            allowed = "an answer's may be 0 or 1" if is_answer else "only answers are learned"
            raise ValueError(f'message {number} has the "weight" {json.dumps(message["weight"])}, but {allowed}')
        # Templates take even an empty list for calls.
        if calls := checked_calls(message.pop("tool_calls", None), number):
            message = {"content": "", **message, "tool_calls": calls}
        elif is_answer and not message.get("content"):
            raise ValueError(f"message {number} is an empty answer")
        if not isinstance(message.get("content"), str):
            raise ValueError(f'message {number} needs a string as its "content"')
        checked.append(message)
    return checked
