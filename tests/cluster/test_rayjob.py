"""cluster/rayjob.yaml against the constraints of KubeRay 1.7.1's operator.

They are those of ray-operator/controllers/ray/utils/validation.go that apply to the fields that the manifest uses.
"""

import re
from importlib.metadata import version
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from packaging.version import Version

from gramsld_ray.engine.autoscaling import MAX_WORKERS_LABEL

HERE = Path(__file__).parent
*ACCOUNTS, JOB = yaml.safe_load_all((HERE.parents[1] / "cluster/rayjob.yaml").read_text())
CLUSTER = JOB["spec"]["rayClusterSpec"]
GROUPS = [CLUSTER["headGroupSpec"], *CLUSTER["workerGroupSpecs"]]
LABEL_PATTERN = r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?"


def test_rayjob_uses_only_fields_with_tested_constraints():
    """A new field may have further operator constraints: add them to this module."""
    job_fields = {"entrypoint", "backoffLimit", "shutdownAfterJobFinishes", "ttlSecondsAfterFinished", "rayClusterSpec"}
    autoscaler_fields = {"enableInTreeAutoscaling", "autoscalerOptions"}
    worker_fields = {"groupName", "replicas", "minReplicas", "maxReplicas"}
    assert JOB["metadata"].keys() == {"name"}
    assert JOB["spec"].keys() <= job_fields
    assert CLUSTER.keys() <= {"rayVersion", "authOptions", "headGroupSpec", "workerGroupSpecs", *autoscaler_fields}
    assert (CLUSTER["authOptions"].keys(), CLUSTER["autoscalerOptions"].keys()) == ({"mode"}, {"idleTimeoutSeconds"})
    for group in GROUPS:
        assert group.keys() <= {"serviceType", "labels", "rayStartParams", "template", *worker_fields}
        assert "restartPolicy" not in group["template"]["spec"]
        assert not any("env" in container for container in group["template"]["spec"]["containers"])


def test_rayjob_satisfies_job_constraints():
    # An RFC 1035 label of at most 47 characters.
    assert re.fullmatch(r"[a-z]([-a-z0-9]{0,45}[a-z0-9])?", JOB["metadata"]["name"])
    assert JOB["spec"]["backoffLimit"] >= 0 and JOB["spec"]["ttlSecondsAfterFinished"] >= 0
    assert JOB["spec"]["shutdownAfterJobFinishes"] or not JOB["spec"]["ttlSecondsAfterFinished"]


def test_rayjob_satisfies_cluster_constraints():
    assert CLUSTER["authOptions"]["mode"] == "token" and Version(CLUSTER["rayVersion"]) >= Version("2.52.0")
    assert CLUSTER["autoscalerOptions"]["idleTimeoutSeconds"] >= 0
    assert all(0 <= group["minReplicas"] <= group["maxReplicas"] for group in CLUSTER["workerGroupSpecs"])


@pytest.mark.parametrize("group", GROUPS, ids=lambda group: group.get("groupName", "head"))
def test_rayjob_satisfies_group_constraints(group):
    assert group["template"]["spec"]["containers"]
    assert not {"labels", "redis-username"} & group["rayStartParams"].keys()
    for key, value in group.get("labels", {}).items():
        assert re.fullmatch(LABEL_PATTERN, key) and re.fullmatch(LABEL_PATTERN, value)


def test_rayjob_declares_ray_version_and_maximum_worker_count():
    assert Version(CLUSTER["rayVersion"]).release[:2] == Version(version("ray")).release[:2]
    assert f"=={CLUSTER['rayVersion']}\n" in (HERE.parents[1] / "cluster/requirements.txt").read_text()
    maximum_count = sum(group["maxReplicas"] for group in CLUSTER["workerGroupSpecs"])
    assert CLUSTER["headGroupSpec"]["labels"] == {MAX_WORKERS_LABEL: str(maximum_count)}


def test_rayjob_pods_and_accounts_match_kubernetes_schema():
    pods = [{"apiVersion": "v1", "kind": "Pod", **group["template"]} for group in GROUPS]
    for resource in (*ACCOUNTS, *pods):
        kubernetes_validate.validate(resource, "1.33", strict=True)
    assert {pod["spec"]["serviceAccountName"] for pod in pods} == {account["metadata"]["name"] for account in ACCOUNTS}
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate({**pods[0], "spec": {**pods[0]["spec"], "toleration": []}}, "1.33", strict=True)
