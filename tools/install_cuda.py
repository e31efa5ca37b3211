"""Installs opserve for CUDA into this Python: python tools/install_cuda.py [EXTRA...]

ONNX Runtime's CPU and GPU wheels install into the same folder, and an extra cannot remove a dependency. So this script
uninstalls both wheels. It then installs the GPU wheel, the `cuda` extra and opserve's other dependencies, and finally
opserve itself with --no-deps.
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
    third_party = [each for each in listed if not each.startswith("opserve")]
    return [each.replace("onnxruntime", "onnxruntime-gpu[cuda,cudnn]") for each in third_party]


def pip(*words: str | Path) -> None:
    done = subprocess.run([sys.executable, "-m", "pip", "--quiet", *words], check=False)
    if done.returncode != 0:
        raise SystemExit(done.returncode)


def main() -> None:
    wanted = requirements(sys.argv[1:])
    pip("uninstall", "--quiet", "--yes", "onnxruntime", "onnxruntime-gpu")
    pip("install", "--constraint", ROOT / "constraints.txt", *wanted)
    pip("install", "--no-deps", ROOT)


if __name__ == "__main__":
    main()
