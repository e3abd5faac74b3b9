"""Identifiers and file names use standard technical terms, and no metaphors or everyday words.

`python tests/test_vocabulary.py [PATH...]` prints the offenders under each path, by file.
"""

import ast
import re
import sys
from fnmatch import fnmatch
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
DIRECTORIES = ("gramsld_ray", "tests", "benchmarks")

# The standard term, and the words that it replaces. Plurals in -s are banned with them.
REPLACEMENTS = {
    "annotator or human": "person people",
    "apply_nms": "strongest",
    "baseline": "yardstick",
    "builder or collect": "gathering",
    "candidate": "guess guesses guessed",
    "chunk": "stretch stretches stretched piecewise",
    "classifier": "namer",
    "cluster fixture": "rig",
    "complete, all or integer": "whole",
    "concurrent or adjacent": "beside",
    "confident": "sure unsure",
    "crop": "cut",
    "detector_config": "blueprint",
    "directory": "folder",
    "duplicate": "rival",
    "error or false_negative": "mistake missed",
    "expand": "grown",
    "expected, requested or target": "wanted",
    "fingerprint": "stamp",
    "fraction or quota": "share",
    "ground_truth": "truth",
    "ignored": "bearing",
    "image or thumbnail": "photo picture",
    "index, path or position": "place placed where",
    "inject_fault": "strike",
    "jitter_colour": "relit relight",
    "log": "say",
    "low_score": "faint faintest",
    "metadata": "facts",
    "metrics": "figures",
    "outlier": "stranger strangest",
    "padded_image": "canvas",
    "predictions, matches or result": "found",
    "preview": "glimpse glance",
    "proxy or placeholder": "stand_in",
    "pseudo_label": "admit admitted admission",
    "rank assignment": "seating seat seated attend",
    "recovered": "mended",
    "refinement_pass or appearance": "look looked opinion",
    "rejected_box": "suspect suspected",
    "request or export": "ask asked hand_out handed_out",
    "resources": "crew",
    "same_name_file": "namesake",
    "score_agreement or assessment": "judge verdict",
    "selected, labelled or the element's noun": "own ours theirs chosen known taken",
    "signals or report_data": "evidence findings",
    "similarity": "likeness",
    "size_limit or capacity": "allowance room",
    "statistics or cluster_state": "census",
    "synthetic_dataset": "shelf",
    "the best round, or final": "delivered delivers",
    "thresholds": "rules",
    "timeout": "patience",
    "training job or task": "course lesson",
    "training set": "teaching taught teach",
    "true_positives": "hits",
    "uncertainty": "doubt belief",
    "uncertainty or embedding pass": "scout scouted scouting survey surveyed",
    "unmatched": "alone",
    "warning": "note",
    "watchdog or liveness": "watching stranding",
}
STANDARD_TERMS = {word: term for term, words in REPLACEMENTS.items() for word in words.split()}

# Established terms that contain a banned word.
TECHNICAL_TERMS = ("ground_truth", "in_place")

# Names that the user docs show, by the files that may define them.
DOCUMENTED_NAMES = {
    "gramsld_ray/api/*": {"demo.folder", "evaluate.found", "evaluate.truth", "rescore.found"},
    "gramsld_ray/cli/*": {"demo.folder", "evaluate.found", "evaluate.truth", "rescore.found"},
}

# Attributes whose names are keys in summary.json or model.json.
STORED_KEYS = {
    "gramsld_ray/evaluation/results.py": {"LabelResult.verdict"},
    "gramsld_ray/inference/model_file.py": {"ModelFile.rules"},
}


def find_banned_words(identifier):
    """The banned words in a snake_case or CamelCase identifier."""
    text = f"_{re.sub(r'(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Za-z])(?=[0-9])', '_', identifier).lower()}_"
    for term in TECHNICAL_TERMS:
        text = re.sub(rf"_{term}s?_", "_", text)
    return [word for word in STANDARD_TERMS if f"_{word}_" in text or f"_{word}s_" in text]


def iter_definitions(node, owner=""):
    """Yield (line, enclosing function or class, name) for each name that the code itself chooses."""
    for child in ast.iter_child_nodes(node):
        child_owner = owner
        match child:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                yield child.lineno, owner, name
                child_owner = name
            case (
                ast.Name(id=name, ctx=ast.Store())
                | ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store())
                | ast.arg(arg=name)
                | ast.alias(asname=str(name))
                | ast.ExceptHandler(name=str(name))
                | ast.MatchAs(name=str(name))
            ):
                yield child.lineno, owner, name
        yield from iter_definitions(child, child_owner)


def find_offenders(relative_path, source):
    """Map each identifier with a banned word to its first line; 0 for a part of the file's path."""
    allowed_names = {
        name
        for pattern, names in (*DOCUMENTED_NAMES.items(), *STORED_KEYS.items())
        if fnmatch(relative_path, pattern)
        for name in names
    }
    path_parts = [(0, "", part) for part in relative_path.removesuffix(".py").split("/")]
    offenders = {}
    for line, owner, name in (*path_parts, *iter_definitions(ast.parse(source))):
        if name not in offenders and f"{owner}.{name}" not in allowed_names and find_banned_words(name):
            offenders[name] = line
    return offenders


def format_report(paths):
    """The offenders in the Python files at or under `paths`, by file. Empty if there are none."""
    lines = []
    for file in sorted(file for path in paths for file in ([path] if path.is_file() else path.rglob("*.py"))):
        relative_path = file.relative_to(ROOT).as_posix()
        if offenders := find_offenders(relative_path, file.read_bytes()):
            lines.append(relative_path)
            for name, line in offenders.items():
                lines.append(f"  {line}: {name} -> {'; '.join(map(STANDARD_TERMS.get, find_banned_words(name)))}")
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("", []),
        ("def read(output_folder): ...", ["output_folder"]),
        ("class RunFolders: ...", ["RunFolders"]),
        ("PATIENCE_S = [own1 for own1 in rows]", ["PATIENCE_S", "own1"]),
        ("self.stand_in = np.where(shared_owner)", ["stand_in"]),
        ("ground_truth = truth = placeholder = 0", ["truth"]),
        ("def demo(folder): ...", []),
        ("def benchmark(folder): ...", ["folder"]),
    ],
)
def test_find_offenders_matches_complete_words_in_definitions(source, expected):
    assert list(find_offenders("gramsld_ray/api/example.py", source)) == expected


@pytest.mark.parametrize("directory", DIRECTORIES)
def test_identifiers_contain_no_banned_words(directory):
    report = format_report([ROOT / directory])
    assert not report, f"Use the standard terms:\n{report}"


if __name__ == "__main__":
    sys.exit(format_report([Path(path).resolve() for path in sys.argv[1:] or DIRECTORIES]) or 0)
