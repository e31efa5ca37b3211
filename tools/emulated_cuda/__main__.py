"""The `opserve` command with an emulated GPU: python -m tools.emulated_cuda check --backend cuda"""

from opserve._cli import main
from tools.emulated_cuda.driver import install

install()
main(prog_name="opserve")
