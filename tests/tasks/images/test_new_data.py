"""A run is used on new images without its training data, and `classes` fixes the labels."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from harness import final_weights
from PIL import Image

import oarlock
from oarlock import cli
from oarlock.tasks.images import Images


def trained(data):
    assert (
        cli.run(
            f"train images --data-dir {data} --set model=logistic --set size=8 --epochs 1 --output-dir run".split()
        )
        == 0
    )


def predicted(*flags):
    Path("out.jsonl").unlink(missing_ok=True)
    assert cli.run(["predict", "run", *map(str, flags), "--output", "out.jsonl"]) == 0
    return {row["id"]: row for row in map(json.loads, Path("out.jsonl").read_text().splitlines())}


def test_predict_takes_a_file_a_flat_folder_and_a_nested_one(photos, capfd):
    trained(photos)
    images, labels = torch.utils.data.default_collate(list(Images(photos, size=8).dataset("test")))
    logits = torch.nn.functional.linear(
        images.flatten(1), *(final_weights("run")[key] for key in ("1.weight", "1.bias"))
    )
    shutil.rmtree(photos / "train")
    rows = predicted("--data-dir", photos / "test")
    assert list(rows) == ["cat/0.png", "dog/0.png", "emu/0.png"]
    torch.testing.assert_close(
        torch.tensor([row["probabilities"] for row in rows.values()]), logits.softmax(1)
    )
    assert [row["class"] for row in rows.values()] == [
        ("cat", "dog", "emu")[each] for each in logits.argmax(1)
    ]
    assert predicted("--split", "test") == rows
    shutil.copy(photos / "test/dog/0.png", "0.png")
    for place in (photos / "test/dog", "0.png"):
        assert predicted("--data-dir", place)["0.png"]["output"] == pytest.approx(
            logits[1].tolist(), abs=1e-5
        )
    report = oarlock.evaluate(Images(photos, model="logistic"), "run", split="test")
    assert report.loss == pytest.approx(float(torch.nn.functional.cross_entropy(logits, labels)))
    (photos / "test/dog/0.png").rename(photos / "test/loose.png")
    assert "loose.png" in predicted("--split", "test")
    for words, message in [
        ("eval run --split test", "is not in a class folder"),
        ("predict run --data-dir absent", "does not exist"),
        (f"predict run --data-dir {photos}/test/dog", "has no images"),
        ("predict run --data-dir out.jsonl", "is not an image"),
    ]:
        assert cli.run(words.split()) == 2
        assert message in capfd.readouterr().err


def test_a_model_of_idx_files_takes_image_files(tmp_path, write_idx):
    images, _ = write_idx(tmp_path / "idx")
    trained("idx")
    Image.fromarray(images[2]).convert("RGB").save("third.png")
    for path in Path("idx").glob("train*"):
        path.unlink()
    expected = predicted("--split", "test")["2"]["probabilities"]
    assert predicted("--data-dir", "third.png")["third.png"]["probabilities"] == pytest.approx(
        expected, abs=1e-5
    )


@pytest.mark.unit
def test_pictures_in_place_of_a_named_data_set_download_nothing(photos):
    (task := Images(dataset="fashion-mnist")).model()
    (later := Images(photos / "test", "fashion-mnist")).load_preprocessing_state(task.preprocessing_state())
    assert later.dataset("val") is None
    assert later.dataset("predict")[0][0].shape == (1, 28, 28)


@pytest.mark.unit
def test_classes_sets_the_labels_and_allows_data_that_lacks_some(photos):
    task = Images(photos, model="logistic", size=8, classes=["emu", "fox", "dog", "cat"])
    assert [label for _, label in task.dataset("val")] == [3, 2, 0]
    assert len(task.dataset("train")) == 12
    assert (
        task.model()[1].out_features
        == Images(classes=list("abcd"), model="logistic").model()[1].out_features
        == 4
    )


@pytest.mark.unit
def test_a_silo_that_lacks_a_class_keeps_the_coordinators_labels(photos):
    (coordinator := Images(photos)).model()
    shutil.rmtree(photos / "train/cat")
    (silo := Images(photos)).load_preprocessing_state(coordinator.preprocessing_state())
    assert {label for _, label in silo.dataset("train")} == {1, 2}


@pytest.mark.unit
@pytest.mark.parametrize(
    ("data", "classes", "message"),
    [
        ("photos", ["cat", "dog", "Emu"], "emu is a class that classes= does not have; did you mean Emu"),
        ("photos", ["cat", "cat"], "each once"),
        ("photos", ["cat"], "two or more"),
        ("idx", [0, 1], "has the label 2, but the classes end at 1"),
    ],
)
def test_classes_that_do_not_fit_are_refused(photos, write_idx, data, classes, message):
    write_idx(Path("idx"))
    with pytest.raises(oarlock.BadInput, match=message):
        Images(data, classes=classes).dataset("train")


@pytest.mark.unit
def test_a_later_formats_state_is_refused(photos):
    (task := Images(photos)).model()
    with pytest.raises(oarlock.BadInput, match="upgrade Oarlock"):
        task.load_preprocessing_state(task.preprocessing_state() | {"format": 2})


@pytest.mark.unit
def test_a_sample_names_its_file(photos, write_idx):
    write_idx(Path("idx"))
    assert Images(photos, mixup=1).dataset("train").describe(5) == str(photos / "train/dog/1.png")
    assert Images("idx").dataset("val").describe(1) == "idx/t10k-images-idx3-ubyte.gz"
