"""The `opserve` command."""

import click

from opserve._cli.bench.command import bench
from opserve._cli.call import call
from opserve._cli.check import check
from opserve._cli.cluster import cluster
from opserve._cli.get import get
from opserve._cli.importing import import_model
from opserve._cli.ops import ops
from opserve._cli.put import put
from opserve._cli.serve import serve
from opserve._cli.warm import warm


@click.group(
    commands=[serve, import_model, ops, call, put, get, bench, cluster, check, warm],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="opserve")
def main() -> None:
    """A fast server for tensor ops and ONNX models."""
