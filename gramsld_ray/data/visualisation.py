"""Class colours, and copies of images with their boxes drawn on them."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from gramsld_ray.data.detections import Detections
from gramsld_ray.data.images import read_image
from gramsld_ray.data.listing import COPIES_MARKER
from gramsld_ray.data.storage import Location
from gramsld_ray.errors import GramsldError

_MAX_SIDE = 4096
_COMMENT = b"drawn by gramsld predict"
_HEADER_BYTES = 128
_DIRECTORY_HINT = "choose a new or empty directory for the drawings"
_GOLDEN_ANGLE_DEGREES = 137.5


def format_class_colour(class_id: int) -> str:
    """A light colour as `#rrggbb`. Hues are a golden angle apart, so that consecutive classes contrast."""
    return "#" + bytes(ImageColor.getrgb(f"hsv({(120 + class_id * _GOLDEN_ANGLE_DEGREES) % 360}, 65%, 100%)")).hex()


@dataclass(frozen=True)
class DrawingWriter:
    images: Location
    directory: Location

    def get_file(self, name: str) -> Location:
        """A suffix other than JPEG's is kept, so that a.png and a.jpg do not collide."""
        return self.directory / (name if name.lower().endswith((".jpg", ".jpeg")) else f"{name}.jpg")

    def check_overwrite(self, names: Iterable[str]) -> None:
        """Refuse to replace anything but earlier drawings."""
        if self.directory.is_file():
            raise GramsldError(f"The directory for drawings, {self.directory}, is a file.")
        if not self.directory.list_entries():
            return
        if self.directory == self.images or not (self.directory / COPIES_MARKER).is_file():
            raise GramsldError(f"{self.directory} holds files of yours; {_DIRECTORY_HINT}.")
        for file in map(self.get_file, names):
            if file.is_file() and _COMMENT not in file.read(_HEADER_BYTES):
                raise GramsldError(f"{file} was not drawn by `predict`; {_DIRECTORY_HINT}.")

    def create(self) -> None:
        (self.directory / COPIES_MARKER).write(b"")

    def write(self, name: str, boxes: Detections, classes: Sequence[str]) -> None:
        """Draw `boxes`, in upright pixels, on the image `name`."""
        decoded = read_image(self.images / name)
        image = Image.fromarray(decoded.rgb)
        image.thumbnail((_MAX_SIDE, _MAX_SIDE))
        _draw_boxes(image, boxes.scale(np.divide(image.size, decoded.size_wh)), classes)
        content = io.BytesIO()
        image.save(content, "JPEG", quality=90, subsampling=0, comment=_COMMENT)
        self.get_file(name).write(content.getvalue())


def _draw_boxes(image: Image.Image, boxes: Detections, classes: Sequence[str]) -> None:
    line_width = max(2, max(image.size) // 400)
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(6 * line_width)
    # The highest-scoring box is drawn last, on top.
    for row in np.argsort(boxes.score):
        class_id, xyxy = int(boxes.class_id[row]), boxes.xyxy[row].round().tolist()
        colour = format_class_colour(class_id)
        draw.rectangle(xyxy, outline=colour, width=line_width)
        text = f"{classes[class_id]} {boxes.score[row]:.2f}"
        width, height = draw.textbbox((0, 0), text, font)[2] + 2 * line_width, 8 * line_width
        left, top = max(0, min(xyxy[0], image.width - width)), max(0, xyxy[1] - height)
        draw.rectangle((left, top, left + width, top + height), fill=colour)
        draw.text((left + line_width, top), text, "black", font)
