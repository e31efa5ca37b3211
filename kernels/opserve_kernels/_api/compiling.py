"""What the server and `opserve warm` need to compile loops in other processes."""

from opserve_kernels._code_files import cache_folders
from opserve_kernels._native.compiler import CompilerProcess
from opserve_kernels._native.cpus import portable_cpus, portable_cpus_for, this_cpu
from opserve_kernels._native.disk_cache import PORTABLE_FOLDER
from opserve_kernels._native.jit import Compiler, Specialisation, cached_code
