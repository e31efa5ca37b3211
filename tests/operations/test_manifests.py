"""Starts a server as each manifest would. No cluster reads them here."""

import re
import shlex

import numpy as np
import pytest
import yaml

from tests.support import models
from tests.support.server import OPSERVE, Server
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
    with Server(*flags, "--host=127.0.0.1", "--port=0", command=OPSERVE, env=variables) as server:
        probes = [probe["httpGet"]["path"] for name, probe in container.items() if name.endswith("Probe")]
        assert {server.get(path, {"Host": "10.1.2.3:8000"}).status for path in probes} == {200}
        path, body = f"/v2/models/{'named' if 'kserve' in file else 'model'}/infer", np.float32([4]).tobytes()
        headers = {"Authorization": "Bearer read-key", "Inference-Header-Content-Length": "0"}
        assert server.post(path, body, headers).outputs["y"] == 8
