"""Reading a run's COCO output, in any JSON layout, without holding its boxes in memory."""

import codecs
import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain, takewhile
from typing import IO, Any, NotRequired, TypedDict

import ijson
import numpy as np
from numpy.typing import NDArray
from pydantic import FiniteFloat, TypeAdapter, ValidationError

from gramsld_ray.data.detections import Detections
from gramsld_ray.data.garbage_collection import pause_garbage_collection
from gramsld_ray.data.labelled_images import LabelledImage
from gramsld_ray.data.messages import truncate_text
from gramsld_ray.data.storage import Location
from gramsld_ray.datasets.formats.coco import resolve_ids
from gramsld_ray.datasets.formats.schema import index_unique, make_validation_error
from gramsld_ray.errors import GramsldError

_BATCH_SIZE, _CHUNK_BYTES = 2048, 1 << 16
_NO_BOXES = Detections.of()
_RECORD = np.dtype([("image_index", "i4"), ("class_id", "i4"), ("xywh", "f8", 4), ("score", "f8"), ("ignore", "?")])


class _Category(TypedDict):
    id: int
    name: str


class _Image(TypedDict):
    id: int
    file_name: str
    width: int
    height: int
    status: NotRequired[str]


class _Annotation(TypedDict):
    image_id: int
    category_id: int
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    score: NotRequired[FiniteFloat]
    iscrowd: NotRequired[bool]


@dataclass(frozen=True)
class CocoStream:
    classes: list[str]
    images: list[LabelledImage]
    """Without their boxes."""
    _records: IO[bytes]
    """One `_RECORD` for each box, ordered by image."""
    _box_counts: NDArray[np.int64]

    def iter_images(self, keep: Callable[[LabelledImage], bool]) -> Iterator[LabelledImage]:
        """Yield the images that pass `keep`, in order, with their boxes."""
        offset = 0
        for start in range(0, len(self.images), _BATCH_SIZE):
            counts = self._box_counts[start : start + _BATCH_SIZE]
            self._records.seek(offset)
            content = self._records.read(int(counts.sum()) * _RECORD.itemsize)
            offset += len(content)
            records = np.frombuffer(content, _RECORD)
            xywh = records["xywh"]
            corners = np.sort(np.stack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]], axis=1), axis=1)
            boxes = Detections.of(corners, records["class_id"], records["score"], records["ignore"])
            images, ends = self.images[start : start + _BATCH_SIZE], np.cumsum(counts).tolist()
            for image, first, end in zip(images, [0, *ends], ends, strict=False):
                if keep(image):
                    # Indexing with an array copies, so a kept image does not keep its whole batch alive.
                    yield LabelledImage(image.name, image.size_wh, boxes[np.arange(first, end)], image.status)


@contextmanager
def open_coco_stream(file: Location) -> Iterator[CocoStream]:
    """Validate all of `file`, and spill its boxes to a temporary file."""
    with tempfile.TemporaryFile() as records:
        with pause_garbage_collection():
            categories = [entry for batch in _read_batches(file, "categories", _Category) for entry in batch]
            class_ids = index_unique((entry["id"] for entry in categories), "categories", "id", str(file))
            images, ids = [], []
            for entry in chain.from_iterable(_read_batches(file, "images", _Image)):
                ids.append(entry["id"])
                size_wh = entry["width"], entry["height"]
                images.append(LabelledImage(entry["file_name"], size_wh, _NO_BOXES, entry.get("status", "")))
            index_unique((image.name for image in images), "images", "file_name", str(file))
            counts = _spill_boxes(file, index_unique(ids, "images", "id", str(file)), class_ids, records)
        yield CocoStream([entry["name"] for entry in categories], images, records, counts)


def _spill_boxes(
    file: Location, image_indices: dict[int, int], class_ids: dict[int, int], output: IO[bytes]
) -> NDArray[np.int64]:
    """Write the annotations of `file` to `output`, ordered by image. Return the box count of each image."""
    counts, is_sorted, previous_index = np.zeros(len(image_indices), np.int64), True, 0
    for batch_index, batch in enumerate(_read_batches(file, "annotations", _Annotation)):
        records = np.empty(len(batch), _RECORD)
        for field, key, indices in (("image_index", "image_id", image_indices), ("class_id", "category_id", class_ids)):
            ids = [entry[key] for entry in batch]
            records[field] = resolve_ids(ids, indices, key, str(file), batch_index * _BATCH_SIZE)
        records["xywh"] = [entry["bbox"] for entry in batch]
        records["score"] = [entry.get("score", 1) for entry in batch]
        records["ignore"] = [entry.get("iscrowd", False) for entry in batch]
        np.add.at(counts, records["image_index"], 1)
        is_sorted &= bool((np.diff(records["image_index"], prepend=previous_index) >= 0).all())
        previous_index = records["image_index"][-1]
        output.write(records.tobytes())
    if not is_sorted:
        output.seek(0)
        unsorted = np.frombuffer(output.read(), _RECORD)
        order = np.argsort(unsorted["image_index"], kind="stable")
        output.seek(0)
        for start in range(0, len(order), _BATCH_SIZE):
            output.write(unsorted[order[start : start + _BATCH_SIZE]].tobytes())
    return counts


def _read_batches(file: Location, section: str, schema: Any) -> Iterator[list[Any]]:
    """Yield the entries of the top-level array `section`, validated against `schema`."""
    adapter = TypeAdapter(list[schema])
    encoding = json.detect_encoding(file.read(4))
    with file.filesystem.open_input_stream(file.path, compression=None, buffer_size=8 << 20) as raw:
        chunks = codecs.iterdecode(iter(partial(raw.read, _CHUNK_BYTES), b""), encoding)
        source: Any = ijson.from_iter(codecs.iterencode(chunks, "utf-8"))
        if section != "annotations":
            # Stop at the end of the array. The pass over the annotations checks the syntax of the whole file.
            source = takewhile((section, "end_array", None).__ne__, ijson.parse(source, use_float=True))
        entries = ijson.items(source, f"{section}.item", **({"use_float": True} if section == "annotations" else {}))
        offset = 0
        try:
            for batch in batched(entries, _BATCH_SIZE):
                yield adapter.validate_python(batch)
                offset += len(batch)
        except ValidationError as error:
            raise make_validation_error(error, str(file), section, offset) from None
        except (ijson.JSONError, UnicodeError) as error:
            cause = truncate_text(" ".join(str(error).split()), 200)
            raise GramsldError(f"{file} is not valid JSON ({cause}).") from None
