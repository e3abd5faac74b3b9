"""Class identities, which persist across renames and merges."""

from collections.abc import Sequence

from gramsld_ray.data.detections import Detections
from gramsld_ray.datasets.classes import remap_class_ids
from gramsld_ray.runs.entries import ClassEntry


class ClassTable:
    """Maps every present or former class name to an integer key. A revision is an entry's sequence number."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._bindings: dict[str, list[tuple[int, int]]] = {}
        """Per name, the (revision, key) pairs in order of revision."""
        self._merged_into: dict[int, int] = {}
        self._declared: set[int] = set()
        self._removed: set[int] = set()

    def list_classes(self) -> dict[int, str]:
        """The present classes by key, in order of first appearance."""
        return {key: self._names[key] for key in sorted(self._declared - self._removed - self._merged_into.keys())}

    def resolve_key(self, key: int) -> int:
        """Follow merges from `key` to the class that absorbed it."""
        while key in self._merged_into:
            key = self._merged_into[key]
        return key

    def find_key(self, name: str, revision: int | None = None) -> int | None:
        """The key of the class that `name` meant at `revision` (default: the latest)."""
        if not (bindings := self._bindings.get(name)):
            return None
        keys = [key for bound_at, key in bindings if revision is None or bound_at <= revision]
        return self.resolve_key(keys[-1] if keys else bindings[0][1])

    def translate_name(self, name: str, revision: int | None = None) -> str | None:
        """The present name of what `name` meant at `revision`: None if removed, and `name` itself if unknown."""
        key = self.find_key(name, revision)
        return name if key is None else None if key in self._removed else self._names[key]

    def translate_boxes(
        self, boxes: Detections, names: Sequence[str], revision: int | None, present_names: Sequence[str]
    ) -> Detections:
        """Renumber `boxes` from `names`, as of `revision`, to `present_names`. Boxes of removed classes are dropped."""
        class_ids = {name: class_id for class_id, name in enumerate(present_names)}
        boxes = remap_class_ids(boxes, [class_ids.get(self.translate_name(name, revision) or "", -1) for name in names])
        return boxes[boxes.class_id >= 0]

    def extend_names(self, present_names: Sequence[str], names: Sequence[str], revision: int | None) -> list[str]:
        """`present_names`, followed by the present form of those `names` of `revision` that it lacks."""
        translated_names = filter(None, (self.translate_name(name, revision) for name in names))
        return list(dict.fromkeys([*present_names, *translated_names]))

    def declare_class(self, name: str, revision: int) -> int:
        """The key for a name that a label uses. A former name maps to its renamed class."""
        key = self._find_or_create_key(name, revision)
        self._declared.add(key)
        return key

    def apply_entry(self, entry: ClassEntry, revision: int) -> None:
        """Never fails, since a withdrawal can remove the entry that introduced `entry.name`."""
        key = self._find_or_create_key(entry.name, revision)
        if entry.operation == "add":
            if self._names[key] != entry.name:
                key = self._create_key(entry.name, revision)
            self._declared.add(key)
            self._removed.discard(key)
        elif entry.operation == "remove":
            self._removed.add(key)
        elif entry.operation == "merge" or entry.target in self.list_classes().values():
            if (target_key := self._find_or_create_key(entry.target, revision)) != key:
                self._merged_into[key] = target_key
                if key in self._declared:
                    self._declared.add(target_key)
        else:
            self._names[key] = entry.target
            self._bindings.setdefault(entry.target, []).append((revision, key))

    def _find_or_create_key(self, name: str, revision: int) -> int:
        key = self.find_key(name)
        return self._create_key(name, revision) if key is None else key

    def _create_key(self, name: str, revision: int) -> int:
        self._bindings.setdefault(name, []).append((revision, len(self._names)))
        self._names.append(name)
        return len(self._names) - 1
