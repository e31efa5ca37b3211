"""Starts a server as each manifest would. No cluster reads them here."""

import re
import shlex

import numpy as np
import pytest
import yaml

from tests.support import models
from tests.support.server import OPSERVE, Server
from tests.support.triton import Triton
from tools.generate import ROOT


def image_variables():
    block = re.search(r"^ENV ((?:.*\\\n)*.*)", (ROOT / "docker/Dockerfile").read_text(), re.MULTILINE)[1]
    pairs = (word.split("=", 1) for word in shlex.split(block.replace("\\\n", " ")))
    return {name: value for name, value in pairs if name.startswith("OPSERVE_")}


@pytest.mark.parametrize("file", ["kubernetes-replicas", "kubernetes-writable", "kserve-runtime"])
@pytest.mark.thorough
def test_its_container_starts_and_its_probes_pass(file, tmp_path):
    def here(text):
        return re.sub("(^|=)/", rf"\1{tmp_path}/", text).replace("{{.Name}}", "named")

    spec = next(yaml.safe_load_all((ROOT / f"docker/{file}.yaml").read_text()))["spec"]
    [container] = spec.get("template", {"spec": spec})["spec"]["containers"]
    for folder in ("models", "mnt/models"):
        models.scale(tmp_path / folder / "model.onnx", 2)
    variables = {name: here(value) for name, value in image_variables().items()}
    variables |= {entry["name"]: entry["valueFrom"]["secretKeyRef"]["key"] for entry in container["env"]}
    command, *flags = map(here, container["args"])
    assert (command, "--strict-readiness" in flags) == ("serve", True)
    with Server(*flags, "--host=127.0.0.1", "--port=0", "--grpc-port=0", command=OPSERVE, env=variables) as server:
        probes = [probe["httpGet"]["path"] for name, probe in container.items() if name.endswith("Probe")]
        assert {server.get(path, {"Host": "10.1.2.3:8000"}).status for path in probes} == {200}
        path, body = f"/v2/models/{'named' if 'kserve' in file else 'model'}/infer", np.float32([4]).tobytes()
        headers = {"Authorization": "Bearer read-key", "Inference-Header-Content-Length": "0"}
        assert server.post(path, body, headers).outputs["y"] == 8
        with Triton(server, "grpc") as client:
            key = {"authorization": "Bearer read-key"}
            assert client.run(path.split("/")[3], {"x": np.float32([4])}, headers=key).as_numpy("y") == 8


@pytest.mark.parametrize("file", ["kubernetes-replicas", "kubernetes-writable"])
def test_a_service_leads_to_the_grpc_port(file):
    workload, service = yaml.safe_load_all((ROOT / f"docker/{file}.yaml").read_text())
    [container] = workload["spec"]["template"]["spec"]["containers"]
    numbers = {port["name"]: port["containerPort"] for port in container["ports"]}
    [target] = [port["targetPort"] for port in service["spec"]["ports"] if port["name"] == "grpc"]
    assert f"--grpc-port={numbers[target]}" in container["args"]


def test_compose_publishes_the_grpc_port_but_the_image_alone_opens_none():
    for service in yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"].values():
        assert service["environment"]["OPSERVE_GRPC_PORT"] in [port.split(":")[1] for port in service["ports"]]
    assert "OPSERVE_GRPC_PORT" not in image_variables()
