"""A pretrained model has its library's weights and preprocessing, and a new head."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from harness import difference, final_weights
from PIL import Image
from safetensors.torch import load_file

import oarlock
from oarlock import cli, extras
from oarlock.tasks.images import Images


def first_picture(photos):
    return Image.open(photos / "val/cat/0.png")


def assert_only_the_head_is_new(model, stored, head):
    for key, value in model.state_dict().items():
        assert torch.equal(value, stored[key]) != key.startswith(head), key


@pytest.mark.slow
def test_timm_gives_its_weights_and_preprocessing(photos, timm_folder):
    import timm

    task = Images(photos, model=timm_folder)
    assert_only_the_head_is_new(task.model(), load_file(timm_folder / "model.safetensors"), "head")
    theirs = timm.data.create_transform(
        **timm.data.resolve_model_data_config(timm.create_model(f"local-dir:{timm_folder}"))
    )
    torch.testing.assert_close(task.dataset("val")[0][0], theirs(first_picture(photos)))
    larger = Images(photos, model=timm_folder, size=24)
    assert larger.model()(larger.dataset("train")[0][0][None]).shape == (1, 3)


@pytest.mark.slow
def test_transformers_loads_the_export_and_agrees_with_predict(photos, transformers_folder):
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    task = Images(photos, model=transformers_folder)
    stored = AutoModelForImageClassification.from_pretrained(transformers_folder).state_dict()
    assert_only_the_head_is_new(task.model(), stored, "classifier")
    assert (
        cli.run(
            f"train images --data-dir {photos} --set model=transformers --epochs 1 --output-dir run".split()
        )
        == 0
    )
    shutil.rmtree(transformers_folder)
    assert cli.run(f"predict run --data-dir {photos}/val/cat/0.png --output out.jsonl".split()) == 0
    model = AutoModelForImageClassification.from_pretrained("run/model")
    inputs = AutoImageProcessor.from_pretrained("run/model")(first_picture(photos), return_tensors="pt")
    expected, row = model(**inputs).logits[0].softmax(0), json.loads(Path("out.jsonl").read_text())
    torch.testing.assert_close(torch.tensor(row["probabilities"]), expected)
    assert row["class"] == model.config.id2label[int(expected.argmax())]


@pytest.fixture
def published(tmp_path, monkeypatch):
    """Puts random weights where torchvision keeps its downloads."""
    from torchvision import models

    def publish(name, **options):
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
        (folder := tmp_path / "torch/hub/checkpoints").mkdir(parents=True)
        weights, stored = (
            models.get_model_weights(name).DEFAULT,
            models.get_model(name, **options).state_dict(),
        )
        torch.save(stored, path := folder / weights.url.rpartition("/")[2])
        return weights, stored, path

    return publish


@pytest.mark.parametrize(
    "naming", [{"model": "torchvision/squeezenet1_1"}, {"model": "squeezenet1_1", "pretrained": True}]
)
def test_torchvision_gives_its_weights_and_preprocessing(photos, published, naming):
    weights, stored, _ = published("squeezenet1_1")
    task = Images(photos, **naming)
    assert_only_the_head_is_new(task.model(), stored, "classifier")
    torch.testing.assert_close(task.dataset("val")[0][0], weights.transforms()(first_picture(photos)))


@pytest.mark.long
@pytest.mark.parametrize("name", ["googlenet", "inception_v3", "densenet121", "swin_t", "vit_b_32"])
def test_torchvisions_special_cases_compute_the_published_features(photos, published, name):
    from torchvision import models

    weights, *_ = published(name)
    ours, theirs = (
        Images(photos, model=f"torchvision/{name}").model(),
        models.get_model(name, weights=weights),
    )
    image = weights.transforms()(first_picture(photos))[None]
    for model in (ours, theirs):
        head = next(each for each in ("fc", "classifier", "head", "heads") if hasattr(model, each))
        setattr(model.eval(), head, torch.nn.Identity())
    torch.testing.assert_close(ours(image), theirs(image))


def test_a_pickle_of_other_objects_is_refused(photos, published):
    torch.save({"weight": Path("anything")}, published("squeezenet1_1")[2])
    with pytest.raises(oarlock.BadInput, match="Weights only load failed"):
        Images(photos, model="torchvision/squeezenet1_1").model()


@pytest.mark.slow
def test_idx_images_get_the_preprocessing_of_their_files(tmp_path, write_idx, timm_folder):
    images, _ = write_idx(tmp_path / "idx")
    Image.fromarray(images[0]).save("0.png")
    task = Images(tmp_path / "idx", model=timm_folder)
    (of_file := Images("0.png", model=timm_folder)).load_preprocessing_state(
        task.model() and task.preprocessing_state()
    )
    assert torch.equal(task.dataset("train")[0][0], of_file.dataset("predict")[0][0])


@pytest.mark.slow
def test_a_folder_with_a_fault_names_it(photos, timm_folder, transformers_folder):
    def refusal(folder, **arguments):
        with pytest.raises(oarlock.BadInput) as caught:
            (task := Images(photos, model=folder, **arguments)).model()
            task.dataset("train")
        return str(caught.value)

    assert "leave out size=" in refusal(timm_folder, size=4)
    (timm_folder / "model.safetensors").write_bytes(b"")
    assert "timm cannot load" in refusal(timm_folder)
    (timm_folder / "model.safetensors").unlink()
    assert "--set pretrained=false" in refusal(timm_folder)
    assert Images(photos, model=timm_folder, pretrained=False).model().num_classes == 3
    (transformers_folder / "preprocessor_config.json").unlink()
    assert "preprocessor_config.json" in refusal(transformers_folder)
    config = json.loads((path := transformers_folder / "config.json").read_text())
    for change, message in [
        ({"depths": [3, 1]}, "do not fit its config"),
        ({"model_type": "gpt2"}, "cannot classify"),
    ]:
        path.write_text(json.dumps(config | change))
        assert message in refusal(transformers_folder)


@pytest.mark.unit
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "./absent"}, "is not a folder"),
        ({"model": "./photos"}, "has no config.json"),
        ({"model": "resnet18.a1_in1k"}, "did you mean timm/resnet18.a1_in1k"),
        ({"model": "torchvision/resnet-18"}, "did you mean resnet18"),
        ({"model": "torchvision/resnet50.v3"}, "choose from IMAGENET1K_V1, IMAGENET1K_V2"),
        ({"model": "torchvision/vit_b_16", "size": 32}, "fit only size=224"),
        ({"pretrained": True}, "model=cnn has no pretrained weights"),
        ({"model": "torchvision/resnet18", "loader": "dali"}, "loader=dali has no pretrained"),
    ],
)
def test_a_wrong_model_names_its_fix(photos, arguments, message):
    with pytest.raises(oarlock.BadInput, match=message):
        Images(photos, **arguments).model()


@pytest.mark.unit
@pytest.mark.parametrize(
    ("config", "lr"),
    [
        ({"model_type": "resnet"}, 1e-3),
        ({"architecture": "convnext_atto"}, 5e-5),
        ({"model_type": "dinov2", "num_attention_heads": 6}, 5e-5),
        ({"architecture": "vit_tiny_patch16_224", "pretrained_cfg": {"fixed_input_size": True}}, 5e-5),
    ],
)
def test_a_transformer_is_fine_tuned_at_a_lower_rate(photos, config, lr):
    Path("config.json").write_text(json.dumps(config))
    assert Images(photos, model="./").defaults()["lr"] == lr


@pytest.mark.unit
def test_a_missing_library_names_its_install_command(photos, monkeypatch):
    Path("config.json").write_text('{"architecture": "resnet18"}')
    monkeypatch.setattr(extras, "find_spec", lambda _: None)
    with pytest.raises(oarlock.BadInput, match=r"pip install '\.\[timm\]'"):
        Images(photos, model="./").model()


@pytest.mark.unit
def test_a_folder_named_like_a_model_does_not_replace_it(photos):
    Path("logistic").mkdir()
    assert isinstance(Images(photos, model="logistic").model(), torch.nn.Sequential)


@pytest.mark.long
@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "microsoft/resnet-50", "facebook/dinov2-small"])
def test_a_model_from_the_hub_trains_its_head_alone(photos, name):
    task = Images(photos, model=name, size=56, freeze_epochs=1, layer_decay=0.8)
    torch.manual_seed(0)
    first = {key: each.detach() for key, each in task.model().named_parameters()}
    last = final_weights(oarlock.train(task, epochs=1).output_dir)
    moved = {key for key in first if difference({key: first[key]}, {key: last[key]})}
    assert len(moved) == 2 and all(key.startswith(("fc", "classifier")) for key in moved)
