"""All that the source uses of torch exists in this build. The calls are found in the source.

It says most on a CUDA build (`make test-versions`), which needs no GPU for it.
"""

import ast
import ctypes
import importlib
import inspect
import mmap
from pathlib import Path
from unittest.mock import create_autospec

import pytest
import torch
import torch.distributed as dist

import elastic
from elastic.comm import nccl
from elastic.util import torch_versions

PACKAGE = Path(elastic.__file__).parent
ONLY_WITH_CUDA = ("ProcessGroupNCCL",)
cuda_build = pytest.mark.skipif(not dist.is_nccl_available(), reason="needs a CUDA build of torch")


def nodes(*paths):
    return [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def imported(tree):
    """The dotted path in torch of each name that these nodes import."""
    paths = {}
    for node in tree:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            if isinstance(node, ast.ImportFrom):
                paths[alias.asname or alias.name] = f"{node.module}.{alias.name}"
            else:
                paths[alias.asname or alias.name] = alias.name
    return {name: path for name, path in paths.items() if path.split(".")[0] == "torch"}


def resolve(path):
    first, *rest = path.split(".")
    found = importlib.import_module(first)
    for name in rest:
        if inspect.ismodule(found) and not hasattr(found, name):
            importlib.import_module(f"{found.__name__}.{name}")
        found = getattr(found, name)
    return found


def misuses(path):
    """Names that torch lacks, and calls that do not fit a Python function's signature."""
    tree = nodes(path)
    names = imported(tree)
    for node in tree:
        target = node.func if isinstance(node, ast.Call) else node
        if not isinstance(target, ast.Attribute | ast.Name):
            continue
        first, _, rest = (text := ast.unparse(target)).partition(".")
        if first not in names or not text.replace(".", "").isidentifier():
            continue
        if not dist.is_nccl_available() and any(name in text for name in ONLY_WITH_CUDA):
            continue
        try:
            found = resolve(f"{names[first]}.{rest}".rstrip("."))
            plain = isinstance(node, ast.Call) and "*" not in ast.unparse(node)
            if plain and inspect.isfunction(found):
                inspect.signature(found).bind(*node.args, **{k.arg: k for k in node.keywords})
        except (ImportError, AttributeError, TypeError) as error:
            yield f"{path.name}:{node.lineno}: {text}: {error}"


def test_every_name_that_the_source_takes_from_torch_exists():
    assert [problem for path in PACKAGE.rglob("*.py") for problem in misuses(path)] == []


def test_the_search_finds_a_missing_name_and_a_wrong_argument(tmp_path):
    source = tmp_path / "source.py"
    source.write_text("import torch.distributed as d\nd.gone\nd.all_reduce(1, size=2)\nd.barrier()")
    assert [problem.split(": ")[1] for problem in misuses(source)] == ["d.gone", "d.all_reduce"]


def used_on(variable, *paths):
    attributes = (node for node in nodes(*paths) if isinstance(node, ast.Attribute))
    return {node.attr for node in attributes if ast.unparse(node.value).endswith(variable)}


@cuda_build
def test_the_backend_has_every_method_that_we_call():
    methods = used_on("backend", PACKAGE / "comm/nccl.py", PACKAGE / "comm/mesh.py")
    assert {"abort", "_end_coalescing", "_get_sequence_number_for_group"} < methods
    assert [name for name in methods if not hasattr(dist.ProcessGroupNCCL, name)] == []
    backend = create_autospec(dist.ProcessGroupNCCL, instance=True)
    torch_versions.set_timeout(backend, 12)
    assert [call.args[0].total_seconds() for call in backend.method_calls] == [12]


@cuda_build
def test_streams_and_the_runtime_have_every_method_that_we_call():
    sources = list(PACKAGE.rglob("*.py"))
    on_streams = used_on("_stream", *sources) | used_on("stream", PACKAGE / "comm/nccl.py")
    assert [name for name in on_streams if not hasattr(torch.cuda.Stream, name)] == []
    in_runtime = used_on("cudart()", *sources)
    assert "cudaHostRegister" in in_runtime
    assert [name for name in in_runtime if not hasattr(torch._C._cudart, name)] == []


@cuda_build
@pytest.mark.parametrize("blocking", [False, True])
def test_the_options_say_whether_a_group_blocks(blocking):
    options = nccl.options(12, blocking)
    assert (options.config.blocking, options._timeout.total_seconds()) == (blocking, 12)


@cuda_build
def test_a_healthy_group_is_called_success():
    assert torch._C._distributed_c10d.ErrorType.SUCCESS.name == "SUCCESS"


@cuda_build
def test_nccls_last_error_is_read():
    assert ctypes.CDLL("libnccl.so.2").ncclCommCount(None, None) != 0
    assert "NULL" in nccl.last_error()


@cuda_build
def test_torch_or_nccl_reads_every_variable_that_we_set():
    constants = (node for node in nodes(PACKAGE / "comm/nccl.py") if isinstance(node, ast.Constant))
    texts = {node.value for node in constants if isinstance(node.value, str)}
    names = {text for text in texts if text.startswith(("TORCH_", "NCCL_")) and text.isidentifier()}
    assert {"NCCL_HOSTID", "TORCH_NCCL_NONBLOCKING_TIMEOUT"} < names
    loaded = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    for library in loaded:
        if Path(library).name in ("libtorch_cuda.so", "libtorch_cpu.so", "libnccl.so.2"):
            with open(library, "rb") as file:
                content = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
            names = {name for name in names if content.find(name.encode()) < 0}
    assert names == set()
