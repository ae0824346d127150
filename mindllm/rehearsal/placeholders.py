"""Placeholders for CANN's libraries, with which MindSpore's Ascend compiler loads on a machine that has no NPU.

They compute nothing, so they serve to compile and partition a graph and never to run one.
"""

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from mindllm import host
from mindllm.errors import RunError, UserError

SOC_VARIABLE = "MINDLLM_PLACEHOLDER_SOC"

_PLUGINS = (
    "libmindspore_ascend.so.2",
    "libmindspore_ops_ascend.so",
    "libmindspore_ascend_res_manager.so",
    "libd_collective.so",
    "libmindspore_graph_ir.so",
)
_LIBRARIES = (
    "acl_op_compiler acl_tdt_channel ascend_hal c_sec ge_runner graph hccl msprofiler nnopbase platform runtime"
)
_LIBRARIES_BEFORE_2_9 = (
    "acl_dvpp_mpi acl_dvpp_op aoe_executor cann_kb compress datatransfer error_manager host_cpu_engine opskernel "
    "opt_feature slice tsdclient"
)
# The two functions whose results the compiler uses. Every other one returns 0.
_WORKING = {
    "aclrtGetSocName": f'return getenv("{SOC_VARIABLE}");',
    "_ZN2ge13StatusFactory8InstanceEv": "static std::map<unsigned, std::string> codes; return &codes;",
}


def placeholder_folder() -> Path:
    """The folder to put on LD_LIBRARY_PATH. It is built once for each MindSpore, into the user's cache."""
    if reason := host.why_no_rehearsal():
        raise UserError(reason)
    recipe = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mindllm"
    home = cache / f"placeholders-{host.installed('mindspore')}-{os.uname().machine}-{recipe}"
    ending = "latest/lib64" if host.has_mindspore("<2.8") else "cann/lib64"  # by which MindSpore recognises CANN
    if not home.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            _build(Path(scratch, "new", ending))
            try:
                Path(scratch, "new").rename(home)
            except OSError:
                if not home.exists():  # otherwise another process finished first
                    raise
    return home / ending


def _build(folder: Path) -> None:
    missing = [tool for tool in ("g++", "nm", "ldd") if not shutil.which(tool)]
    if missing:
        raise UserError(f"rehearse and compile need {', '.join(missing)}; install the system packages g++ and binutils")
    folder.mkdir(parents=True)
    bodies = dict.fromkeys(sorted(_unresolved_symbols()), "return 0;") | _WORKING
    functions = "\n".join(f"void *{symbol}() {{ {body} }}" for symbol, body in bodies.items())
    source = f'#include <cstdlib>\n#include <map>\n#include <string>\nextern "C" {{\n{functions}\n}}\n'
    link = ["g++", "-shared", "-fPIC", "-w", "-D_GLIBCXX_USE_CXX11_ABI=0", f"-L{folder}", "-x", "c++", "-"]
    _run([*link, "-o", folder / "libascendcl.so"], source)
    for name in _LIBRARIES.split() + (_LIBRARIES_BEFORE_2_9.split() if host.has_mindspore("<2.9") else []):
        _run([*link, "-Wl,--no-as-needed", "-lascendcl", "-o", folder / f"lib{name}.so"], "")


def _unresolved_symbols() -> set[str]:
    """What the Ascend plug-ins import, and neither the system, Python nor MindSpore's own libraries define."""
    spec = importlib.util.find_spec("mindspore")
    assert spec and spec.origin
    libraries = [path for path in Path(spec.origin).parent.rglob("*.so*") if path.is_file()]
    plugins = [path for path in libraries if path.name in _PLUGINS]
    if not plugins:
        raise UserError("this build of MindSpore has no Ascend plug-in; install the standard Linux wheel")
    wanted = set(re.findall(r"undefined symbol: ([\w.]+)", _output(["ldd", "-r", *plugins])))
    defined = set(re.findall(r"^[0-9a-f]+ \w ([\w.]+)", _output(["nm", "-D", "--defined-only", *libraries]), re.M))
    return {symbol for symbol in wanted - defined if not symbol.lstrip("_").startswith("Py")}


def _output(command: list[str | Path]) -> str:
    # A real CANN must not resolve the symbols, and the tools must answer in English.
    environment = {"PATH": os.environ["PATH"], "LC_ALL": "C"}
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment).stdout


def _run(command: list[str | Path], source: str) -> None:
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    if done.returncode:
        raise RunError(f"could not build the placeholder libraries:\n{done.stderr}")
