"""The directory that an annotator imports into a labelling tool."""

import json
import shlex
import tempfile
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from gramsld_ray.data.labelled_images import LabelledImage
from gramsld_ray.data.listing import COPIES_MARKER, is_hidden
from gramsld_ray.data.messages import WarningCollector
from gramsld_ray.data.storage import Location
from gramsld_ray.datasets.export import copy_images, get_copy_names
from gramsld_ray.datasets.formats.cvat import LABEL_LIST, write_cvat
from gramsld_ray.datasets.formats.label_studio import CONFIG, write_label_studio
from gramsld_ray.progress.reporter import name_stage

_PLACEHOLDER = "object"

_HOW_TO = """\
{count} images to label. Give every object a box, and correct or delete the boxes that are already there.{remarks}

Label Studio
  1. Start it with:
       LABEL_STUDIO_LOCAL_FILES_SERVING_ENABLED=true LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT={root} label-studio
  2. Create a project. Under Labeling Setup, choose the custom template and paste in label-studio/{config}.
  3. In Settings, Cloud Storage, add a source of type Local Files with the path {images}
     Save it, but do not sync it.
  4. Import label-studio/tasks.json.
  5. Press Label All Tasks. Submit each image, also one with no objects; any other stays unlabelled.
  6. Export as JSON.

CVAT
  1. Create a task. Paste {label_list} into the labels' Raw tab, and upload {upload}.
  2. Under Actions, upload annotations.xml as "CVAT 1.1".
  3. Go through every image: CVAT does not record which ones you have seen, so all count as checked.
  4. Export the task as "CVAT for images 1.1".

labelImg or LabelMe
  Open the directory images, and save the labels to a directory outside this one.

Then save the export in {inbox}
as one file, zip or subdirectory, and run the `gramsld label` command that was printed. The run keeps earlier labels.
The next `select` or `review` replaces this directory.
"""


@dataclass(frozen=True)
class PackageResult:
    names: list[str]
    """The images in the package. Unreadable ones are omitted."""
    warnings: list[str]


@name_stage("Writing the package")
def write_package(
    out: Location, images: Location, classes: Sequence[str], items: Sequence[LabelledImage]
) -> PackageResult:
    """Replace the directory `out` with copies of the `items` in `images`, and their boxes as suggestions.

    `out` is not modified until the new package is complete. Files that a user added or edited are moved aside.
    """
    warnings, edited = WarningCollector(), _find_edited_files(out)
    backups = (out.parent / f"kept-from-{out.name}-{number}" for number in count(1))
    backup = next(path for path in backups if not path.is_directory() and not path.is_file())
    remarks = "" if classes else f"\nNo classes were given: replace `{_PLACEHOLDER}` with yours in the tool's set-up."
    if edited:
        warning = f"Files that were added to the last package, or changed in it, are now in {backup}"
        remarks += f"\n{warning}"
        warnings.add(warning, *edited)
    if out.is_local:
        out.filesystem.create_dir(out.parent.path)
    # A hidden sibling is on the same file system, so it can be renamed, and image listings skip it.
    parent = out.parent.path if out.is_local else None
    with tempfile.TemporaryDirectory(prefix=f".{out.name}-", dir=parent) as temporary:
        staging = Location.parse(temporary) / "new"
        names = dict(zip((item.name for item in items), get_copy_names(items), strict=True))
        names = copy_images(staging / "images", images, items, names, warnings)
        copies = [replace(item, name=names[item.name], status="doubtful") for item in items if item.name in names]
        _write_tool_files(staging, out, classes or [_PLACEHOLDER], copies, remarks)
        manifest = {name: (staging / name).compute_sha256() for name in _list_files(staging)}
        (staging / COPIES_MARKER).write(json.dumps(manifest).encode())
        if edited:
            (backup / COPIES_MARKER).write(b"")
        for name in edited:
            (out / name).copy_to(backup / name)
        if out.is_local:
            _swap_directories(Path(staging.path), Path(out.path), Path(temporary, "old"))
        else:
            _upload_directory(staging, out)
    return PackageResult(list(names), warnings.format_messages())


def _write_tool_files(
    staging: Location, out: Location, classes: Sequence[str], copies: Sequence[LabelledImage], remarks: str
) -> None:
    write_cvat(staging, classes, copies, len(copies))
    write_label_studio(staging / "label-studio", classes, copies)
    # A browser's upload drops directories, and CVAT matches images by their path.
    is_nested = any("/" in copy.name for copy in copies)
    if is_nested:
        with (staging / "images.zip").open_writer() as stream, zipfile.ZipFile(stream, "w") as archive:
            for copy in copies:
                archive.writestr(copy.name, (staging / "images" / copy.name).read())
    root = out.path if out.is_local else "/your/download/of/this/directory"
    text = _HOW_TO.format(
        count=len(copies),
        remarks=remarks,
        root=shlex.quote(root),
        images=f"{root}/images",
        config=CONFIG,
        label_list=LABEL_LIST,
        upload="images.zip" if is_nested else "the files in images",
        inbox=out.parent / "inbox",
    )
    (staging / "README.txt").write(text.encode())


def _find_edited_files(out: Location) -> list[str]:
    """The files that differ from the manifest. Some tools save labels in the image directory."""
    manifest = {}
    with suppress(FileNotFoundError, ValueError, TypeError):
        manifest = dict(json.loads((out / COPIES_MARKER).read()))

    def is_unchanged(name: str, size: int) -> bool:
        # A format 1 manifest has sizes, which cannot show that a text file is unchanged.
        if isinstance(manifest.get(name), int):
            return manifest[name] == size and (name == "images.zip" or name.startswith("images/"))
        return name in manifest and manifest[name] == (out / name).compute_sha256()

    return [name for name, size in _list_files(out).items() if not is_unchanged(name, size)]


def _list_files(directory: Location) -> dict[str, int]:
    """The size of each visible file, by relative path."""
    entries = (info for info in directory.list_entries(recursive=True) if info.is_file)
    sizes = {info.path.removeprefix(f"{directory.path}/"): info.size for info in entries}
    return {name: size for name, size in sizes.items() if not is_hidden(name)}


def _swap_directories(new: Path, target: Path, old: Path) -> None:
    try:
        if target.exists():
            target.rename(old)
        new.rename(target)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)


def _upload_directory(staging: Location, out: Location) -> None:
    """An object store cannot rename a prefix. In this order, every task list always finds all of its images."""
    previous, current = _list_files(out), _list_files(staging)
    if not previous:
        (out / COPIES_MARKER).write(b"{}")
    for name in sorted(current, key=lambda name: not name.startswith("images/")):
        (staging / name).copy_to(out / name)
    for name in previous.keys() - current.keys():
        (out / name).delete()
    (staging / COPIES_MARKER).copy_to(out / COPIES_MARKER)
