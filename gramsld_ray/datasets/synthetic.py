"""Synthetic shelf scenes with exact boxes, for the demo and the tests. Colours are BGR throughout."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import cv2
import numpy as np
from cv2.typing import MatLike
from numpy.random import Generator

from gramsld_ray.data.detections import Detections
from gramsld_ray.data.labelled_images import LabelledImage
from gramsld_ray.data.storage import Location
from gramsld_ray.datasets.formats.coco_writer import write_coco

_Colour = tuple[int, int, int]


@dataclass(frozen=True)
class _Product:
    name: str
    shape: str
    body_colour: _Colour
    print_colour: _Colour
    motif: str


_PRODUCTS = (
    _Product("cola_can", "can", (40, 35, 200), (240, 240, 240), "waves"),
    _Product("lime_can", "can", (60, 165, 50), (240, 240, 240), "waves"),
    _Product("water_bottle", "bottle", (230, 180, 110), (150, 70, 20), "disc"),
    _Product("juice_bottle", "bottle", (30, 150, 245), (30, 110, 40), "disc"),
    _Product("milk_carton", "carton", (235, 238, 240), (190, 100, 30), "spots"),
    _Product("cocoa_carton", "carton", (205, 225, 238), (35, 60, 110), "stripes"),
)
CLASSES = tuple(product.name for product in _PRODUCTS)

# Each scene samples one assortment, so cans and cartons never co-occur.
_ASSORTMENTS = ((0, 1, 2), (0, 1, 3), (2, 4, 5), (3, 4, 5))
# Width over height, and the usual height in pixels of a 320×240 scene.
_SHAPES = {"can": (0.62, 72), "bottle": (0.42, 95), "carton": (0.56, 88)}
_SPRITE_HEIGHT = 128
_EMPTY_FRACTION = 0.05
_MIN_VISIBLE_FRACTION = 0.72


def generate_dataset(directory: Path, train: int, test: int, seed: int, size_wh: tuple[int, int] = (320, 240)) -> None:
    """Write `train` and `test` JPEG images of `size_wh` pixels, and their COCO files, under `directory`.

    The outputs are `train/`, `test/`, `train.json` and `test.json`. An image depends only on `seed`, split and index.
    """
    root = Location.parse(directory)
    for stream, (split, count) in enumerate((("train", train), ("test", test))):
        (directory / split).mkdir(parents=True, exist_ok=True)
        images = []
        for index in range(count):
            pixels, boxes = _draw_scene(np.random.default_rng([seed, stream, index]), size_wh)
            name = f"{split}_{index:04d}.jpg"
            (root / split / name).write(cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, 90])[1].tobytes())
            images.append(LabelledImage(name, size_wh, boxes))
        write_coco(root / f"{split}.json", CLASSES, images)


def _draw_scene(rng: Generator, size_wh: tuple[int, int]) -> tuple[MatLike, Detections]:
    width, height = size_wh
    scale = min(width / 320, height / 240)
    image, bottom_range = _draw_background(rng, size_wh)
    # The instance id of each pixel; 0 is the background.
    instance_ids = np.zeros((height, width), dtype=np.uint8)
    class_ids: list[int | None] = []
    areas: list[int] = []
    objects = list(_sample_objects(rng))
    # Back to front, so that nearer objects occlude farther ones.
    bottoms = np.sort(rng.uniform(*bottom_range, len(objects)))
    for bottom, index in zip(bottoms, rng.permutation(len(objects)), strict=True):
        class_id, sprite, nominal_height = objects[index]
        sprite = _transform_sprite(rng, sprite, nominal_height * scale)
        mask = sprite[..., 3] > 127
        rows, columns = mask.shape
        top = int(np.clip(bottom - rows, 0, height - rows))
        for left in rng.integers(0, width - columns + 1, 12):
            window = np.s_[top : top + rows, left : left + columns]
            candidate_ids = instance_ids.copy()
            candidate_ids[window][mask] = len(areas) + 1
            visible = np.bincount(candidate_ids.ravel(), minlength=len(areas) + 2)[1:-1]
            if (visible >= _MIN_VISIBLE_FRACTION * np.array(areas)).all():
                _composite_sprite(image[window], sprite)
                instance_ids = candidate_ids
                class_ids.append(class_id)
                areas.append(int(mask.sum()))
                break
    boxes = []
    for number, class_id in enumerate(class_ids, 1):
        if class_id is not None:
            x, y, w, h = cv2.boundingRect((instance_ids == number).view(np.uint8))
            boxes.append(Detections.of([x, y, x + w, y + h], class_id))
    return _apply_camera_effects(rng, image), Detections.concat(boxes)


def _sample_objects(rng: Generator) -> Iterator[tuple[int | None, MatLike, int]]:
    """Yield the class id (None for clutter), BGRA sprite and nominal height of each object in one scene."""
    if rng.random() >= _EMPTY_FRACTION:
        assortment = _ASSORTMENTS[rng.integers(len(_ASSORTMENTS))]
        for class_id in rng.choice(assortment, rng.choice(5, p=(0.1, 0.2, 0.3, 0.25, 0.15)) + 1):
            product = _PRODUCTS[class_id]
            yield int(class_id), _draw_product(rng, product), _SHAPES[product.shape][1]
    for _ in range(rng.integers(1, 4)):
        yield None, _draw_clutter(rng), int(rng.integers(28, 58))


def _draw_background(rng: Generator, size_wh: tuple[int, int]) -> tuple[MatLike, tuple[float, float]]:
    """Return a wall behind a shelf, and the range of rows for the bottom edges of objects."""
    width, height = size_wh
    image = np.zeros((height, width, 3), dtype=np.uint8)
    cv2.rectangle(image, (0, 0), size_wh, _sample_colour(rng, 70), -1)
    line_colour, step = _sample_colour(rng, 50), int(rng.integers(22, 70))
    if rng.random() < 0.6:
        image[:, step // 2 :: step] = line_colour
        if rng.random() < 0.5:
            image[step // 2 :: step] = line_colour
    for _ in range(rng.integers(4)):
        x, y, w, h = (rng.uniform((0, 0, 0.08, 0.08), (0.9, 0.3, 0.25, 0.3)) * np.tile(size_wh, 2)).astype(int)
        cv2.rectangle(image, (x, y), (x + w, y + h), _sample_colour(rng, 190), -1)
        cv2.rectangle(image, (x, y), (x + w, y + h), line_colour, 2)
    back, front = int(height * rng.uniform(0.42, 0.62)), int(height * rng.uniform(0.88, 1.0))
    grain = cv2.resize(rng.normal(1, 0.08, (40, 4)), (width, front - back))
    surface = np.array(_sample_colour(rng, 140))
    image[back:front] = (grain[..., None] * surface).clip(0, 255)
    image[front:] = surface * 0.55
    return image, (back + 0.06 * height, front)


def _draw_product(rng: Generator, product: _Product) -> MatLike:
    label = _draw_texture(product)
    width = label.shape[1] // 2
    # Rolling the texture simulates a rotation about the vertical axis.
    sprite = np.roll(label, int(rng.integers(-width // 3, width // 3)), axis=1)[:, :width].copy()
    xs = np.linspace(-1, 1, width)
    light = rng.uniform(-0.5, 0.5)
    ys = np.arange(_SPRITE_HEIGHT)
    if product.shape == "carton":
        half_width = np.interp(ys, (0, 7, 26), (0.8, 0.8, 1))
        sprite[:26] = np.array(product.body_colour) * 0.85
        sprite[:7] = product.print_colour
        shade = np.where(xs * np.sign(light) < -rng.uniform(0.45, 0.9), 0.68, 1.0)
    else:
        if product.shape == "can":
            half_width = np.interp(ys, (0, 4, 12, 119, 127), (0.8, 0.84, 1, 1, 0.8))
            sprite[:9] = sprite[-5:] = (200, 198, 195)
        else:
            half_width = np.interp(ys, (0, 20, 32, 46, 120, 127), (0.38, 0.36, 0.75, 1, 1, 0.82))
            sprite[:12] = product.print_colour
        shade = 0.55 + 0.45 * np.sqrt(1 - xs**2) + 0.3 * np.exp(-(((xs - light) / 0.12) ** 2))
    alpha = (np.abs(xs) <= half_width[:, None]) * 255
    return np.dstack([(sprite * shade[:, None]).clip(0, 255), alpha]).astype(np.uint8)


@cache
def _draw_texture(product: _Product) -> MatLike:
    """Return the texture of the full circumference of `product`, two sprites wide."""
    width = round(_SPRITE_HEIGHT * _SHAPES[product.shape][0])
    face = np.full((_SPRITE_HEIGHT, width, 3), product.body_colour, dtype=np.uint8)
    if product.motif == "waves":
        x = np.arange(width + 1)
        for y, thickness in ((78, 9), (98, 3)):
            wave = np.column_stack([x, y + 9 * np.sin(2 * np.pi * x / width)]).astype(np.int32)
            cv2.polylines(face, [wave], False, product.print_colour, thickness, cv2.LINE_AA)
    elif product.motif == "disc":
        face[62:108] = (240, 240, 240)
        cv2.circle(face, (width // 2, 85), 16, product.body_colour, -1, cv2.LINE_AA)
        cv2.circle(face, (width // 2, 85), 16, product.print_colour, 3, cv2.LINE_AA)
    elif product.motif == "spots":
        for centre in ((14, 74), (50, 80), (28, 104), (60, 113)):
            cv2.circle(face, centre, 11, product.print_colour, -1, cv2.LINE_AA)
    else:
        for y in (64, 86, 108):
            face[y : y + 13] = product.print_colour
    word = product.name.partition("_")[0].upper()
    cv2.putText(face, word, (4, 53), cv2.FONT_HERSHEY_SIMPLEX, width / 140, product.print_colour, 2, cv2.LINE_AA)
    return np.hstack([face, face])


def _draw_clutter(rng: Generator) -> MatLike:
    """A ball, a mug, a pile of books or a pot plant, often in a product's colour."""
    sprite = np.zeros((64, 80, 4), dtype=np.uint8)
    product_colour = _PRODUCTS[rng.integers(len(_PRODUCTS))].body_colour
    colour = (*(product_colour if rng.random() < 0.4 else _sample_colour(rng, 220)), 255)
    kind = rng.integers(4)
    if kind == 0:
        cv2.circle(sprite, (40, 34), 29, colour, -1)
    elif kind == 1:
        cv2.rectangle(sprite, (8, 10), (54, 63), colour, -1)
        cv2.circle(sprite, (56, 35), 15, colour, 6)
    elif kind == 2:
        for y in range(16, 64, 12):
            x = int(rng.integers(12))
            cv2.rectangle(sprite, (x, y), (x + 66, y + 11), (*_sample_colour(rng, 200), 255), -1)
    else:
        for x in rng.integers(8, 72, 7).tolist():
            cv2.line(sprite, (40, 42), (x, int(rng.integers(3, 22))), (50, 130, 45, 255), 4)
        cv2.fillConvexPoly(sprite, np.array([(22, 38), (58, 38), (52, 63), (28, 63)], np.int32), colour)
    sprite[..., :3] = sprite[..., :3] * (1 - 0.45 * np.linspace(-0.7, 1, 80)[:, None] ** 2)
    return sprite


def _transform_sprite(rng: Generator, sprite: MatLike, nominal_height: float) -> MatLike:
    """Scale and rotate `sprite`. The result has premultiplied alpha, which avoids edge artefacts."""
    sprite = sprite * (sprite[..., 3:] > 0)
    scale = nominal_height * rng.uniform(0.8, 1.12) / len(sprite)
    sprite = cv2.resize(sprite, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    size = np.array(sprite.shape[1::-1])
    matrix = cv2.getRotationMatrix2D((size / 2).tolist(), rng.uniform(-6, 6), 1)
    rotated_size = np.ceil(np.abs(matrix[:, :2]) @ size).astype(int)
    matrix[:, 2] += (rotated_size - size) / 2
    return cv2.warpAffine(sprite, matrix, rotated_size.tolist())


def _composite_sprite(window: MatLike, sprite: MatLike) -> None:
    window[:] = (window * (1 - sprite[..., 3:] / 255) + sprite[..., :3]).clip(0, 255)


def _apply_camera_effects(rng: Generator, image: MatLike) -> MatLike:
    """Apply uneven, tinted lighting, blur and sensor noise to `image`."""
    height, width = image.shape[:2]
    light = rng.uniform(0.7, 1.1) * rng.uniform(0.78, 1.15, (2, 3, 1)) * rng.uniform(0.9, 1.1, 3)
    blurred = cv2.GaussianBlur(image, (3, 3), rng.uniform(0.3, 0.9))
    lit = np.multiply(blurred, cv2.resize(light.astype(np.float32), (width, height)))
    lit += (rng.random((height, width, 1), dtype=np.float32) - 0.5) * rng.uniform(4, 16)
    return lit.clip(0, 255).astype(np.uint8)


def _sample_colour(rng: Generator, max_saturation: int) -> _Colour:
    hsv = rng.integers((0, 0, 110), (180, max_saturation, 240)).astype(np.uint8)
    blue, green, red = cv2.cvtColor(hsv.reshape(1, 1, 3), cv2.COLOR_HSV2BGR).ravel().tolist()
    return int(blue), int(green), int(red)
