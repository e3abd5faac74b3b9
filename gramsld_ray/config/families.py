"""The detector families and their defaults, as plain values. Reading them loads no torch."""

from typing import Any, NamedTuple

DINOV2_BACKBONE = "vit_small_patch14_dinov2.lvd142m"
SIDE_MULTIPLE = 32
"""An end-to-end detector's input has sides that are multiples of this, in pixels."""


class Family(NamedTuple):
    path: str
    """Its class, as `module:Class`."""
    defaults: dict[str, Any]
    """Values of settings. A preset, a config file and overrides take precedence."""
    reads_pixels: bool = True
    """`Detector.reads_pixels`, without importing torch."""


# Also a plug-in's defaults. Augmentation is online, so there are no stored views; a fold would train a full network.
_END_TO_END: dict[str, Any] = {
    **{"backbone": "resnet18.a1_in1k", "input_size": 320, "steps": 600, "round_steps": 300, "learning_rate": 2e-3},
    **{"delta_acc": 0.5, "rho": 0.5, "rho_co": 0.4, "views": 0, "folds": 0, "refine": False, "max_rounds": 2},
    "batch_size": 8,
}
_PACKAGE = "gramsld_ray.detectors.families"
_RESNET_50 = "resnet50.a1_in1k"


def _define_family(path: str, **defaults: Any) -> Family:
    return Family(f"{_PACKAGE}.{path}", _END_TO_END | defaults)


FAMILIES = {
    "dinov2": Family(f"{_PACKAGE}.dinov2:FrozenDinov2", {"backbone": DINOV2_BACKBONE}, reads_pixels=False),
    "retinanet": _define_family("retinanet:RetinaNet", backbone=_RESNET_50, delta_acc=0.55),
    "faster-rcnn": _define_family(
        "faster_rcnn:FasterRcnn", backbone="vgg16.tv_in1k", delta_acc=0.85, rho=0.8, rho_co=0.7
    ),
    "deformable-rfcn": _define_family(
        "deformable_rfcn:DeformableRfcn", backbone=_RESNET_50, delta_acc=0.75, rho=0.7, rho_co=0.6
    ),
    "ssd": _define_family("ssd:Ssd", backbone=_RESNET_50, rho=0.45, rho_co=0.35),
    "yolov2": _define_family("yolov2:YoloV2", rho=0.4, rho_co=0.3),
}


def is_import_path(detector: str) -> bool:
    module, _, name = detector.partition(":")
    return all(word.isidentifier() for word in (*module.split("."), name))


def get_family_defaults(detector: str) -> dict[str, Any]:
    return FAMILIES[detector].defaults if detector in FAMILIES else _END_TO_END
