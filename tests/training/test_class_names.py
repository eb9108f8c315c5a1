from pathlib import Path

import pytest
import torch
from harness import difference, final_weights, on_ranks, weights_of
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import Subset, TensorDataset

import oarlock
from oarlock import cli
from oarlock.tasks.images import Images

CHANGED = "the data lacks emu, and the model does not know Emu"


def test_a_renamed_class_folder_is_refused_wherever_the_weights_are_loaded(capfd):
    for split in ("train", "val"):
        for shade, name in enumerate(("cat", "dog", "emu")):
            (folder := Path("data", split, name)).mkdir(parents=True)
            Image.new("RGB", (4, 4), (100 * shade, 0, 0)).save(folder / "1.png")
    train = "train images --data-dir data --set model=logistic --set size=4 --epochs 1 --output-dir"
    assert cli.run(f"{train} run".split()) == cli.run(["export", "run", "--output", "out.safetensors"]) == 0
    assert cli.run(["eval", "run"]) == 0
    for split in ("train", "val"):
        Path("data", split, "emu").rename(Path("data", split, "Emu"))
    for command in (
        "eval run",
        "eval run/best.safetensors",
        "predict run/model.safetensors",
        f"{train} run --resume",
        f"{train} other --init-from out.safetensors",
    ):
        assert cli.run(command.split()) == 2
        assert CHANGED in capfd.readouterr().err
    save_file(final_weights("run"), "nameless.safetensors")
    assert oarlock.evaluate(Images("data", model="logistic", size=4), "nameless.safetensors").samples == 3


class Named(oarlock.Task):
    def __init__(self, train, val=None, outputs=None):
        self.names, self.outputs = {"train": train, "val": val or train}, outputs or len(train)

    def model(self):
        return nn.Sequential(nn.Linear(2, 3), nn.Linear(3, self.outputs))

    def dataset(self, split):
        data = TensorDataset(torch.randn(4, 2))
        data.classes = list(self.names[split])
        return Subset(data, range(4))

    def loss(self, output, batch):
        return output.square().mean()


def first(task, **settings):
    with oarlock.Engine(task, **settings) as engine:
        return weights_of(engine)


@pytest.mark.parametrize(("names", "ranks"), [("cxa", 1), ("xcbya", 2)])
def test_init_partial_takes_the_heads_rows_by_name(names, ranks):
    stored = final_weights(run := oarlock.train(Named("abc"), lr=1).output_dir)
    expected = first(Named(names), seed=1) | {key: stored[key] for key in ("0.weight", "0.bias")}
    for key in ("1.weight", "1.bias"):
        for name in set(names) & set("abc"):
            expected[key][names.index(name)] = stored[key]["abc".index(name)]
    settings = {"init_from": run, "init_partial": True, "seed": 1, "layout": "zero=3"}
    assert difference(on_ranks(ranks, lambda: first(Named(names), **settings))[0], expected) == 0


def test_a_data_sets_classes_count_only_where_the_model_has_an_output_for_each():
    for outputs in (2, 1):
        run = oarlock.train(Named("ab", outputs=outputs)).output_dir
        with pytest.raises(oarlock.BadInput, match="the same names, in the order a, b"):
            oarlock.evaluate(Named("ba", outputs=outputs), run)
    run = oarlock.train(Named("abc")).output_dir
    with pytest.raises(oarlock.BadInput, match="the data lacks b"):
        oarlock.evaluate(Named("abc", val="ac"), run)
    for trained, scored in [(Named("ab", outputs=5), Named("xy", outputs=5)), (Named("abc", val="xyz"),) * 2]:
        assert oarlock.evaluate(scored, oarlock.train(trained).output_dir).samples == 4
