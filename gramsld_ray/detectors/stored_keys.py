"""The keys of safetensors files, where they differ from the attribute names in a `state_dict`."""

from torch import nn

# By class: attribute name -> stored name. Stored models depend on the stored names, so never change one.
_STORED_NAMES = {
    "_BoxClassifier": {"class_counts": "seen", "initial_weight": "first_weight", "initial_fraction": "first_share"},
    "_Dinov2Branch": {"tower": "view", "box_head": "where", "class_head": "what"},
    "_FasterRcnnBranch": {"tower": "view"},
    "_RfcnBranch": {"tower": "view", "score_maps": "banks"},
    "_SsdBranch": {"towers": "views"},
    "_YoloBranch": {"tower": "view"},
    "DeformableConvolution": {"convolution": "plain"},
    "DenseHead": {"stem": "view"},
    "Pyramid": {"lateral": "narrow"},
    "Refiner": {"edge_head": "mix", "appearance_head": "by_looks", "aspect_head": "by_shape", "has_examples": "seen"},
    "Ssd": {"lateral": "narrow"},
    "TwoStageDetector": {"rpn": "proposer"},
    "YoloV2": {"lateral": "narrow"},
}


def map_stored_keys(network: nn.Module) -> dict[str, str]:
    """Map each key of `network.state_dict()` to its key in a safetensors file. A plug-in's classes keep their names."""
    renamed = {
        (*(path.split(".") if path else ()), attribute): stored_name
        for path, module in network.named_modules(remove_duplicate=False)
        for cls in type(module).__mro__
        if cls.__module__.startswith(f"{__package__}.")
        for attribute, stored_name in _STORED_NAMES.get(cls.__name__, {}).items()
    }
    paths = [tuple(key.split(".")) for key in network.state_dict()]
    return {".".join(path): ".".join(renamed.get(path[: i + 1], n) for i, n in enumerate(path)) for path in paths}
