"""Which tokens are trained on, for each template and each format of data."""

import gzip
import json
import re
from pathlib import Path

import pytest
from chat_models import ASKS, CHATML, TURN, save, tokenizer, turns, write

import oarlock
from oarlock.tasks.text.chat.task import Chat
from oarlock.tasks.text.task import Text

transformers = pytest.importorskip("transformers")

TALK = turns("row", "the boat", "the boat", "row")
CALLS = "<|start|>assistant\n{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}<|call|>"
CALLS += "{% else %}{{ m.content }}<|end|>{% endif %}\n"
CALL = {"type": "function", "function": {"name": "dip", "arguments": {"oars": 2}}}
WITH_TOOL = [
    TALK[0],
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "content": "rise"},
    TALK[1],
]


def by_role(answer, other):
    return (
        "{% for m in messages %}{% if m.role == 'assistant' %}"
        + answer
        + "{% else %}"
        + other
        + "{% endif %}{% endfor %}"
    )


def marked(path="a.jsonl", **options):
    """Each sequence's text, with the trained tokens in brackets."""
    decode, found = tokenizer().decode, []
    for ids, labels in (
        each for sample in Chat(path, "tiny", val_fraction=0, **options).dataset("train") for each in sample
    ):
        tokens = [decode(ids[:1])]
        for number, label in zip([*ids.tolist()[1:], labels[-1]], labels.tolist(), strict=True):
            tokens.append(f"[{decode([number])}]" if label >= 0 else decode([number]))
        found.append("".join(tokens).replace("][", ""))
    return found


@pytest.mark.parametrize(
    ("template", "adds_start", "expected"),
    [
        (
            CHATML,
            False,
            "<|start|>user\nrow<|end|>\n<|start|>assistant\n[the boat<|end|>]\n"
            "<|start|>user\nthe boat<|end|>\n<|start|>assistant\n[row<|end|>]",
        ),
        # The start token is the template's, the tokenizer's, or both.
        *(
            (
                start + by_role(" {{ m.content | trim }} </s>", "Q {{ m.content }}:"),
                adds,
                "<s>Q row:[ the boat </s>]Q the boat:[ row </s>]",
            )
            for start, adds in [("{{ bos_token }}", True), ("", True), ("{{ bos_token }}", False)]
        ),
        # Only the last turn has a thought, and only the whole conversation an end token.
        (
            by_role(
                "<|bot|>{% if loop.last %}(hm){% endif %}{{ m.content }}<|end|>",
                "<|user|>{{ m.content }}<|end|>",
            )
            + "{% if add_generation_prompt %}<|bot|>{% else %}</s>{% endif %}",
            False,
            "<|user|>row<|end|><|bot|>[the boat<|end|>]<|user|>the boat<|end|><|bot|>[(hm)row<|end|>]",
        ),
        # The next role's token ends a turn.
        (
            by_role("<|bot|>{{ m.content }}", "<|user|>{{ m.content }}"),
            False,
            "<|user|>row<|bot|>[the boat<|user|>]the boat<|bot|>[row</s>]",
        ),
        # Two tokens end a turn, and a generation prompt always follows.
        (
            by_role("<|start|>{{ m.content }}<|call|><|end|>", "<|start|>{{ m.content }}<|end|>")
            + "<|start|>",
            False,
            "<|start|>row<|end|><|start|>[the boat<|call|><|end|>]"
            "<|start|>the boat<|end|><|start|>[row<|call|><|end|>]",
        ),
    ],
    ids=range(7),
)
def test_the_assistants_text_and_its_end_are_trained_on(template, adds_start, expected):
    save(template=template, adds_start=adds_start)
    assert marked(write("a.jsonl", [{"messages": TALK}])) == [expected]


def test_tool_calls_are_trained_on_and_their_results_are_not():
    save(template=by_role(CALLS, TURN) + ASKS)
    as_openai = json.loads(json.dumps(WITH_TOOL).replace('{"oars": 2}', json.dumps('{"oars": 2}')))
    first, second = marked(write("a.jsonl", [{"messages": WITH_TOOL}, {"messages": as_openai}]))
    assert first == second
    assert re.findall(r"\[(.*?)\]", first) == [json.dumps(CALL["function"]) + "<|call|>", "the boat<|end|>"]


def test_every_format_and_file_gives_the_same_sample():
    import pyarrow
    from pyarrow import parquet

    save()
    system, (question, answer) = {"role": "system", "content": "dip"}, turns("row\n\nrise", "café")
    records = [
        {"messages": [system, question, answer]},
        {"messages": [system, question, answer | {"content": [{"type": "text", "text": "cafe\u0301"}]}]},
        {"prompt": [system, question], "completion": [answer]},
        {"system": "dip", "prompt": "row\r\n\r\nrise", "completion": "café"},
        {
            "system": "dip",
            "conversations": [{"from": "human", "value": "row\n\nrise"}, {"from": "gpt", "value": "café"}],
        },
        {"system": "dip", "instruction": "row", "input": "rise", "output": "café"},
        {
            "system_prompt": "dip",
            "question": "row",
            "input": float("nan"),
            "context": "rise",
            "response": "café",
        },
        {"messages": [system, question], "completion": json.dumps([answer])},
    ]
    first, *others = marked(write("a.jsonl", records))
    assert others == [first] * 7
    Path("b.json").write_text(json.dumps(records, indent=1), "utf-16")
    Path("c.jsonl.gz").write_bytes(gzip.compress(Path("a.jsonl").read_bytes()))
    Path("d.jsonl.zst").write_bytes(pyarrow.compress(Path("a.jsonl").read_bytes(), "zstd", asbytes=True))
    parquet.write_table(pyarrow.Table.from_pylist([records[0]] * 8), "e.parquet")
    for name in ("b.json", "c.jsonl.gz", "d.jsonl.zst", "e.parquet"):
        assert marked(name) == [first] * 8


def test_only_a_completion_or_an_answer_counts_and_what_is_cut_or_left_out_is_reported(caplog):
    save()
    records = [
        {"prompt": TALK[:3], "completion": TALK[3:]},
        {"messages": [TALK[0], TALK[1] | {"weight": 0}, *TALK[2:]]},
        {"messages": turns("row", "dip " * 80)},
        {"messages": turns("row " * 80, "dip")},
        {"messages": TALK[:1]},
    ]
    first, second, cut = marked(write("a.jsonl", records), context=64)
    assert first == second and first.count("[") == 1 and "<|end|>]" not in cut
    assert "3 conversations" in caplog.text and "1 truncated at 64 tokens; 2 left out" in caplog.text
    assert "⟦row<|end|>⟧" in caplog.text
    pairs = [
        {"prompt": TALK[:3], "chosen": "row", "rejected": "dip"},
        {"chosen": TALK, "rejected": [*TALK[:3], *turns("", "dip")[1:]]},
        {"messages": TALK[:3], "chosen": TALK[3], "rejected": turns("", "dip")[1]},
        {"prompt": "row ", "chosen": TALK, "rejected": [*TALK[:3], *turns("", "dip")[1:]]},
    ]
    assert marked(write("b.jsonl", pairs)) == [first, first.replace("[row", "[dip")] * 4


def test_shards_with_the_hubs_names_keep_their_splits():
    save()
    for count, split in enumerate(("test", "validation", "train"), 1):
        for shard in (0, 1):
            write(f"data/{split}-0000{shard}-of-00002.jsonl", [{"messages": TALK}] * count)
    assert [len(Chat("data", "tiny").dataset(split)) for split in ("train", "val")] == [6, 4]


def test_a_bad_line_gets_its_file_its_number_and_a_fix():
    save(
        template="{% if messages[0].role == 'assistant' %}{{ raise_exception('User first') }}{% endif %}"
        + CHATML
    )
    for record, message in [
        ({"text": "row"}, "oarlock train text"),
        ({"question": "row", "answer": "dip"}, "no 'completion' among"),
        ({"messages": "row"}, "should be a list of messages"),
        ({"messages": [{"role": "asistant", "content": "row"}]}, "the role 'asistant' is unknown"),
        ({"messages": [{"role": "user", "text": "row"}]}, 'has no "content"'),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "takes only text"),
        ({"messages": turns("row", "\ud83d")}, "half of a character"),
        ({"messages": TALK[1:]}, r"the chat template fails \(User first\)"),
        ({"messages": WITH_TOOL}, "leaves tool calls out"),
        ({"messages": TALK, "tools": [CALL]}, 'leaves "tools" out'),
        ({"prompt": "row", "completion": "dip", "label": False}, "marks a bad answer"),
        ({"instruction": "row", "output": "dip", "history": 5}, "list of .question"),
        ({"chosen": "a", "rejected": "b"}, "has no prompt"),
        ({"prompt": "row", "chosen": "a", "rejected": "b"}, "each kind its own run"),
    ]:
        with pytest.raises(oarlock.BadInput, match=f"^a.jsonl, line 2: .*{message}"):
            marked(write("a.jsonl", [{"messages": TALK}, record]))
    with pytest.raises(oarlock.BadInput, match=r"line 1: .* oarlock train chat"):
        Text("a.jsonl").dataset("train")


def test_a_model_without_a_template_needs_one_and_exports_it():
    save(template=None)
    with pytest.raises(oarlock.BadInput, match="template=plain"):
        marked(write("a.jsonl", [{"messages": TALK[:2]}]))
    assert marked(template="plain") == ["User: row\nAssistant:[ the boat</s>]"]
    Path("mine.jinja").write_text(CHATML)
    with oarlock.Engine(Chat("a.jsonl", "tiny", "mine.jinja")) as engine:
        engine.export("out")
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template == CHATML
    assert transformers.GenerationConfig.from_pretrained("out").eos_token_id == [1, 3]


@pytest.mark.slow
def test_smollm2s_own_template():
    task = Chat(write("a.jsonl", [{"messages": TALK}]), "HuggingFaceTB/SmolLM2-135M-Instruct")
    try:
        ((ids, labels),) = task.dataset("train")[0]
    except oarlock.BadInput as error:
        pytest.skip(str(error)) if "cannot be fetched" in str(error) else pytest.fail(str(error))
    own = task._files.tokenizer
    assert ids.tolist() == own.apply_chat_template(TALK)["input_ids"][:-2]
    assert own.decode(labels[labels >= 0]) == "the boat<|im_end|>row<|im_end|>"
