"""Freezing, layer-wise rates and the augmentations, against plain PyTorch."""

import shutil
from functools import partial

import pytest
import torch
from harness import difference, final_weights, on_ranks, run_engine
from torch.nn import functional as F
from torch.utils.data import default_collate

import oarlock
from oarlock import cli
from oarlock.tasks.images import Images, layers, models

RECIPE = {"batch_size": 6, "lr": 0.05, "weight_decay": 0.1, "schedule": "constant", "shuffle": False}
RECIPE |= {"precision": "fp64", "optimizer": "sgd", "momentum": 0.9, "epochs": 3}


class WithRules(Images):
    def splits(self, model):
        return oarlock.Splits(tensor={"blocks.*.mlp.fc1": "column", "blocks.*.mlp.fc2": "row"})


@pytest.fixture
def task(photos, timm_folder):
    arguments = {"freeze_epochs": 2, "layer_decay": 0.5, "label_smoothing": 0.1, "augment": False}
    return partial(WithRules, photos, model=str(timm_folder), **arguments)


def plain_loop(task, epochs=3):
    torch.manual_seed(0)
    model, data = task.model().double().train(), task.dataset("train")
    depths = {"head": 0, "norm": 1, "blocks.1": 1, "blocks.0": 2, "": 3}
    groups = [
        {"params": each, "lr": 0.05 * 0.5 ** next(depths[key] for key in depths if name.startswith(key))}
        for name, each in model.named_parameters()
    ]
    optimizer = torch.optim.SGD(groups, momentum=0.9, weight_decay=0.1)
    for epoch in range(epochs):
        model.requires_grad_(epoch >= 2).head.requires_grad_()
        for images, labels in torch.utils.data.DataLoader(data, 6):
            optimizer.zero_grad()
            F.cross_entropy(model(images.double()), labels, label_smoothing=0.1).backward()
            optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        pytest.param(1, "dp=1", marks=pytest.mark.slow),
        pytest.param(2, "zero=3", marks=pytest.mark.slow),
        *(
            pytest.param(2, each, marks=pytest.mark.long)
            for each in ("dp=2", "zero=1", "zero=2", "tp=2", "pp=2")
        ),
    ],
)
def test_freezing_and_layer_wise_rates_give_the_plain_loops_model(task, ranks, layout):
    weights, _ = on_ranks(ranks, partial(run_engine, task(), layout=layout, micro_batch_size=2, **RECIPE))[0]
    assert difference(weights, plain_loop(task())) < 1e-12


@pytest.mark.long
@pytest.mark.parametrize("layout", ["zero=2", "zero=3"])
def test_sharded_weights_thaw_in_half_precision(task, layout):
    settings = RECIPE | {"precision": "bf16", "layout": layout, "micro_batch_size": 2}
    weights, _ = on_ranks(2, partial(run_engine, task(), **settings))[0]
    expected, frozen = plain_loop(task()), plain_loop(task(), epochs=2)
    body = [key for key in weights if not key.startswith("head")]
    assert difference(*({key: each[key] for key in body} for each in (weights, expected))) < 0.2 * difference(
        *({key: each[key] for key in body} for each in (frozen, expected))
    )


@pytest.mark.parametrize(
    ("steps", "ranks"),
    [
        pytest.param(3, 1, marks=pytest.mark.slow),
        *(pytest.param(each, 2, marks=pytest.mark.long) for each in (3, 4, 5)),
    ],
)
def test_a_resume_freezes_and_thaws_where_the_unbroken_run_does(task, timm_folder, steps, ranks):
    expected, again = plain_loop(task()), task()
    oarlock.train(
        task(),
        callbacks=[lambda engine, report: report.step < steps or engine.stop()],
        output_dir="run",
        **RECIPE,
    )
    shutil.rmtree(timm_folder)
    oarlock.train(again, output_dir="run", resume=True, nproc=ranks, layout="zero=3")
    assert difference(final_weights("run"), expected) < 1e-12


@pytest.mark.long
def test_a_federation_freezes_for_the_first_rounds(task):
    settings = {key: each for key, each in RECIPE.items() if key != "epochs"}
    for rounds in (2, 3):
        run = oarlock.fed.simulate(
            task(), silos=1, rounds=rounds, keep_optimizer=True, output_dir=f"{rounds}", **settings
        )
        assert difference(final_weights(run.output_dir), plain_loop(task(), rounds)) < 1e-9


@pytest.mark.long
def test_verify_accepts_freezing_and_mixing(photos, timm_folder):
    sets = "--set freeze_epochs=1 --set layer_decay=0.5 --set mixup=1 --batch-size 8"
    assert (
        cli.run(f"verify images --data-dir {photos} --set model={timm_folder} {sets} --nproc 2".split()) == 0
    )


@pytest.mark.unit
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("resnet18", {"fc.bias": 0, "layer4.1.bn2.bias": 1, "layer4.0.conv1.weight": 2, "bn1.bias": 9}),
        (
            "vit_b_32",
            {"heads.head.bias": 0, "encoder.ln.bias": 1, "class_token": 13, "encoder.pos_embedding": 13},
        ),
        ("cnn", {"12.bias": 0, "9.bias": 1, "6.bias": 2, "4.weight": 2, "0.weight": 3}),
    ],
)
def test_each_block_is_one_layer(name, expected):
    with torch.device("meta"):
        depths = layers.depths(models.build(name, (3, 32, 32), 3), 3)
    assert {key: depths[key] for key in expected} == expected


@pytest.mark.slow
def test_the_blocks_within_transformers_stages_are_layers(photos, transformers_folder):
    task = Images(photos, model=transformers_folder, layer_decay=0.5)
    assert sorted(set(task.lr_factors(task.model()).values())) == [1 / 16, 1 / 8, 1 / 4, 1 / 2, 1]


@pytest.mark.unit
@pytest.mark.parametrize("kind", ["mixup", "cutmix"])
def test_a_blends_label_has_the_shares_of_its_pixels(photos, kind):
    task = Images(photos, model="logistic", size=16, augment=False, **{kind: 2.0})
    samples = [task.dataset("train")[place] for place in (0, 4, 8)]
    (images, targets), (cat, dog, emu) = task.collate(samples), (image for image, _ in samples)
    share = targets[0, 0]
    assert 0 < share < 1
    torch.testing.assert_close(
        targets, torch.tensor([[share, 1 - share, 0], [1 - share, share, 0], [0, 0, 1]])
    )
    if kind == "mixup":
        torch.testing.assert_close(images[0], share * cat + (1 - share) * dog)
    else:
        is_cat = (images[0] == cat).all(0)
        assert is_cat.float().mean() == share and torch.equal(images[0], torch.where(is_cat, cat, dog))
    assert torch.equal(images[2], emu)
    assert default_collate(list(task.dataset("val")))[1].tolist() == [0, 1, 2]


@pytest.mark.unit
def test_randaugment_is_torchvisions_and_spares_validation(photos, tmp_path, write_idx):
    from torchvision.transforms import InterpolationMode, RandAugment

    images, _ = write_idx(tmp_path / "idx")
    task = Images(tmp_path / "idx", randaugment=20)
    distort = RandAugment(magnitude=20, interpolation=InterpolationMode.BILINEAR)
    torch.manual_seed(1)
    expected = distort(torch.from_numpy(images[:1])) / 255
    torch.manual_seed(1)
    assert torch.equal(task.dataset("train")[0][0], expected)
    plain, distorted = (Images(photos, augment=False, randaugment=each) for each in (False, True))
    assert not torch.equal(plain.dataset("train")[0][0], distorted.dataset("train")[0][0])
    assert torch.equal(plain.dataset("val")[0][0], distorted.dataset("val")[0][0])


def test_augmentation_depends_neither_on_the_ranks_nor_on_the_micro_batch(photos):
    task = Images(photos, model="logistic", size=8, mixup=0.8, cutmix=1, randaugment=9, label_smoothing=0.1)
    settings = RECIPE | {"batch_size": 8, "epochs": 1, "shuffle": True}
    expected, _ = run_engine(task, **settings)
    assert difference(on_ranks(2, partial(run_engine, task, workers=1, **settings))[0][0], expected) < 1e-12


@pytest.mark.unit
@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        ({"layer_decay": 0}, {}, "layer_decay=0 is out of range"),
        ({"mixup": float("nan")}, {}, "mixup=nan is out of range"),
        ({"randaugment": 31}, {}, "a magnitude up to 30"),
        ({"label_smoothing": 10}, {}, "such as 0.1"),
        ({"freeze_epochs": -1}, {}, "a number of epochs"),
        ({"cutmix": 1}, {"micro_batch_size": 1}, "cutmix=1 blends pairs"),
        pytest.param(
            {"mixup": 1},
            {"sample_noise": 1, "sample_clip": 1},
            "DP-SGD must clip each",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_what_cannot_work_is_refused(photos, arguments, settings, message):
    with pytest.raises(oarlock.BadInput, match=message):
        run_engine(Images(photos, model="logistic", **arguments), batch_size=4, **settings)
