import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file


@pytest.fixture
def photos(tmp_path):
    """Three classes, with 12 training images, and 3 each in val/ and test/."""
    random = np.random.default_rng(0)
    for split, count in (("train", 4), ("val", 1), ("test", 1)):
        for name in ("cat", "dog", "emu"):
            (folder := tmp_path / "photos" / split / name).mkdir(parents=True)
            for number in range(count):
                Image.fromarray(random.integers(0, 256, (21, 27, 3), np.uint8)).save(folder / f"{number}.png")
    return tmp_path / "photos"


@pytest.fixture
def timm_folder(tmp_path):
    """A ViT of two blocks as timm saves it, with three classes of its own and unusual preprocessing."""
    import timm

    arguments = {"img_size": 16, "patch_size": 8, "embed_dim": 8, "depth": 2, "num_heads": 2}
    card = {"input_size": [3, 16, 16], "fixed_input_size": True, "interpolation": "bicubic", "crop_pct": 0.8}
    card |= {"mean": [0.2, 0.4, 0.6], "std": [0.5, 0.25, 0.1], "classifier": "head"}
    config = {"architecture": "vit_tiny_patch16_224", "num_classes": 3, "model_args": arguments}
    (folder := tmp_path / "Timm").mkdir()
    (folder / "config.json").write_text(json.dumps(config | {"pretrained_cfg": card}))
    model = timm.create_model(config["architecture"], num_classes=3, **arguments)
    weights = {key: value + 0.1 * torch.randn_like(value) for key, value in model.state_dict().items()}
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.fixture
def transformers_folder(tmp_path):
    from transformers import ConvNextImageProcessor, ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(
        embedding_size=4, hidden_sizes=[4, 8], depths=[2, 1], layer_type="basic", num_labels=5
    )
    ResNetForImageClassification(config).save_pretrained(folder := tmp_path / "transformers")
    ConvNextImageProcessor(size={"shortest_edge": 16}, image_mean=[0.1, 0.2, 0.3]).save_pretrained(folder)
    return folder
