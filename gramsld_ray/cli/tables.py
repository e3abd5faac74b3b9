"""The commands' results as text and tables."""

import math

from rich import box
from rich.console import Group, RenderableType
from rich.table import Column, Table

from gramsld_ray.cli.output import format_command_line, format_flags
from gramsld_ray.data.command_lines import join_path
from gramsld_ray.data.messages import truncate_text
from gramsld_ray.evaluation.metrics import Evaluation, Metrics
from gramsld_ray.evaluation.results import BenchmarkResult, LabelResult, SourceSummary


def format_label_summary(result: LabelResult, run: str, address: str | None = None) -> str:
    """`run` and `address` are the command's arguments; unlike `result.run`, a URI keeps its options."""
    assessment = result.verdict
    lines = [result.count_summary, f"Co-training stopped after round {result.rounds[-1].number}: {result.stop_reason}."]
    if result.unreadable:
        lines.append(f"{result.unreadable} unreadable images are listed in {result.run}/unreadable.txt.")
    if result.best_round != result.rounds[-1].number:
        lines.append(
            f"Later rounds had more errors on the human labels, so the model of round {result.best_round} was kept."
        )
    lines += [
        "",
        assessment.headline,
        *assessment.measurements,
        *(f"Warning: {warning}" for warning in assessment.warnings),
        "",
        f"Report:   {result.run}/report.html",
        f"Labels:   {result.run}/labels.json",
        f"Detector: {result.run}/model",
        f"Next: {assessment.advice}:",
        f"  {format_command_line(result.build_next_arguments(run))}",
    ]
    if assessment.grade == "poor" and result.automatic:
        flags = format_flags({"--budget": min(result.human, result.automatic), "--address": address})
        arguments = ["gramsld", "select", result.images, "--run", run, "--config", join_path(run, "settings.yaml")]
        lines += ["or select images that differ from the labelled ones:", f"  {format_command_line(arguments + flags)}"]
    if result.automatic:
        predict_command = format_command_line(result.build_predict_arguments(run))
        lines += ["To run the detector, on these or other images:", f"  {predict_command}"]
    return "\n".join(lines)


def build_sources_table(summaries: list[SourceSummary]) -> Table:
    table = Table("Number", "Added", "Kind", "Images", "State", Column("Source", overflow="fold"), box=box.SIMPLE_HEAD)
    for summary in summaries:
        added = f"{summary.created.astimezone():%Y-%m-%d %H:%M}"
        state = "withdrawn" if summary.is_withdrawn else "active"
        table.add_row(str(summary.number), added, summary.kind, str(summary.image_count or ""), state, summary.source)
    return table


def build_evaluation_table(result: Evaluation) -> Table:
    table = _create_table(f"{result.images} images", "Boxes", "AP50", "AP", "Precision", "Recall", "Mean IoU")

    for name, metrics in result.per_class.items():
        table.add_row(truncate_text(name), str(metrics.true_boxes), *_format_ap(metrics), *_format_ratios(metrics))
    table.add_section()
    table.add_row("All classes", str(result.true_boxes), *_format_ap(result), *_format_ratios(result))
    if result.human_images_excluded:
        table.caption = f"Excluded: {result.human_images_excluded} images with human labels."
    return table


def build_benchmark_tables(result: BenchmarkResult) -> RenderableType:
    models = _create_table("Test split", "AP50", "AP")
    models.add_row(f"IT ({result.labelling.human} labelled images)", *_format_ap(result.initial))
    models.add_row("Gram-SLD", *_format_ap(result.gram_sld))
    if full := result.full:
        models.add_row("FS (all labels)", *_format_ap(full))
        models.add_row("DIFF", f"{full.ap50 - result.gram_sld.ap50:.1f}", f"{full.ap - result.gram_sld.ap:.1f}")
    if branches := result.branches:
        models.add_section()
        models.add_row("Branch 1 alone", f"{branches.first_ap50:.1f}")
        models.add_row("Branch 2 alone", f"{branches.second_ap50:.1f}")
        if not math.isnan(branches.error_correlation):
            models.add_row("Correlation of their errors", f"{branches.error_correlation:.2f}")
    pool = _create_table("Pool labels", "Precision", "Recall", "Mean IoU")
    pool.add_row(f"{result.pool.images} images", *_format_ratios(result.pool))
    times = _create_table("Stage", "Seconds")
    for stage, seconds in result.seconds.items():
        times.add_row(stage, f"{seconds:.1f}")
    return Group(models, pool, times)


def _create_table(name_heading: str, *numeric_headings: str) -> Table:
    return Table(name_heading, *(Column(heading, justify="right") for heading in numeric_headings), box=box.SIMPLE_HEAD)


def _format_ap(metrics: Metrics) -> list[str]:
    return [f"{metrics.ap50:.1f}", f"{metrics.ap:.1f}"]


def _format_ratios(metrics: Metrics) -> list[str]:
    return [f"{ratio:.3f}" for ratio in (metrics.precision, metrics.recall, metrics.mean_iou)]
