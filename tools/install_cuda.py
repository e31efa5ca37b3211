"""Installs opserve for CUDA into this Python: python tools/install_cuda.py [EXTRA...]

ONNX Runtime's CPU and GPU wheels own the same folder, and no extra can take a dependency away. So this removes both,
installs opserve's other dependencies, its extra `cuda` and the GPU wheel, and then opserve itself without dependencies.
"""

import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def requirements(extras: list[str]) -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = list(project["dependencies"])
    for extra in ("cuda", *extras):
        listed += project["optional-dependencies"][extra]
    return [
        each.replace("onnxruntime", "onnxruntime-gpu[cuda,cudnn]") for each in listed if not each.startswith("opserve")
    ]


def pip(*words: str | Path) -> None:
    if status := subprocess.run([sys.executable, "-m", "pip", "--quiet", *words], check=False).returncode:
        raise SystemExit(status)


def main() -> None:
    wanted = requirements(sys.argv[1:])
    pip("uninstall", "--quiet", "--yes", "onnxruntime", "onnxruntime-gpu")
    pip("install", "--constraint", ROOT / "constraints.txt", *wanted)
    pip("install", "--no-deps", ROOT)


if __name__ == "__main__":
    main()
