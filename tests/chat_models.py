"""Tiny chat models in folders, small templates with the quirks of real ones, and conversations to train them on."""

import json
import random
from functools import cache
from pathlib import Path

import torch
from language_models import hugging_face

SPECIAL = ["<s>", "</s>", "<|start|>", "<|end|>", "<|call|>", "<|user|>", "<|bot|>"]
TURN = "<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n"
ASKS = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
CHATML = "{% for m in messages %}" + TURN + "{% endfor %}" + ASKS
WORDS = ["row", "the", "boat", "oars", "dip", "and", "rise", "café"]


@cache
def _trained():
    import tokenizers

    own = tokenizers.ByteLevelBPETokenizer()
    own.train_from_iterator([" ".join(WORDS * 3)], 280, special_tokens=SPECIAL, show_progress=False)
    return own.to_str()


def tokenizer(template=CHATML, adds_start=False):
    """Its pad token is its end token."""
    import tokenizers
    import transformers

    own = tokenizers.Tokenizer.from_str(_trained())
    if adds_start:
        own.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return transformers.TokenizersBackend(tokenizer_object=own, chat_template=template, **names)


def save(family="llama", template=CHATML, adds_start=False, folder="tiny", **changes):
    torch.manual_seed(1)
    sizes = {
        "vocab_size": 288,
        "num_hidden_layers": 2,
        "max_position_embeddings": 128,
        "initializer_range": 0.2,
    }
    model = hugging_face(family, **sizes | {"pad_token_id": None, "eos_token_id": 1} | changes)
    model.save_pretrained(folder)
    tokenizer(template, adds_start).save_pretrained(folder)
    return model


def turns(*texts):
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]


def conversations(count, seed=0):
    draw = random.Random(seed)
    return [
        turns(*(" ".join(draw.choices(WORDS, k=draw.randint(1, 6))) for _ in range(draw.choice([2, 4]))))
        for _ in range(count)
    ]


def write(path, records):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join(json.dumps(each) + "\n" for each in records))
    return path


def labelled(messages):
    """CHATML's ids and labels, turn by turn, with none of Oarlock's code."""
    encode, ids, labels = tokenizer().encode, [], []
    for each in messages:
        header, body, rest = (
            encode(f"<|start|>{each['role']}\n"),
            encode(each["content"] + "<|end|>"),
            encode("\n"),
        )
        ids += header + body + rest
        labels += (
            [-100] * len(header)
            + (body if each["role"] == "assistant" else [-100] * len(body))
            + [-100] * len(rest)
        )
    return torch.tensor(ids), torch.tensor(labels)


def log_likelihood(model, messages):
    """Of the assistant's tokens, and their number."""
    ids, labels = labelled(messages)
    logits = model(input_ids=ids[None]).logits[0, :-1]
    return -torch.nn.functional.cross_entropy(logits, labels[1:], reduction="sum"), int((labels >= 0).sum())
