import pytest
import torch

import oarlock
from oarlock.tasks.images import Images, models


@pytest.mark.unit
@pytest.mark.parametrize("size", [8, 9, 17, 28, 63, 224])
def test_the_small_cnn_takes_any_size_and_stays_small(tmp_path, write_idx, size):
    write_idx(tmp_path)
    task = Images(tmp_path, size=size)
    model, (image, _) = task.model(), task.dataset("train")[0]
    assert isinstance(model, torch.nn.Sequential)
    assert image.shape == (1, size, size)
    assert model(image[None]).shape == (1, 3)
    assert sum(parameter.numel() for parameter in model.parameters()) < 1.5e6


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("logistic", (1, 28, 28)),
        ("resnet18", (3, 28, 28)),
        ("alexnet", (3, 63, 63)),
        ("googlenet", (3, 28, 28)),
        ("inception_v3", (3, 75, 75)),
        ("vit_b_16", (3, 32, 32)),
    ],
)
def test_a_model_by_name_takes_grey_data_and_gives_one_score_per_class(tmp_path, write_idx, name, shape):
    write_idx(tmp_path)
    task = Images(tmp_path, model=name)
    images, _ = task.collate(list(task.dataset("train")))
    assert images.shape[1:] == shape
    with torch.device("meta"):
        assert task.model()(images.to("meta")).shape == (6, 3)


@pytest.mark.long
def test_every_torchvision_classifier_takes_the_smallest_size_that_we_allow():
    import torchvision

    for name in torchvision.models.list_models(module=torchvision.models):
        size = models.fitting_size(name, 1)
        # RegNet computes its widths with tensors, so it needs real memory; its largest are left out.
        with torch.device("cpu" if name.startswith("regnet") else "meta"):
            model = None if name.endswith(("32gf", "128gf")) else models.build(name, (3, size, size), 3)
        if model:
            assert model.to("meta")(torch.empty(2, 3, size, size, device="meta")).shape == (2, 3), name


@pytest.mark.unit
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "resnet-50"}, "did you mean resnet50"),
        ({"model": "fcn_resnet50"}, "not a torchvision classifier"),
        ({"model": "vit_b_16", "size": 100}, "size=112"),
        ({"size": 0}, "size=8"),
        ({"dataset": "cifar100"}, "choose from mnist, fashion-mnist, cifar10"),
        ({"dataset": None}, "give --data-dir"),
    ],
)
def test_a_wrong_argument_names_its_fix(options, message):
    with pytest.raises(oarlock.BadInput, match=message):
        Images(**{"dataset": "mnist", **options}).model()


@pytest.mark.unit
def test_top5_counts_the_five_likeliest_classes_or_all_of_fewer():
    task, labels = Images(dataset="mnist"), torch.tensor([0, 4, 5])
    metrics = task.metrics(-torch.arange(7.0).expand(3, 7), (None, labels))
    assert {name: (mean.total, mean.count) for name, mean in metrics.items()} == {
        "accuracy": (1, 3),
        "top5": (2, 3),
    }
    assert task.metrics(torch.randn(3, 2), (None, labels % 2))["top5"].total == 3
