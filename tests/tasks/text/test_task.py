import codecs
import gzip
import json
import unicodedata

import numpy as np
import pytest
import torch

import oarlock
from oarlock.tasks.text.task import Text

PROSE = "The café’s oars dip and rise.\n\nOn we row, past the mill.\n" * 4  # noqa: RUF001
PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(256))


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def texts(path, val_fraction=None, encoding=None, **options):
    """The training and the validation text, as the task's samples hold them."""
    task = Text(path, context=1, val_fraction=val_fraction, encoding=encoding, **options)
    return tuple(
        data and bytes(data.tokens.tolist()).decode() for data in map(task.dataset, ("train", "val"))
    )


def test_a_small_model_learns_repeated_text(tmp_path, fit):
    task = Text(write(tmp_path, {"a.txt": PROSE * 5}), layers=1, width=32, context=16)
    assert fit(task, epochs=20, batch_size=16, lr=0.01) > 0.7


@pytest.mark.unit
@pytest.mark.parametrize("context", [1, 7, len(PROSE.encode()) - 1])
def test_every_byte_but_the_first_is_a_label_once(tmp_path, context):
    task = Text(write(tmp_path, {"a.txt": PROSE}), context=context, val_fraction=0)
    ids, labels = task.collate(list(task.dataset("train")))
    assert bytes(labels[labels >= 0].tolist()) == PROSE.encode()[1:]
    assert bytes(ids[labels >= 0].tolist()) == PROSE.encode()[:-1]
    assert task.dataset("val") is None


@pytest.mark.unit
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_the_loss_is_a_sum_over_real_tokens_in_enough_precision(dtype):
    labels = torch.zeros(2, 8000, dtype=torch.long)
    labels[1, 7000:] = -100
    loss = Text().loss(torch.zeros(2, 8000, 256, dtype=dtype), (None, labels))
    assert loss.count == 15000
    assert loss.total.item() == pytest.approx(15000 * np.log(256), rel=1e-12 if dtype.itemsize == 8 else 1e-4)


@pytest.mark.unit
@pytest.mark.parametrize(
    "data",
    [
        PROSE.encode("utf-8-sig"),
        PROSE.replace("\n", "\r\n").encode(),
        PROSE.replace("\n", "\r").encode(),
        PROSE.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + PROSE.encode("utf-16-be"),
        PROSE.encode("utf-32"),
        unicodedata.normalize("NFD", PROSE).encode(),
        PROSE.rstrip().encode(),
    ],
    ids=range(8),
)
def test_however_a_file_is_saved_it_gives_the_same_text(tmp_path, data):
    assert texts(write(tmp_path, {"a.txt": data}) / "a.txt", 0) == (PROSE, None)


@pytest.mark.unit
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    "text", ["We row on.\n", "Мы гребём дальше.\n", "我们继续划船。\n", "हम नाव चलाते हैं\n"]
)
def test_other_scripts_are_recognised_without_a_mark(tmp_path, text, encoding):
    assert texts(write(tmp_path, {"a.txt": (text * 9).encode(encoding)}), 0) == (text * 9, None)


@pytest.mark.unit
def test_a_stray_nul_does_not_pass_for_utf16(tmp_path):
    assert texts(write(tmp_path, {"a.txt": "row on\0 and on\n"}), 0) == ("row on\0 and on\n", None)


@pytest.mark.unit
def test_a_legacy_encoding_is_refused_until_it_is_named(tmp_path):
    write(tmp_path, {"new.txt": PROSE, "old.txt": ("Title\n" + PROSE).encode("cp1252")})
    with pytest.raises(oarlock.BadInput, match=r"old.txt, line 2: byte 0xe9 .* encoding=cp1252"):
        texts(tmp_path)
    assert texts(tmp_path, 0, "cp1252") == (PROSE + "Title\n" + PROSE, None)


@pytest.mark.unit
def test_a_folder_is_joined_in_name_order_without_hidden_and_binary_files(tmp_path, caplog):
    binary = {"c.png": PNG, "d.bin": np.arange(32, 4000, dtype="<u2").tobytes(), "e.pdf": b"%PDF-1.4 \xe2"}
    write(tmp_path, {"b.md": "two", "a/z": "one\n", "empty.txt": "", ".git/config": "no", **binary})
    assert texts(tmp_path, 0) == ("one\ntwo\n", None)
    assert all(name in caplog.text for name in binary)


@pytest.mark.unit
def test_the_tail_is_held_out(tmp_path):
    train, val = texts(write(tmp_path, {"a.txt": PROSE}))
    assert train + val == PROSE
    assert len(val.encode()) == round(len(PROSE.encode()) / 10)


@pytest.mark.unit
@pytest.mark.parametrize(
    "files",
    [
        {"train.txt": "one", "val.txt": "two", "test.txt": "three"},
        {"Train/a.txt": "one", "validation/a.txt": "two"},
        {"book.txt": "one", "valid.txt": "two"},
    ],
)
def test_validation_files_stay_out_of_training(tmp_path, files):
    assert texts(write(tmp_path, files)) == ("one\n", "two\n")


@pytest.mark.unit
@pytest.mark.parametrize("name", ["a.jsonl", "a.NDJSON", "a.json"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_json_lines_are_documents_with_a_blank_line_between(tmp_path, name, encoding, line_end):
    records = [{"text": "one\u2028é", "id": 1}, {"text": ""}, {"text": "two\r\nthree\n"}]
    lines = ["", *(json.dumps(record, ensure_ascii=False) for record in records), " ", '{"text": "four"}']
    write(tmp_path, {name: line_end.join(lines).encode(encoding)})
    assert texts(tmp_path, 0) == ("one\u2028é\n\ntwo\nthree\n\nfour\n\n", None)


@pytest.mark.unit
def test_json_lines_take_another_field_and_files_for_each_split(tmp_path):
    write(tmp_path, {"train.jsonl": '{"body": "one", "text": "no"}', "valid.ndjson": '{"body": "two"}'})
    assert texts(tmp_path, field="body") == ("one\n\n", "two\n\n")


@pytest.mark.unit
@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        ("json", json.dumps([{"text": 'one, "1"\n2'}, {"text": "long" * 40000}], indent=1)),
        ("csv", '\ufeffid,text\r\n1,"one, ""1""\r\n2"\r\n\r\n2,' + "long" * 40000),
        ("TSV", 'text\tid\r"one, ""1""\r2"\t1\r' + "long" * 40000 + "\t2\r"),
    ],
    ids=range(3),
)
def test_arrays_and_tables_are_read_as_records(tmp_path, suffix, content):
    write(tmp_path, {f"train.{suffix}": content, f"val.{suffix}": content})
    assert texts(tmp_path) == ('one, "1"\n2\n\n' + "long" * 40000 + "\n\n",) * 2


@pytest.mark.unit
def test_the_header_of_a_joined_file_is_no_document(tmp_path):
    write(tmp_path, {"a.csv": "\ufeffid,text\n1,one\n\ufeffid,text\n2,two\n"})
    assert texts(tmp_path, 0) == ("one\n\ntwo\n\n", None)


@pytest.mark.unit
def test_metadata_beside_the_text_is_left_out_with_the_reason(tmp_path, caplog):
    write(tmp_path, {"a.txt": "one", "b.txt": "two", "index.csv": "file\na.txt", "info.json": "{\n}"})
    assert texts(tmp_path, 0) == ("one\ntwo\n", None)
    assert "info.json" in caplog.text and "no field 'text' among ['file']" in caplog.text


@pytest.mark.unit
def test_a_text_file_beside_json_lines_is_one_document(tmp_path):
    assert texts(write(tmp_path, {"a.txt": "one", "b.jsonl": '{"text": "two"}'}), 0)[0] == "one\n\ntwo\n\n"


@pytest.mark.unit
@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b'["text"]', "not a JSON object"),
        (b'{"body": "a"}', r"no field 'text' among \['body'\]"),
        (b'{"text": null}', "'text' is null, not a string"),
        (rb'{"text": "\ud83d"}', ".* is half of a character"),
        (b'{"text": "caf\xe9"}', "byte 0xe9 is not valid UTF-8"),
    ],
)
def test_a_bad_json_line_is_named_by_file_and_number(tmp_path, line, message):
    with pytest.raises(oarlock.BadInput, match=f"a.jsonl, line 3: {message}"):
        texts(write(tmp_path, {"a.jsonl": b'{"text": "fine"}\n\n' + line}))


@pytest.mark.unit
@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({}, {}, "holds no text"),
        ({}, {"data_dir": "/no/such/folder"}, "does not exist"),
        ({}, {"data_dir": None}, "give --data-dir"),
        ({"a.txt": "short"}, {}, "too little text: 5 bytes .* needs 129"),
        ({"a.txt": PROSE}, {"val_fraction": 0.001}, "too little text to validate on"),
        ({"a.xz": gzip.compress(PROSE.encode())}, {}, r"only binary files \(.*a.xz"),
        ({"a.txt": PROSE, "b.txt": PNG}, {}, "b.txt is not plain text"),
        ({"a.txt": PROSE, "val.txt": PROSE}, {"val_fraction": 0.2}, "val_fraction=0.2 has no use"),
        ({}, {"heads": 3}, "heads=3 does not divide width=128"),
        ({}, {"context": 0}, "context=0"),
        ({}, {"dropout": 1.0}, "dropout=1.0"),
        ({}, {"encoding": "ansii"}, "encoding=ansii is unknown"),
        ({"a.txt": PROSE}, {"field": "body"}, "field=body has no use"),
        ({"a.csv": "id,body\n1,one"}, {}, r"a.csv, line 2: no field 'text' among \['id', 'body'\]"),
        ({"a.csv": "text\none\ntwo, three"}, {}, "a.csv, line 3: 2 cells under the header"),
        ({"a.csv": 'text\none\n"two'}, {}, "a.csv, line 3: unexpected end of data"),
        ({"a.json": '[\n{"text": "one"},\n{"text"}]'}, {}, "a.json, line 3: not valid JSON"),
        ({"a.jsonl": "\n"}, {}, "holds no text"),
        ({"a.txt": PROSE, "b.jsonl": PNG}, {}, "b.jsonl is not plain text"),
        ({}, {"lora": 4}, "lora=4 has no use for the byte-level GPT"),
        ({}, {"pretrained": True}, "pretrained=True has no use"),
        ({}, {"lora_alpha": 4}, "lora_alpha=4 has no use without LoRA"),
    ],
)
def test_bad_input_names_its_cause(tmp_path, files, options, message):
    with pytest.raises(oarlock.BadInput, match=message):
        Text(**{"data_dir": write(tmp_path, files), **options}).dataset("train")
