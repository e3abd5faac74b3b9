"""The cluster files, as far as they can be checked without a cloud."""

import os
import re
import shlex
import stat
import subprocess
import tomllib
from importlib.metadata import version
from pathlib import Path

import cfnlint.api
import pytest
import yaml
from packaging.requirements import Requirement
from packaging.version import Version
from ray.autoscaler._private.auth_token import AUTH_TOKEN_REMOTE_PATH
from ray.autoscaler._private.docker import docker_start_cmds
from ray.autoscaler._private.util import prepare_config, validate_config, with_envs
from ray.autoscaler.sdk import get_docker_host_mount_location
from ray.runtime_env import RuntimeEnv
from ray.scripts.scripts import start

from gramsld_ray.engine.autoscaling import MAX_WORKERS_LABEL

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PINS = dict(re.findall(r"^([\w-]+).*==(.+)$", (ROOT / "cluster/requirements.txt").read_text(), re.MULTILINE))


def read_yaml_documents(name):
    return list(yaml.safe_load_all((ROOT / name).read_text()))


@pytest.mark.parametrize("name", ["aws", "gcp", "on-premises"])
def test_ray_up_file_is_valid_and_requires_token(name):
    config = prepare_config(*read_yaml_documents(f"cluster/{name}.yaml"))
    validate_config(config)
    assert config["auth_mode"] == "token"
    assert config["head_setup_commands"] == config["worker_setup_commands"] == []
    assert config["docker"]["image"].endswith(f":{PROJECT['version']}")
    arguments = shlex.split(config["head_start_ray_commands"][-1].partition("ray start")[2])
    head = start.make_context("start", arguments).params
    assert (head["dashboard_host"], head["num_cpus"]) == ("127.0.0.1", 0)
    assert head["labels"] == f"{MAX_WORKERS_LABEL}={config['max_workers']}"


@pytest.mark.parametrize(
    ("name", "overrides"),
    [("aws", {"SecurityGroupIds", "IamInstanceProfile"}), ("gcp", {"networkInterfaces", "serviceAccounts"})],
)
def test_cloud_nodes_override_default_network_and_permissions(name, overrides):
    (config,) = read_yaml_documents(f"cluster/{name}.yaml")
    types = config["available_node_types"]
    assert all(overrides <= node["node_config"].keys() for node in types.values())
    assert (types["gpu"]["min_workers"], types["gpu"]["max_workers"]) == (0, config["max_workers"])


def test_aws_stack_is_valid_and_refuses_unrestricted_ssh():
    assert cfnlint.api.lint((ROOT / "cluster/aws-stack.yaml").read_text()) == []
    pattern = read_yaml_documents("cluster/aws-stack.yaml")[0]["Parameters"]["AdminCidr"]["AllowedPattern"]
    assert re.match(pattern, "203.0.113.7/32") and not re.match(pattern, "0.0.0.0/0")


def run_script(script, **options):
    return subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True, **options).stdout


def test_on_premises_head_overrides_autoscaler_v2():
    (config,) = read_yaml_documents("cluster/on-premises.yaml")
    # As `ray up` prefixes it. A shell function replaces `ray`, and prints the value that it would see.
    (command,) = with_envs(config["head_start_ray_commands"][-1:], {"RAY_enable_autoscaler_v2": "1"})
    assert run_script(f'ray() {{ echo "$1 $RAY_enable_autoscaler_v2"; }}; {command}') == "start 0\n"


@pytest.mark.parametrize("name", ["aws", "gcp", "on-premises"])
def test_ray_up_file_makes_token_readable_only_in_container(name, tmp_path):
    (config,) = read_yaml_documents(f"cluster/{name}.yaml")
    mount_directory = get_docker_host_mount_location(config["cluster_name"])
    host_directory = tmp_path / "mounts"
    token = host_directory / AUTH_TOKEN_REMOTE_PATH
    token.parent.mkdir(parents=True)
    token.touch(0o600)
    for command in config.get("initialization_commands", []):
        if mount_directory in command:
            run_script(command.replace(mount_directory, str(host_directory)))
    assert (stat.S_IMODE(token.stat().st_mode), stat.S_IMODE(host_directory.stat().st_mode)) == (0o640, 0o700)
    # With `echo` as the Docker command, the shell prints the arguments that Docker would get.
    mounts, options = {AUTH_TOKEN_REMOTE_PATH: ""}, config["docker"]["run_options"]
    command = docker_start_cmds("user", "image", mounts, "name", options, config["cluster_name"], "/home/ray", "echo")
    arguments = run_script(command).split()
    assert f"--group-add={os.getgid()}" in arguments
    assert f"{mount_directory}/{AUTH_TOKEN_REMOTE_PATH}:/home/ray/.ray/auth_token" in arguments


def test_aws_stack_allows_first_spot_request():
    (policy,) = read_yaml_documents("cluster/aws-stack.yaml")[0]["Resources"]["HeadRole"]["Properties"]["Policies"]
    statements = policy["PolicyDocument"]["Statement"]
    (statement,) = (statement for statement in statements if statement["Action"] == "iam:CreateServiceLinkedRole")
    assert statement["Condition"] == {"StringEquals": {"iam:AWSServiceName": "spot.amazonaws.com"}}


def test_documented_deploy_command_acknowledges_named_iam_resources():
    assert "InstanceProfileName" in (ROOT / "cluster/aws-stack.yaml").read_text()
    assert re.findall(r"--capabilities (\w+)", (ROOT / "docs/clusters.md").read_text()) == ["CAPABILITY_NAMED_IAM"]


def test_gcp_setup_enables_apis_before_using_them():
    # A shell function replaces `gcloud`, and prints each call.
    script = 'gcloud() { echo "$@"; }; source cluster/gcp-setup.sh project bucket 203.0.113.7/32'
    first_call, *later_calls = (line.split() for line in run_script(script, cwd=ROOT).splitlines())
    api_names = {"artifacts": "artifactregistry", "projects": "cloudresourcemanager"}
    assert first_call[:2] == ["services", "enable"]
    assert set(first_call[2:]) == {f"{api_names.get(call[0], call[0])}.googleapis.com" for call in later_calls}


def test_ray_requirement_allows_only_tested_minor_version():
    (ray,) = (requirement for requirement in map(Requirement, PROJECT["dependencies"]) if requirement.name == "ray")
    major, minor, _ = Version(version("ray")).release
    assert [f"{major}.{minor + offset}.0" in ray.specifier for offset in (-1, 0, 1)] == [False, True, False]


def test_dockerfile_copies_files_that_build_needs():
    (copied,) = re.findall(r"^COPY .*pyproject.toml.*", (ROOT / "cluster/Dockerfile").read_text(), re.MULTILINE)
    assert {PROJECT["readme"], *PROJECT["license-files"]} <= set(copied.split())
    assert all((ROOT / name).is_file() for name in PROJECT["license-files"])


def test_requirements_pin_every_dependency_to_allowed_version():
    for requirement in map(Requirement, PROJECT["dependencies"]):
        assert PINS[requirement.name] in requirement.specifier
    assert f"FROM rayproject/ray:{PINS['ray']}-" in (ROOT / "cluster/Dockerfile").read_text()


def test_pip_runtime_environment_installs_pinned_versions(monkeypatch):
    monkeypatch.chdir(ROOT)
    (pip_environment,), (base_environment,) = (
        read_yaml_documents("jobs/runtime_env_pip.yaml"),
        read_yaml_documents("jobs/runtime_env.yaml"),
    )
    assert base_environment.items() <= pip_environment.items()
    assert f"torch=={PINS['torch']}" in RuntimeEnv(**pip_environment)["pip"]["packages"]
