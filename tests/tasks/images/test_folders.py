import pickle
import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import oarlock
from oarlock.tasks.images import Images, decoding, folders

pytestmark = pytest.mark.unit

RED, BLUE = (200, 30, 30), (30, 30, 200)
HEIC = b"\0\0\0\x18ftypheic" + bytes(20)


def save(path, image=None, format="PNG", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or Image.new("RGB", (20, 16), RED)).save(path, format, **options)
    return path


def noise():
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 64, 3), dtype=np.uint8))


def colour(tensor):
    mean, deviation = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    return ((tensor.mean((1, 2)) * deviation + mean) * 255).tolist()


def listed(root, split="train"):
    return [(str(p.relative_to(root / split)), label) for p, label in Images(root).dataset(split).index]


@pytest.fixture
def root(tmp_path):
    for split in ("train", "val"):
        save(tmp_path / split / "cat/a.png")
        save(tmp_path / split / "dog/a.png", Image.new("RGB", (20, 16), BLUE))
    return tmp_path


def test_the_default_model_learns_from_class_folders(root, fit):
    assert fit(Images(root, size=8), epochs=15, batch_size=2, lr=3e-3) == 1


def test_cmyk_and_grey_images_load_as_rgb(root):
    red, grey = Image.new("RGB", (9, 12), RED), (100, 100, 100)
    files = {
        "1-cmyk.jpg": (red.convert("CMYK"), "JPEG", RED),
        "2-grey.JPG": (Image.new("L", (9, 12), 100), "JPEG", grey),
        "3-rgba.png": (red.convert("RGBA"), "PNG", RED),
        "4-really-png.JPEG": (red, "PNG", RED),
        "5-palette.gif": (red.quantize(), "GIF", RED),
        "6-deep.png": (Image.new("I;16", (9, 12), 100 * 257), "PNG", grey),
        "7-deep.pgm": (Image.new("I;16", (9, 12), 100 * 257), "PPM", grey),
        "8-float.tiff": (Image.new("F", (9, 12), 100 / 255), "TIFF", grey),
        "9-clear.webp": (Image.new("RGBA", (9, 12), (0, 0, 0, 0)), "WEBP", (255, 255, 255)),
    }
    for name, (image, format, _) in files.items():
        save(root / "train/cat" / name, image, format)
    task = Images(root, size=8)
    images, _ = task.collate(list(task.dataset("train"))[: len(files)])
    assert images.shape == (len(files), 3, 8, 8)
    for image, (name, (_, _, expected)) in zip(images, files.items(), strict=True):
        assert colour(image) == pytest.approx(expected, abs=3), name


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied(tmp_path, orientation, format):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = save(tmp_path / "photo", noise(), format, exif=exif)
    with path.open("rb") as file:
        assert np.array_equal(decoding.load(path), ImageOps.exif_transpose(Image.open(file)))


def test_damaged_exif_does_not_lose_the_picture(tmp_path):
    path = save(tmp_path / "a.jpg", format="JPEG", exif=b"Exif\0\0MM\0*\xff\xff\xff\xff")
    assert decoding.load(path).size == (20, 16)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-500]), "truncated"),
        (lambda path: path.write_bytes(b""), "empty"),
        (lambda path: path.write_text("<html>Not found</html>"), "not in a known image format"),
        (lambda path: path.write_bytes(HEIC), "HEIC"),
        (lambda path: (path.unlink(), path.symlink_to("gone.jpg")), "links to gone.jpg"),
        (lambda path: Image.new("F", (8, 8), 300).save(path, "TIFF"), "values run from 300"),
    ],
)
def test_an_unreadable_image_is_a_bad_sample_that_names_its_file(root, damage, cause):
    damage(save(root / "train/cat/b.jpg", noise(), "JPEG"))
    data = Images(root).dataset("train")
    with pytest.raises(oarlock.BadSample, match=f"train/cat/b.jpg: .*{cause}"):
        data[1]
    assert data[2][1] == 1


def test_clutter_and_stray_files_are_left_out(root):
    for name in ("cat/._a.png", "cat/.ipynb_checkpoints/a.png", ".trash/a.png", "__MACOSX/cat/a.png"):
        save(root / "train" / name)
    for name in (".DS_Store", "labels.csv", "cat/Thumbs.db", "cat/a.xml", "cat/LICENSE", "cat/clip.mov"):
        (root / "train" / name).write_text("no picture")
    assert listed(root) == [("cat/a.png", 0), ("dog/a.png", 1)]


def test_nested_linked_and_oddly_named_images_are_found_in_sorted_order(root):
    for name in ("train/cat/z/deep/1.png", "train/cat/B.PNG", "train/cat/no-extension", "elsewhere/1.png"):
        save(root / name)
    (root / "train/bird").symlink_to(root / "elsewhere")
    (root / "train/dog/link.png").symlink_to(root / "elsewhere/1.png")
    assert listed(root) == [
        ("bird/1.png", 0),
        ("cat/B.PNG", 1),
        ("cat/a.png", 1),
        ("cat/no-extension", 1),
        ("cat/z/deep/1.png", 1),
        ("dog/a.png", 2),
        ("dog/link.png", 2),
    ]


def test_a_relative_data_folder_loads(root, monkeypatch):
    monkeypatch.chdir(root)
    assert Images(".").dataset("train")[1][1] == 1


def test_val_takes_its_labels_from_train(root):
    shutil.rmtree(root / "val/cat")
    assert listed(root, "val") == [("dog/a.png", 1)]


def test_composed_and_decomposed_names_are_one_class(root):
    save(root / "train/e\u0301lan/a.png")
    save(root / "train/fox/a.png")
    save(root / "val/\xe9lan/a.png")
    assert listed(root)[-1] == ("e\u0301lan/a.png", 3)
    assert listed(root, "val")[-1] == ("\xe9lan/a.png", 3)


@pytest.mark.parametrize("name", ["valid", "validation", "Val"])
def test_val_may_have_its_other_usual_names(root, name):
    (root / "val").rename(root / name)
    assert len(Images(root).dataset("val")) == 2


def test_without_val_there_is_no_validation(root):
    shutil.rmtree(root / "val")
    assert Images(root).dataset("val") is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda root: (root / "train/cat/b.HEIC").write_bytes(HEIC), "cat/b.HEIC is in an image format"),
        (lambda root: (root / "train/cat/b").write_bytes(HEIC), "cat/b is in an image format"),
        (lambda root: save(root / "val/Dogs/a.png"), "val/Dogs is a class .* did you mean dog"),
        (lambda root: save(root / "val/flat.png"), "val/flat.png is not in a class folder"),
        (lambda root: (root / "train/owl").mkdir(), "train/owl has no images"),
        (lambda root: (root / "train/owl").symlink_to("gone"), "train/owl is a link to nothing"),
        (lambda root: (root / "train/cat/up").symlink_to(".."), "train/cat/up links back"),
        (lambda root: (root / "valid").mkdir(), "both val and valid"),
        (lambda root: [path.unlink() for path in root.glob("val/*/*")], "val has no images"),
        (lambda root: shutil.rmtree(root / "train/dog"), "only the class folder cat"),
        (lambda root: shutil.rmtree(root / "train"), "holds val/; it needs train/CLASS/"),
        (lambda root: [shutil.rmtree(path) for path in root.iterdir()], "is empty"),
        (shutil.rmtree, "does not exist"),
    ],
)
def test_a_folder_that_would_load_wrongly_is_refused_by_name(root, change, message):
    change(root)
    task = Images(root)
    with pytest.raises(oarlock.BadInput, match=message):
        task.dataset("train"), task.dataset("val")


def test_augmentation_follows_the_global_seed_and_can_be_switched_off(root):
    for split in ("train", "val"):
        save(root / split / "cat/a.png", noise())

    def draw(seed, split="train", **options):
        torch.manual_seed(seed)
        return pickle.loads(pickle.dumps(Images(root, size=16, **options).dataset(split)))[0][0]

    assert torch.equal(draw(0), draw(0))
    assert not torch.equal(draw(0), draw(1))
    assert torch.equal(draw(0, augment=False), draw(1, "val"))


def test_the_index_takes_little_more_than_its_names(tmp_path):
    index = folders.Index(tmp_path)
    for number in range(1000):
        index.add(f"{tmp_path}/n01440764/n01440764_{number:05}.JPEG", 0)
    assert index[-1] == (tmp_path / "n01440764/n01440764_00999.JPEG", 0)
    assert len(pickle.dumps(index)) < 45 * 1000
