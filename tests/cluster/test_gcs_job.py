"""All commands with the images, the labels, the run and the export on the GCS emulator."""

import json

import gramsld_ray
from gramsld_ray.data.storage import Location
from gramsld_ray.datasets.labels import read_dataset
from tests.conftest import QUICK_SETTINGS


def test_commands_complete_job_on_gcs(gcs_store, synthetic_dataset, minimal_settings, ray_started):
    image_files = sorted(synthetic_dataset.images.iterdir())[:24]
    for file in (*image_files, synthetic_dataset.labels):
        Location.parse(gcs_store.format_uri(f"job/{file.relative_to(synthetic_dataset.root)}")).write(file.read_bytes())
    images, labels, run, output = (
        gcs_store.format_uri(f"job/{name}") for name in ("train", "human.json", "run", "voc")
    )
    # `label` reuses the pool pass of `select`, which has the same settings.
    options = {"settings": QUICK_SETTINGS | minimal_settings, "quiet": True}
    run_directory, all_names = Location.parse(run), [file.name for file in image_files]

    selected_names = gramsld_ray.select(images, run, 3, **options)
    assert len(selected_names) == 3
    assert (run_directory / "to_label.txt").read().decode().split() == selected_names

    gramsld_ray.label(images, run, labels, **options)
    results, human_images = (
        read_dataset(run_directory / "labels.json").images,
        read_dataset(synthetic_dataset.labels).images,
    )
    assert list(results) == all_names
    for name, image in human_images.items():
        assert (results[name].status, results[name].boxes.to_lists()) == ("human", image.boxes.to_lists())
    assert json.loads((run_directory / "model/model.json").read())
    assert not any(
        "/attempts/" in entry.path or "/fit-" in entry.path for entry in run_directory.list_entries(recursive=True)
    )

    # Both commands find the images from the URI that `label` recorded.
    gramsld_ray.review(run, 4)
    review_names = set((run_directory / "to_label.txt").read().decode().split())
    assert len(review_names) == 4 and review_names.isdisjoint(human_images)
    assert review_names <= {entry.base_name for entry in (run_directory / "package").list_entries(recursive=True)}

    assert gramsld_ray.export(run, "voc", output, quiet=True).images == len(all_names)
    assert set(all_names) <= {entry.base_name for entry in Location.parse(output).list_entries(recursive=True)}
    assert len(read_dataset(Location.parse(output)).images) == len(all_names)
