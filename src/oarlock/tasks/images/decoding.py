"""Tell image files from other files, and decode any of them to upright 8-bit RGB."""

import io
import warnings
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

import oarlock

# Pillow knows more, but some of those are not pictures, and EPS would run Ghostscript on the file.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "PPM", "WEBP", "AVIF", "JPEG2000", "TGA")

_READABLE = "jpg jpeg jpe jfif mpo png apng bmp gif tif tiff ppm pgm pbm pnm webp avif jp2 j2k tga"
_UNREADABLE = (
    "heic heif hif jxl jxr svg eps psd xcf exr hdr dcm dicom nii fits ico pcx qoi dds "
    "raw dng cr2 cr3 nef arw orf raf rw2"
)
# Annotations may be as many as the images, so they are not opened.
_OTHER = "txt xml json csv md yaml xmp aae"

Kind = Literal["image", "unreadable", "other"]
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(_READABLE.split(), "image"),
    **dict.fromkeys(_UNREADABLE.split(), "unreadable"),
    **dict.fromkeys(_OTHER.split(), "other"),
}

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def kind(path: str) -> Kind:
    """Classify a file by its extension or, if that is unknown, by its first bytes."""
    if known := _KINDS.get(path.rpartition(".")[2].lower()):
        return known
    try:
        if Path(path).exists() and not Path(path).is_file():
            return "other"  # opening a pipe would wait for ever
        with Path(path).open("rb") as file:
            if _is_heic(file.read(12)):
                return "unreadable"
            Image.open(file, formats=_formats())
    except UnidentifiedImageError:
        return "other"
    except (OSError, ValueError, Image.DecompressionBombError):
        pass  # It may be an image, so it stays in, and loading it reports the cause.
    return "image"


def load(path: Path, enough: int | None = None) -> Image.Image:
    """Decode an image as a viewer shows it. A large JPEG may be downscaled, to no less than `enough` pixels a side."""
    try:
        with warnings.catch_warnings():
            # Damaged metadata is common and harmless, and Pillow's warning does not name the file.
            warnings.simplefilter("ignore", UserWarning)
            with path.open("rb") as file:
                image = Image.open(file, formats=_formats())
                if enough:
                    image.draft(None, (enough, enough))
                image.load()
                turn = _exif_rotation(image)
        rgb = _to_rgb(image)
        return rgb if turn is None else rgb.transpose(turn)
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many types on damaged files
        raise oarlock.BadSample(
            f"cannot read the image {path}: {_cause(path, error)}; replace or remove the file"
        ) from error


def plain_jpeg(path: Path) -> tuple[bytes, int, int] | None:
    """Return the bytes, height and width of a JPEG that any decoder reads as `load` does; None for other files."""
    try:
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.simplefilter("ignore", UserWarning)
            content = file.read() if file.peek(2).startswith(b"\xff\xd8") else b""
            # A decoder that reads only a crop would not notice a missing end.
            if not content.endswith(b"\xff\xd9"):
                return None
            image = Image.open(io.BytesIO(content), formats=["JPEG"])
            is_plain = image.mode in ("RGB", "L") and _exif_rotation(image) is None
    except (OSError, ValueError, Image.DecompressionBombError):
        return None
    return (content, image.height, image.width) if is_plain else None


def _formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _is_heic(head: bytes) -> bool:
    return head[4:12] in (b"ftypheic", b"ftypheix")


def _exif_rotation(image: Image.Image) -> Image.Transpose | None:
    # ImageOps.exif_transpose also rewrites the metadata, and fails on tags that it cannot write.
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # the pixels are intact, and viewers show them as stored
        return None


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow would clip these at 255, which turns nearly every 16-bit picture white.
        white = 1 if image.mode == "F" else 65535
        values = np.asarray(image)
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"its values run from {values.min()} to {values.max()}, not within 0 to {white}")
        image = Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        # Transparent pixels hold arbitrary colours.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _cause(path: Path, error: Exception) -> str:
    if isinstance(error, UnidentifiedImageError):
        with path.open("rb") as file:
            head = file.read(12)
        if _is_heic(head):
            return "it is in HEIC format, which must be converted to JPEG or PNG"
        return "it is not in a known image format" if head else "it is empty"
    if isinstance(error, FileNotFoundError) and path.is_symlink():
        return f"it links to {path.readlink()}, which is missing"
    return getattr(error, "strerror", None) or str(error)
