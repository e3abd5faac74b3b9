"""The parts of a label file that only the images can resolve: video frames, and corners given as a size."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import islice

import numpy as np

from gramsld_ray.data.headers import read_headers
from gramsld_ray.data.images import ImageHeader
from gramsld_ray.data.messages import WarningCollector, format_names
from gramsld_ray.data.storage import Location
from gramsld_ray.data.video import format_frame_name, locate_frames, parse_frame_name, read_frame_size
from gramsld_ray.datasets.formats.bbox_conventions import infer_from_bounds, report_convention
from gramsld_ray.datasets.formats.cvat import parse_frame_index
from gramsld_ray.datasets.formats.raw import RawImage, RawLabels
from gramsld_ray.datasets.name_matching import NameIndex
from gramsld_ray.errors import GramsldError, InvalidVideoError

_MAX_HEADER_COUNT = 200


class _Pool:
    """Indexes of the image names, each built on first use."""

    def __init__(self, directory: Location, names: Sequence[str]) -> None:
        self.directory, self._names = directory, names
        self.locate_frames = cache(lambda video: locate_frames(directory / video, self.frame_numbers[video]))

    @cached_property
    def image_index(self) -> NameIndex:
        return NameIndex(self._names)

    @cached_property
    def video_index(self) -> NameIndex:
        return NameIndex(self.frame_numbers)

    @cached_property
    def frame_numbers(self) -> dict[str, list[int]]:
        """The sampled frames of each video. Exported copies have the same names, but no video file."""
        numbers = defaultdict(list)
        for video, number in filter(None, map(parse_frame_name, self._names)):
            numbers[video].append(number)
        return {video: frame_numbers for video, frame_numbers in numbers.items() if (self.directory / video).is_file()}

    @cached_property
    def extracted_frame_indices(self) -> set[int]:
        """Of the image files that are named as CVAT names frames."""
        return {index for index in map(parse_frame_index, self._names) if index is not None}

    def find_video(self, name: str, source_name: str) -> str | None:
        match = self.video_index.match([name], source_name).get(name)
        return match.name if match else None

    def read_frame_size(self, video: str) -> tuple[int, int] | None:
        try:
            return read_frame_size(self.directory / video)
        except InvalidVideoError:
            return None


def resolve_labels(
    raws: list[RawLabels], directory: Location, names: Sequence[str], warnings: WarningCollector
) -> list[RawLabels]:
    """`raws` with labels for videos moved to the sampled frames among `names`, the images in `directory`."""
    pool, resolved = _Pool(directory, names), []
    for raw in raws:
        try:
            if raw.cvat_video is not None:
                raw = _resolve_cvat_frames(raw, pool, warnings)
            frames = [frame for image in raw.images for frame in _expand_tracks(image, raw.source_name, pool, warnings)]
            raw = replace(raw, images=frames)
        except (InvalidVideoError, OSError) as error:
            raise GramsldError(f"Cannot read the video that {raw.source_name} labels: {error}.") from error
        resolved.append(_resolve_bbox_convention(raw, pool, warnings) if raw.may_be_xyxy else raw)
    return resolved


def _resolve_cvat_frames(raw: RawLabels, pool: _Pool, warnings: WarningCollector) -> RawLabels:
    """CVAT numbers frames by decode index, and the pool by timestamp. They differ if the frame rate varies."""
    indices = [parse_frame_index(image.name) for image in raw.images]
    frames = {index: image for index, image in zip(indices, raw.images, strict=True) if index is not None}
    if not frames or not pool.frame_numbers or frames.keys() & pool.extracted_frame_indices:
        return raw
    images = [image for index, image in zip(indices, raw.images, strict=True) if index is None]
    if len(images) + len(frames) < len(raw.images):
        raise GramsldError(f"{raw.source_name} holds the frames of several videos; export each CVAT task by itself.")
    if raw.cvat_video:
        video = pool.find_video(raw.cvat_video, raw.source_name)
    else:
        video = _infer_video(next(iter(frames.values())).size_wh, raw.source_name, pool, warnings)
    if video is None or pool.read_frame_size(video) is None:
        return raw
    positions = pool.locate_frames(video)
    for number, position in positions.items():
        if image := frames.get(position.decode_index):
            images.append(replace(image, name=format_frame_name(video, number), alias=""))
    if unsampled := frames.keys() - {position.decode_index for position in positions.values()}:
        warnings.add(
            "Labels for frames that `frames_per_second` does not sample were left out",
            f"{len(unsampled)} of {len(frames)} in {posixpath.basename(raw.source_name)} for {video}",
        )
    return replace(raw, images=images)


def _infer_video(size_wh: tuple[int, int] | None, source_name: str, pool: _Pool, warnings: WarningCollector) -> str:
    videos = list(pool.frame_numbers)
    if len(videos) > 1 and size_wh:
        videos = [video for video in videos if pool.read_frame_size(video) == size_wh] or videos
    if len(videos) > 1:
        raise GramsldError(
            f"{source_name} does not name its video, which could be any of {format_names(videos)}; "
            'export the task, not a job, as "CVAT for video 1.1".'
        )
    warnings.add(
        "CVAT frames that name no video were matched to the only one that fits", f"{source_name} to {videos[0]}"
    )
    return videos[0]


def _expand_tracks(image: RawImage, source_name: str, pool: _Pool, warnings: WarningCollector) -> list[RawImage]:
    """The sampled frames on which a track is shown. As in CVAT's tracks, the other frames are unlabelled."""
    if image.interpolate_tracks is None:
        return [image]
    video = pool.find_video(image.name, source_name)
    if video is None or (size_wh := pool.read_frame_size(video)) is None:
        warnings.add("Video tracks were left out, because their video is missing or unreadable", image.name)
        return []
    frames = [
        RawImage(format_frame_name(video, number), size_wh, boxes, image.status)
        for number, position in pool.locate_frames(video).items()
        if len(boxes := image.interpolate_tracks(position.time_s, size_wh))
    ]
    if not frames:
        warnings.add("Video tracks cover no frame that `frames_per_second` samples in", video)
    return frames


def _resolve_bbox_convention(raw: RawLabels, pool: _Pool, warnings: WarningCollector) -> RawLabels:
    images_with_boxes = (image for image in raw.images if len(image.boxes))
    sample = {image.name: image for image in islice(images_with_boxes, _MAX_HEADER_COUNT)}
    aliases = {name: image.alias for name, image in sample.items() if image.alias}
    matches = pool.image_index.match(sample, raw.source_name, aliases)
    matched = {match.name: sample[name] for name, match in matches.items()}
    rows = [
        (*xywh, *(matched[name].size_wh or header.size_wh))
        for name, header in read_headers(pool.directory, matched).items()
        if isinstance(header, ImageHeader)
        for xywh in matched[name].boxes.xywh
    ]
    table = np.array(rows).reshape(-1, 6)
    if not rows or infer_from_bounds(table[:, :4], table[:, 4:], False, False, raw.source_name, warnings) != "xyxy":
        return raw
    report_convention("xyxy", raw.source_name, warnings)
    return replace(raw, images=[replace(each, boxes=replace(each.boxes, xyxy=each.boxes.xywh)) for each in raw.images])
