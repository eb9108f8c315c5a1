"""Render a conversation with a chat template, and find which of its tokens the assistant would have generated.

Most templates do not mark those, and many render a turn differently once another follows it. So each turn is found by
rendering the whole conversation again with a placeholder in its place, and seeing which text has changed.
"""

import bisect
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import oarlock
from oarlock.tasks.text.chat.formats import Conversation, Message
from oarlock.tasks.text.huggingface.model import LanguageModel

PLAIN = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_START = "{{ bos_token }}"
_PLACEHOLDER = "\U000f0a11\U000f0a12"
_ASKED: Message = {"role": "user", "content": "Hello"}
_ANSWERED: Message = {"role": "assistant", "content": _PLACEHOLDER}
_NAME_ONE = "give one with --set template=FILE.jinja, or --set template=plain"
Span = tuple[int, int]


def _read(given: str) -> str:
    if given == "plain" or "{%" in given or "{{" in given:
        return PLAIN if given == "plain" else given
    try:
        return Path(given).expanduser().read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "it is not UTF-8"
        raise oarlock.BadInput(
            f"cannot read template={given}: {cause}; name a Jinja file, or plain"
        ) from None


def _shared_start(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (these are not paths)


class Template:
    """A chat template. It is set on the tokenizer, so that an export renders what was trained on."""

    def __init__(self, model: LanguageModel, given: str | None) -> None:
        tokenizer: Any = model.tokenizer
        self._model, self._tokenizer = model, tokenizer
        if not tokenizer.is_fast:
            raise oarlock.BadInput(
                f"the tokenizer of {model.name} cannot tell where tokens lie; give it a tokenizer.json"
            )
        if given is not None:
            tokenizer.chat_template = _read(given)
        if not tokenizer.chat_template:
            raise oarlock.BadInput(
                f"{model.name} has no chat template; use its instruction-tuned version, or {_NAME_ONE}"
            )
        self._special = {
            number for number, token in tokenizer.added_tokens_decoder.items() if token.content.strip()
        }
        start = model.special_tokens[0]
        if model.encode([self._probe([_ASKED])])[0][: len(start)] != start:
            own = tokenizer.chat_template
            tokenizer.chat_template = (
                _START + own if isinstance(own, str) else {name: _START + own[name] for name in own}
            )
        asked, prompted = self._probe([_ASKED]), self._probe([_ASKED], add_generation_prompt=True)
        self._header = prompted[_shared_start(asked, prompted) :]
        # Without a generation prompt, the answer follows the user's turn, and any space between is the model's.
        tail = asked.rpartition(_ASKED["content"])[2]
        if not self._header and self._probe([_ASKED, _ANSWERED]).partition(_PLACEHOLDER)[0].rstrip() == asked:
            self._header = tail
        self._closing, end = self._find_closing()
        self.end_of_turn: int = model.end_of_text() if end is None else end
        self._adds_end = end is None

    def _find_closing(self) -> tuple[str, int | None]:
        """The text that ends the assistant's turn, and its last token if that is a special one."""
        before, is_shown, closing = self._probe([_ASKED, _ANSWERED]).partition(_PLACEHOLDER)
        if not is_shown:
            raise oarlock.BadInput(f"the chat template leaves the assistant's text out; {_NAME_ONE}")
        ids, spans = self._tokens(closing := closing.strip())
        if (last := next((place for place, each in enumerate(ids) if each in self._special), None)) is None:
            return closing, None
        # More special tokens belong to it if they also come in mid-conversation, and do not open a turn.
        between = self._probe([_ASKED, _ANSWERED, _ASKED]).partition(_PLACEHOLDER)[2].lstrip()
        opening = self._tokens(before.rpartition(_ASKED["content"])[2].lstrip())[0][1:]
        for place in range(last + 1, len(ids)):
            if ids[place] not in self._special.difference(opening) or not between.startswith(
                closing[: spans[place][1]]
            ):
                break
            last = place
        return closing[: spans[last][1]], ids[last]

    def _probe(self, messages: list[Message], **options: Any) -> str:
        try:
            return self._render(messages, options)
        except oarlock.BadInput as error:
            raise oarlock.BadInput(
                f"{str(error).rpartition(';')[0]}, for a plain question and answer; {_NAME_ONE}"
            ) from None

    def _render(self, messages: list[Message], options: dict[str, Any]) -> str:
        try:
            return str(self._tokenizer.apply_chat_template(messages, **options | {"tokenize": False}))
        except Exception as error:  # a template may raise anything
            raise oarlock.BadInput(
                f"the chat template fails ({' '.join(str(error).split())[:200]}); repair or remove the line"
            ) from None

    def _tokens(self, text: str) -> tuple[list[int], list[Span]]:
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return encoded["input_ids"], encoded["offset_mapping"]

    def encode(self, conversation: Conversation) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Return the conversation's token ids, and a mask of those to train on."""
        messages, options = conversation.messages, conversation.options
        text = self._render(messages, options)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise oarlock.BadInput(
                f"{text[error.start]!a} is half of a character; repair or remove the line"
            ) from None
        self._check_nothing_is_lost(conversation, text)
        ids, spans = self._tokens(text)
        starts, ends = [each[0] for each in spans], [each[1] for each in spans]
        trained, earliest = np.zeros(len(ids) + 1, bool), 0
        for place in conversation.trained:
            start, end = self._turn(conversation, place, text, earliest)
            first, last = bisect.bisect_right(ends, start), bisect.bisect_left(starts, end)
            # A tool call may have another end-of-turn token, whose last letters are the usual one's.
            if not (first < last and ids[last - 1] in self._special and ends[last - 1] > end):
                last = self._after_closing(text, end, ids, starts)
            if self._adds_end and place == conversation.trained[-1] and ids[last - 1] not in self._special:
                ids = [*(ids if place == len(messages) - 1 else ids[:last]), self.end_of_turn]
                last = len(ids)
            trained[first:last], earliest = True, end
        self._model.check_ids([ids])
        trained[0] = False
        return np.array(ids), trained[: len(ids)]

    def _check_nothing_is_lost(self, conversation: Conversation, text: str) -> None:
        if (
            "tools" in (options := conversation.options)
            and self._render(conversation.messages, options | {"tools": None}) == text
        ):
            raise oarlock.BadInput(
                'the chat template leaves "tools" out; remove them, or give one with --set template=FILE'
            )
        for place, message in enumerate(conversation.messages):
            if message.get("tool_calls"):
                without = {key: each for key, each in message.items() if key != "tool_calls"}
                what, changed = "tool calls", without
            elif message["role"] not in ("user", "assistant") and message["content"].strip() not in text:
                what, changed = f"{message['role']} messages", message | {"content": _PLACEHOLDER}
            else:
                continue
            if self._with(conversation, place, changed) == text:
                raise oarlock.BadInput(
                    f"the chat template leaves {what} out; remove them, or {_NAME_ONE.partition(',')[0]}"
                )

    def _with(self, conversation: Conversation, place: int, message: Message) -> str | None:
        messages = conversation.messages
        try:
            return self._render([*messages[:place], message, *messages[place + 1 :]], conversation.options)
        except oarlock.BadInput:
            return None

    def _turn(self, conversation: Conversation, place: int, text: str, earliest: int) -> Span:
        """Find an assistant's turn in `text`: from after the generation prompt to the end-of-turn token."""
        has_calls = "tool_calls" in conversation.messages[place]
        # Without its calls, a turn's results may be left out too.
        if has_calls and (span := self._by_prefixes(conversation, place, text)):
            return span
        if not (other := self._with(conversation, place, _ANSWERED)) or _PLACEHOLDER not in other:
            if span := self._by_prefixes(conversation, place, text):
                return span
            raise oarlock.BadInput(
                f"cannot tell where the chat template puts message {place + 1}; repair or remove the line"
            )
        before, _, after = other.partition(_PLACEHOLDER)
        start = _shared_start(text, before)
        end = len(text) - _shared_start(text[start:][::-1], after[::-1])
        # What a template puts between the two, such as an empty thought, is the model's to generate.
        if self._header and (header := text.rfind(self._header, earliest, start)) >= 0:
            asked = str(conversation.messages[place - 1]["content"]).strip()
            if not (place and asked and asked in text[header + len(self._header) : start]):
                start = header + len(self._header)
        return start, end

    def _by_prefixes(self, conversation: Conversation, place: int, text: str) -> Span | None:
        messages, options = conversation.messages, conversation.options
        try:
            prompt = self._render(messages[:place], options | {"add_generation_prompt": True})
            through = self._render(messages[: place + 1], options).rstrip()
        except oarlock.BadInput:
            return None
        if not (text.startswith(prompt) and text.startswith(through) and len(through) > len(prompt)):
            return None
        closing = through.rfind(self._closing, len(prompt)) if self._closing else -1
        return len(prompt), closing if closing >= 0 else len(through) - 1

    def _after_closing(self, text: str, end: int, ids: list[int], starts: list[int]) -> int:
        """The number of the first token after the end of the turn whose text stops at `end`."""
        next_word = len(text) - len(text[end:].lstrip())
        if self._closing and text.startswith(self._closing, next_word):
            return bisect.bisect_left(starts, next_word + len(self._closing))
        following = bisect.bisect_right(starts, next_word) - 1
        if next_word < len(text) and ids[following] in self._special:
            return following + 1
        return bisect.bisect_left(starts, end)
