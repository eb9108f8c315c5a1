"""Turn a record in any of the usual formats into conversations of `messages`, as chat templates take them."""

import contextlib
import json
import unicodedata
from dataclasses import dataclass, field
from typing import Any

import oarlock

Message = dict[str, Any]
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
}
_ROLES |= {"function_call": "assistant", "observation": "tool", "function": "tool"}
_KNOWN = ("system", "developer", "user", "assistant", "tool", "ipython")
_LISTS = ("messages", "conversations", "conversation")
_QUESTIONS = ("instruction", "prompt", "question", "input", "context")
_ANSWERS, _SYSTEMS = ("completion", "output", "response"), ("system", "system_prompt")
_FORMATS = 'give it "messages", "prompt" and "completion", "conversations", '
_FORMATS += '"instruction" and "output", or "chosen" and "rejected"'


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    trained: list[int]
    """The places of the assistant's turns to learn from."""
    options: dict[str, Any] = field(default_factory=dict)
    """For the template, such as the tools."""


def is_preference(record: Any) -> bool:
    return isinstance(record, dict) and any(record.get(name) is not None for name in ("chosen", "rejected"))


def conversations(record: Any) -> list[Conversation]:
    """Return a record's conversation, or its chosen and rejected ones. The caller adds the line to errors."""
    if not isinstance(record, dict):
        raise oarlock.BadInput('not a JSON object; write each line as {"messages": [...]}')
    # pandas writes an empty cell as NaN.
    record = {key: value for key, value in record.items() if value is not None and value == value}
    options = _decoded(record.get("chat_template_kwargs")) or {}
    tools = _decoded(record.get("tools"))
    if not isinstance(options, dict) or (tools and not isinstance(tools, list)):
        raise oarlock.BadInput(
            '"tools" should be a list, and "chat_template_kwargs" an object; repair the line'
        )
    options = options | ({"tools": tools} if tools else {})
    if record.get("label") in (False, "False", "false") and isinstance(record["label"], bool | str):
        raise oarlock.BadInput(
            'its "label" marks a bad answer; remove such records, or pair them as "chosen" and "rejected"'
        )
    if is_preference(record):
        prompt, answers = _pair(record)
        return [_conversation(prompt, each, options, record) for each in answers]
    talk = next((name for name in _LISTS if name in record), None)
    answer = next((name for name in _ANSWERS if name in record), None)
    if talk and (turns := _turns(record, talk, None)) and not (answer and turns[-1]["role"] != "assistant"):
        return [_conversation([], turns, options, record)]
    if prompt := _prompt(record):
        return [_conversation(prompt, _turns(record, answer or _ANSWERS[0], "assistant"), options, record)]
    if "text" in record:
        raise oarlock.BadInput(
            'it has plain "text", and no conversation; train on that with oarlock train text'
        )
    raise oarlock.BadInput(f"no conversation among {list(record)[:8]}; {_FORMATS}")


def unread(record: dict[str, Any]) -> list[str]:
    """Return the record's fields that no format uses."""
    known = {
        *_LISTS,
        *_ANSWERS,
        *_QUESTIONS,
        *_SYSTEMS,
        "chosen",
        "rejected",
        "history",
        "tools",
        "chat_template_kwargs",
    }
    return [name for name in record if name not in known]


def _pair(record: dict[str, Any]) -> tuple[list[Message], list[list[Message]]]:
    """The prompt, and the two answers without it."""
    answers = [_turns(record, name, "assistant") for name in ("chosen", "rejected")]
    differing = (place for place, (a, b) in enumerate(zip(*answers, strict=False)) if a != b)
    shared = answers[0][: next(differing, min(map(len, answers)) - 1)]
    # Both answers often begin with the prompt, whether or not it is also given by itself.
    asked = [each["content"].strip() for each in shared if each["role"] == "user"]
    prompt = [] if asked and "messages" in record and "prompt" not in record else _prompt(record)
    if asked and all(each["content"].strip() in asked for each in prompt if each["role"] == "user"):
        prompt = [each for each in prompt if each["role"] == "system" != shared[0]["role"]]
    if not any(each["role"] == "user" for each in (*prompt, *shared)):
        raise oarlock.BadInput(
            'the pair has no prompt; give it a "prompt", or write both answers as lists of messages'
        )
    return prompt + shared, [each[len(shared) :] for each in answers]


def _prompt(record: dict[str, Any]) -> list[Message]:
    """Return a record's prompt as messages. An instruction and its input are joined by a blank line."""
    given = [_turns(record, name, "user") for name in _QUESTIONS if name in record]
    if not given or any(len(each) > 1 for each in given):
        name = next((name for name in _LISTS if name in record), None)
        return max(given, key=len) if given else _turns(record, name, None) if name else []
    history = _decoded(record.get("history")) or []
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise oarlock.BadInput('"history" should be a list of [question, answer] pairs; repair the line')
    earlier = [
        _message({"role": role, "content": text})
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    texts = dict.fromkeys(turn["content"] for (turn,) in given if turn["content"].strip())
    return [*earlier, given[0][0] | {"content": "\n\n".join(texts)}]


def _conversation(
    prompt: list[Message], rest: list[Message], options: dict[str, Any], record: dict[str, Any]
) -> Conversation:
    system = next((name for name in _SYSTEMS if record.get(name)), None)
    if system and not any(each["role"] == "system" for each in (*prompt, *rest)):
        prompt = [{"role": "system", "content": _text(record[system], system)}, *prompt]
    messages = [{key: value for key, value in each.items() if key != "weight"} for each in (*prompt, *rest)]
    trained = [
        place
        for place, each in enumerate(rest, len(prompt))
        if each["role"] == "assistant" and each.get("weight", 1)
    ]
    return Conversation(messages, trained, options)


def _turns(record: dict[str, Any], name: str, role: str | None) -> list[Message]:
    """Return a field as messages. A plain string is one message from `role`."""
    if name not in record:
        raise oarlock.BadInput(f"no {name!r} among {list(record)[:8]}; {_FORMATS}")
    value = _decoded(record[name])
    if role and not (
        isinstance(value, list)
        and value
        and all(isinstance(each, dict) and each.keys() & {"role", "from"} for each in value)
    ):
        value = record[name]
    if role and isinstance(value, str | int | float):
        return [{"role": role, "content": _text(value, name)}]
    if not (turns := [value] if role and isinstance(value, dict) else value) or not isinstance(turns, list):
        raise oarlock.BadInput(
            f'{name!r} should be a list of messages, as in [{{"role": "user", "content": "Hi"}}]'
        )
    return list(map(_message, turns))


def _message(turn: Any) -> Message:
    if not isinstance(turn, dict) or not isinstance(given := turn.get("role", turn.get("from")), str):
        raise oarlock.BadInput(
            f'the message {_shown(turn)} has no role; write it as {{"role": "user", "content": "Hi"}}'
        )
    if (role := _ROLES.get(given.strip().lower(), given.strip().lower())) not in _KNOWN:
        raise oarlock.BadInput(f"the role {given!r} is unknown; use system, user, assistant or tool")
    message = {
        key: value for key, value in turn.items() if key not in ("from", "value") and value is not None
    }
    content, calls = (
        turn.get("content", turn.get("value")),
        message.pop("tool_calls", None) or message.pop("function_call", None),
    )
    if given == "function_call":
        content, calls = None, content
    if content is None and not calls:
        raise oarlock.BadInput(f'a message of the {role} has no "content"; add its text, or remove it')
    if message.get("weight", 1) not in (0, 1):
        raise oarlock.BadInput(f'a message has the "weight" {_shown(message["weight"])}; use 0 or 1')
    message |= {"role": role, "content": _text("" if content is None else content, "content")}
    if calls := _decoded(calls):
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    return message


def _call(call: Any) -> dict[str, Any]:
    """Normalise a tool call. Templates take its arguments as an object, where OpenAI's files have a string."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise oarlock.BadInput(
            f'the tool call {_shown(call)} has no name; write {{"function": {{"name": ..., "arguments": ...}}}}'
        )
    function = {"name": function["name"], "arguments": _decoded(function.get("arguments")) or {}}
    return {"type": "function", **({"id": call["id"]} if call.get("id") else {}), "function": function}


def _text(content: Any, name: str) -> str:
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    if isinstance(content, bool) or not isinstance(content, str | int | float):
        raise oarlock.BadInput(
            f"{name!r} is {_shown(content)}, and chat takes only text; repair or remove the line"
        )
    return unicodedata.normalize("NFC", str(content).replace("\r\n", "\n"))


def _decoded(value: Any) -> Any:
    """Parse a string that holds JSON, as CSV cells do for lists and objects. Other values stay as they are."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _shown(value: Any) -> str:
    return json.dumps(value, default=repr)[:60]
