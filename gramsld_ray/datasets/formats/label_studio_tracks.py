"""Label Studio's video tracks: keyframes, interpolated as its editor shows them.

Its frames count from 1 at the `frameRate` of the labelling configuration, whatever the video's rate.
"""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, Field

from gramsld_ray.data.detections import Detections
from gramsld_ray.datasets.formats.geometry import compute_rectangle_corners, convert_xywh
from gramsld_ray.datasets.formats.raw import AnnotationBuilder, RawImage, Shape
from gramsld_ray.datasets.formats.schema import Number, Side, validate_model

_DEFAULT_FRAME_RATE = 24


class _Keyframe(BaseModel):
    frame: Annotated[Number, Field(ge=0)]
    time: Side = 0
    """`frame` divided by the frame rate."""
    enabled: bool = True
    """Whether the track continues after this keyframe."""
    x: Number
    y: Number
    width: Number
    height: Number
    rotation: Number | None = None


class _Value(BaseModel):
    sequence: list[_Keyframe]
    frame_count: Annotated[Side, Field(alias="framesCount")] = 0
    duration: Side = 0


@dataclass(frozen=True)
class Track:
    template: Shape
    """The class, flag and score."""
    keyframes: list[_Keyframe]
    frame_rate: float

    def interpolate_shape(self, time_s: float, size_wh: tuple[float, float]) -> Shape | None:
        """The shape at `time_s` in a frame of `size_wh`; None while the track is not shown."""
        frame = time_s * self.frame_rate + 1
        nearest_frame = (frame + 0.5) // 1
        index = bisect_right(self.keyframes, nearest_frame, key=lambda keyframe: keyframe.frame) - 1
        if index < 0 or not (self.keyframes[index].enabled or self.keyframes[index].frame == nearest_frame):
            return None
        start = self.keyframes[index]
        # After the last keyframe, an enabled track keeps its box.
        end = self.keyframes[min(index + start.enabled, len(self.keyframes) - 1)]
        weight = max(frame - start.frame, 0) / (end.frame - start.frame) if end.frame > start.frame else 0
        x, y, width, height = (
            (getattr(start, field) * (1 - weight) + getattr(end, field) * weight) * side / 100
            for field, side in zip(("x", "y", "width", "height"), size_wh * 2, strict=True)
        )
        delta_degrees = ((end.rotation or 0) - (start.rotation or 0) + 180) % 360 - 180
        degrees = (start.rotation or 0) + delta_degrees * weight
        points = compute_rectangle_corners(convert_xywh(x, y, width, height), degrees, pivot=(x, y))
        return self.template._replace(points=points)


def parse_track(template: Shape, value: dict[str, Any], position: str) -> Track:
    parsed = validate_model(_Value, value, position)
    keyframes = sorted(parsed.sequence, key=lambda keyframe: keyframe.frame)
    if keyframes and keyframes[-1].time and keyframes[-1].frame:
        return Track(template, keyframes, keyframes[-1].frame / keyframes[-1].time)
    if parsed.frame_count and parsed.duration:
        return Track(template, keyframes, parsed.frame_count / parsed.duration)
    return Track(template, keyframes, _DEFAULT_FRAME_RATE)


def collect_tracks(builder: AnnotationBuilder, video_name: str, tracks: list[Track], status: str) -> None:
    """Add one entry for the video. It is expanded to frames once it is known which are sampled."""
    if any(not track.template.label for track in tracks):
        builder.warnings.add("Video tracks without a class were left out of", video_name)
    tracks = [track for track in tracks if track.template.label and track.keyframes]

    def interpolate_tracks(time_s: float, size_wh: tuple[int, int]) -> Detections:
        return builder.build_boxes([shape for track in tracks if (shape := track.interpolate_shape(time_s, size_wh))])

    # Without the video, only the classes of these boxes are of use.
    boxes = builder.build_boxes([track.template._replace(points=[(0, 0), (1, 1)]) for track in tracks])
    image = RawImage(video_name, None, boxes, status, in_fractions=True, interpolate_tracks=interpolate_tracks)
    builder.images.append(image)
