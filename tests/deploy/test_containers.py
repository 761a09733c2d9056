"""These files are only checked, each by its own format's tools. No container is run."""

import json
import os
import shutil
import subprocess
from importlib.resources import files

import pytest
import yaml

pytestmark = pytest.mark.servers


def test_dockerfile_parses_and_its_sources_exist(deploy_directory):
    commands = pytest.importorskip("dockerfile").parse_file(str(deploy_directory / "Dockerfile"))
    expected_instructions = {"FROM", "COPY", "RUN", "ENV", "USER", "WORKDIR", "CMD"}
    assert {command.cmd for command in commands} == expected_instructions
    sources = {source for command in commands if command.cmd == "COPY" for source in command.value[:-1]}
    assert all(any(deploy_directory.parent.glob(source)) for source in sources)
    assert {f"!{source}" for source in sources} <= set(
        (deploy_directory / "Dockerfile.dockerignore").read_text().split()
    )


def test_compose_file_is_valid_and_publishes_no_port(deploy_directory, tmp_path):
    compose = shutil.which("docker-compose") or pytest.skip("docker-compose is not installed")
    command = [
        compose,
        "-f",
        deploy_directory / "compose.yaml",
        "--profile",
        "client",
        "config",
        "--format",
        "json",
    ]
    environment = os.environ | {"CHUNKSEG_DATA": str(tmp_path), "CHUNKSEG_USER": "1000:1000"}
    services = json.loads(subprocess.check_output(command, env=environment))["services"]
    assert set(services) == {"scheduler", "worker", "chunkseg"}
    for service in services.values():
        assert "ports" not in service
        assert (service["command"] or service["entrypoint"])[0] == "cluster.sh"  # so over TLS


def test_manifest_matches_operator_and_kubernetes_schemas(deploy_directory):
    kubernetes_validate = pytest.importorskip("kubernetes_validate")
    operator = files(pytest.importorskip("dask_kubernetes")) / "operator"
    import jsonschema

    definition = operator / "deployment/helm/dask-kubernetes-operator/crds/daskcluster.yaml"
    [version] = yaml.load(definition.read_text(), yaml.CSafeLoader)["spec"]["versions"]
    manifest = yaml.safe_load((deploy_directory / "kubernetes.yaml").read_text())
    assert manifest["apiVersion"].endswith(f"/{version['name']}")
    jsonschema.Draft7Validator(version["schema"]["openAPIV3Schema"]).validate(manifest)
    scheduler, worker = (manifest["spec"][part] for part in ("scheduler", "worker"))
    for kind, spec in (
        ("Pod", scheduler["spec"]),
        ("Pod", worker["spec"]),
        ("Service", scheduler["service"]),
    ):
        resource = {"apiVersion": "v1", "kind": kind, "metadata": {"name": "chunkseg"}, "spec": spec}
        kubernetes_validate.validate(resource, "1.33", strict=True)
