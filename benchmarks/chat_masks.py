"""`chat`'s trained tokens on the real templates that TRL ships, against TRL's copies of them with generation marks.

No such model's tokenizer is needed: SmolLM2's gets each template's special tokens. Where the marked copy renders other
text than the original, the copy itself is used, whose marks `chat` does not read. Spaces around a turn are ignored.
"""

import argparse
import copy
import itertools
import re
from collections import Counter

import environments

import oarlock
from oarlock.tasks.text.chat import formats
from oarlock.tasks.text.chat.template import Template
from oarlock.tasks.text.huggingface.model import LanguageModel

SPECIAL = (
    r"<\|[\w.]+\|?>|<\w+\|>|<｜[^<>]+｜>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</s>|</?(?:assistant|think)>"  # noqa: RUF001
)
USER, SYSTEM = {"role": "user", "content": "Is 7 prime?"}, {"role": "system", "content": "Be brief."}
CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "factor", "arguments": {"number": 7}}}
PARAMETERS = {"type": "object", "properties": {"number": {"type": "integer", "description": "To factor"}}}
TOOL = {
    "type": "function",
    "function": {"name": "factor", "description": "Factors", "parameters": PARAMETERS},
}
RESULT = {"role": "tool", "name": "factor", "tool_call_id": CALL["id"], "content": "[7]"}


def said(content, **more):
    return {"role": "assistant", "content": content, **more}


RECORDS = {
    "one turn": {"messages": [USER, said("Yes.")]},
    "several": {
        "messages": [SYSTEM, USER, said("Yes."), {"role": "user", "content": "Yes."}, said("Is 7 prime?")]
    },
    "tools": {"messages": [USER, said("", tool_calls=[CALL]), RESULT, said("Yes.")], "tools": [TOOL]},
}


def turns(tokenizer, ids, trained):
    runs = itertools.groupby(zip(ids, trained, strict=True), lambda each: bool(each[1]))
    return [
        tokenizer.decode([int(each) for each, _ in run]).strip() for is_trained, run in runs if is_trained
    ]


def compared(model, original, marked, record):
    """Both sides' turns, or None if the template does not take this record."""
    (conversation,), tokenizer = formats.conversations(record), model.tokenizer
    arguments = {"conversation": conversation.messages, **conversation.options}
    try:
        texts = [
            tokenizer.apply_chat_template(chat_template=each, tokenize=False, **arguments)
            for each in (original, marked)
        ]
        theirs = tokenizer.apply_chat_template(
            chat_template=marked, return_assistant_tokens_mask=True, **arguments
        )
    except Exception:
        return None
    try:
        ours = Template(model, original if texts[0] == texts[1] else marked).encode(conversation)
    except oarlock.BadInput as error:
        if "leaves" in str(error):
            return None
        raise
    return turns(tokenizer, *ours), turns(tokenizer, theirs["input_ids"], theirs["assistant_masks"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="of templates; all by default")
    names, counts = parser.parse_args().names, Counter()
    base = LanguageModel("HuggingFaceTB/SmolLM2-135M-Instruct", pretrained=False, dropout=None)
    base.check_ids, plain = lambda ids: None, base.tokenizer
    for path in sorted(environments.packages_of("trl").glob("trl/chat_templates/*_training.jinja")):
        name = path.name.removesuffix("_training.jinja")
        if (names and name not in names) or not (first := path.with_name(f"{name}.jinja")).exists():
            continue
        original, marked = first.read_text(), path.read_text()
        base.tokenizer = copy.deepcopy(plain)
        base.tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
        base.tokenizer.add_tokens(sorted(set(re.findall(SPECIAL, original + marked))), special_tokens=True)
        for kind, record in RECORDS.items():
            try:
                found = compared(base, original, marked, record)
            except oarlock.BadInput as error:
                found = str(error), "no refusal"
            counts[kind, "not taken" if not found else "equal" if found[0] == found[1] else "different"] += 1
            if found and found[0] != found[1]:
                print(f"{name}, {kind}:\n  chat {found[0]}\n  TRL  {found[1]}")
    print(*(f"{kind}: {count} {outcome}" for (kind, outcome), count in sorted(counts.items())), sep="\n")
