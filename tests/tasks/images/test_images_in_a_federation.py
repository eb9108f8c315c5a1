import shutil
from pathlib import Path

import pytest
from federations import Federation
from silo_tables import scored_alone

import oarlock
from oarlock.tasks.images import Images

SMALL = {"model": "logistic", "size": 8}


def coordinator():
    return Images(classes=["emu", "dog", "cat"], **SMALL)


@pytest.mark.unit
@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Cat", "does not know Cat; if that means cat, move the images of .*{split}/Cat to .*{split}/cat$"),
        ("yak", "has the classes emu, dog, cat, and does not know yak; .* --set classes=emu,dog,cat,yak "),
    ],
)
def test_a_class_folder_that_the_coordinator_lacks_is_refused_by_name(photos, split, name, message):
    (photos / split / "cat").rename(photos / split / name)
    (silo := Images(photos, **SMALL)).load_preprocessing_state(state())
    with pytest.raises(oarlock.BadInput, match=message.format(split=split)):
        silo.dataset(split)


def state():
    (task := coordinator()).model()
    return task.preprocessing_state()


@pytest.mark.unit
def test_a_site_or_a_coordinator_may_have_only_validation_images(photos):
    shutil.rmtree(photos / "train")
    shutil.rmtree(photos / "val/dog")
    assert scored_alone(Images(photos, **SMALL), coordinator()).samples == 2
    assert [label for _, label in Images(photos, classes=["emu", "dog", "cat"]).dataset("val")] == [2, 0]


@pytest.mark.unit
def test_the_contract_has_the_size_only_where_a_silo_overrides_the_coordinators(photos):
    class Weighted(Images):
        def __init__(self, size: int | None = None, focus: float = 0, cache: Path | None = None, **others):
            super().__init__(photos, size=size, model="logistic", **others)

    contracts = []
    for size in (None, 8, 16):
        (silo := Weighted(size)).load_preprocessing_state(state())
        contracts.append(silo.contract())
    assert contracts[0].classes == ["emu", "dog", "cat"]
    assert ["size" in each.arguments for each in contracts] == [False, False, True]
    assert {"focus", "label_smoothing"} <= set(contracts[0].arguments) and "cache" not in contracts[
        0
    ].arguments


@pytest.mark.slow
def test_a_coordinator_without_data_refuses_a_misspelt_class_and_takes_a_silo_that_lacks_one(
    photos, monkeypatch
):
    monkeypatch.setattr("federations.Images", Images, raising=False)
    shutil.rmtree(photos / "train/dog")
    (photos / "val/cat").rename(photos / "val/Cat")
    federation = Federation(["a"])
    try:
        federation.serve("Images", set=SMALL | {"classes": "emu,dog,cat"}, rounds=1)
        assert federation.exit_code(federation.join("a", "Images", data_dir=photos, set=SMALL)) == 2
        assert f"move the images of {photos}/val/Cat to {photos}/val/cat" in federation.log("a")
        (photos / "val/Cat").rename(photos / "val/cat")
        federation.join("a", "Images", data_dir=photos, set=SMALL)
        assert len(federation.finish()["1.bias"]) == 3
    finally:
        federation.close()
