"""Labels in another tool's format, with copies of their images."""

import posixpath
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import batched

from gramsld_ray.data.images import UnreadableImageError, encode_portable_copy
from gramsld_ray.data.labelled_images import LabelledImage
from gramsld_ray.data.listing import COPIES_MARKER, HEIF_SUFFIXES, is_hidden
from gramsld_ray.data.messages import WarningCollector, truncate_text
from gramsld_ray.data.storage import Location
from gramsld_ray.datasets.formats.coco_writer import write_coco
from gramsld_ray.datasets.formats.cvat import write_cvat
from gramsld_ray.datasets.formats.label_studio import write_label_studio
from gramsld_ray.datasets.formats.voc import write_voc
from gramsld_ray.datasets.formats.yolo_writer import write_yolo
from gramsld_ray.datasets.splits import assign_splits
from gramsld_ray.errors import GramsldError

FORMATS = ("coco", "yolo", "voc", "cvat", "label-studio")

_PORTABLE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp")
_COPY_BATCH_SIZE = 256


@dataclass
class DatasetResult:
    image_count: int
    box_count: int
    warnings: list[str]


def write_dataset(
    out: Location,
    to: str,
    classes: Sequence[str],
    listed: Sequence[LabelledImage],
    images: Location | None,
    read_boxes: Callable[[], Iterable[LabelledImage]] | None = None,
) -> DatasetResult:
    """Write one of `FORMATS`, with copies from the directory `images` if given. Unreadable images are omitted.

    If the `listed` images lack their boxes, each call of `read_boxes` iterates over them with boxes.
    """
    read_images, warnings, result = read_boxes or partial(iter, listed), WarningCollector(), DatasetResult(0, 0, [])
    names = {image.name: image.name for image in listed}
    if to != "coco":
        names = dict(zip(names, get_copy_names(listed, to in ("yolo", "voc"), images is not None), strict=True))
        (out / COPIES_MARKER).write(b"")
    if to == "yolo":
        splits = assign_splits(read_images(), classes, warnings)
        names = {name: f"{splits[name]}/{copy_name}" for name, copy_name in names.items()}
    if to != "coco" and images is not None:
        names = copy_images(out / ("JPEGImages" if to == "voc" else "images"), images, listed, names, warnings)

    def iterate_renamed() -> Iterator[LabelledImage]:
        for image in read_images():
            if image.name not in names:
                continue
            if to == "yolo" and image.boxes.ignore.any():
                warnings.add("YOLO has no ignore regions, so they were left out of", image.name)
            result.box_count += image.boxes.ignore.tolist().count(False)
            yield LabelledImage(names[image.name], image.size_wh, image.boxes, image.status)

    writers: dict[str, Callable[[Location, Sequence[str], Iterable[LabelledImage]], None]] = {
        "coco": write_coco,
        "yolo": write_yolo,
        "voc": write_voc,
        "cvat": partial(write_cvat, count=len(names)),
        "label-studio": write_label_studio,
    }
    writers[to](out, classes, iterate_renamed())
    result.image_count, result.warnings = len(names), warnings.format_messages()
    return result


def get_copy_names(items: Sequence[LabelledImage], paired_by_stem: bool = False, portable: bool = True) -> list[str]:
    """Return the file name of each item's copy. A name only gains a suffix, so that it still matches the original.

    With `paired_by_stem`, names must differ in more than their suffix. With `portable`, they have a common file type.
    """
    names = []
    for item in items:
        if item.name.startswith("/") or is_hidden(item.name):
            raise GramsldError(f"The image name {truncate_text(item.name)} is not a path within the images directory.")
        if not portable or item.name.lower().endswith(_PORTABLE_SUFFIXES):
            names.append(item.name)
        else:
            names.append(item.name + (".jpg" if item.name.lower().endswith(HEIF_SUFFIXES) else ".png"))
    key = (lambda name: posixpath.splitext(name)[0].casefold()) if paired_by_stem else str
    counts = Counter(map(key, names))
    names = [name + posixpath.splitext(name)[1] if counts[key(name)] > 1 else name for name in names]
    first: dict[str, str] = {}
    for item, name in zip(items, names, strict=True):
        if first.setdefault(posixpath.splitext(name)[0] if paired_by_stem else name, item.name) != item.name:
            raise GramsldError(f"The copy of {truncate_text(item.name)} would replace another image's; rename it.")
    return names


def copy_images(
    out: Location, images: Location, items: Iterable[LabelledImage], names: dict[str, str], warnings: WarningCollector
) -> dict[str, str]:
    """Copy each item from `images` to its entry of `names` in `out`. Return the entries that were copied.

    An image that is unreadable, or no longer has the labelled size, is reported in `warnings`. Raise if all are.
    """

    def copy_image(item: LabelledImage) -> str | None:
        try:
            content, size_wh = encode_portable_copy(images / item.name, posixpath.splitext(names[item.name])[1])
        except UnreadableImageError as error:
            return error.reason
        if size_wh != tuple(item.size_wh):
            return "it is {}×{}, but was {}×{} when it was labelled".format(*size_wh, *item.size_wh)
        (out / names[item.name]).write(content)
        return None

    copied = {}
    # Threads hide an object store's latency. A disk gains nothing, and video frames decode fastest in order.
    with ThreadPoolExecutor(1 if images.is_local and out.is_local else 8) as pool:
        for batch in batched(items, _COPY_BATCH_SIZE):
            for item, reason in zip(batch, pool.map(copy_image, batch), strict=True):
                if reason is None:
                    copied[item.name] = names[item.name]
                else:
                    warnings.add("Unreadable or changed images were left out", f"{item.name} ({reason})")
    if names and not copied:
        raise GramsldError(" ".join([f"No image could be copied from {images}.", *warnings.format_messages()]))
    return copied
