"""Builds the stand-ins for CANN's libraries from `cann/`, once for each MindSpore, into the user's cache."""

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from mindllm import console, host
from mindllm.errors import RunError, UserError

_HERE = Path(__file__).parent
PRELOAD = "libmindllm_preload.so"
ALONE = "libmindllm_alone.so"
PYTHON_PACKAGES = "opp/built-in/op_impl/ai_core/tbe"  # where MindSpore expects CANN to have some
_PLUGINS = (
    "libmindspore_ascend.so.2",
    "libmindspore_ops_ascend.so",
    "libmindspore_ascend_res_manager.so",
    "libd_collective.so",
    "libmindspore_graph_ir.so",
    "libhccl_plugin.so",
)
_OPENED_BY_NAME = "acl_op_compiler acl_tdt_channel ascend_hal ge_runner hccl msprofiler nnopbase opapi runtime"
# Calls that move or compute data. To answer one with "done", as settings are answered, would spoil a run silently.
_DOES_WORK = re.compile(
    r"(acl\w*(Memcpy|Memset|Execute(?!Time)|Launch|Capture)|Hccl(All|Reduce|Scatter|Batch)|HcomCreate)"
)
# Without CANN's `te`, MindSpore logs an error. With it, it imports old quantization operators that need all of it.
_TE = 'import sys\nsys.modules["mindspore.ops._op_impl._custom_op"] = sys.modules[__name__]\n'
_COMPILE = ["g++", "-std=c++17", "-fPIC", "-w", "-D_GLIBCXX_USE_CXX11_ABI=0", f"-I{_HERE / 'cann'}", "-x", "c++"]


def cann_folder() -> Path:
    """Laid out as an installed CANN is."""
    if reason := host.why_no_rehearsal():
        raise UserError(reason)
    sources = [Path(__file__), *sorted(_HERE.glob("*.cpp")), *sorted(_HERE.glob("cann/*"))]
    recipe = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:8]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "mindllm"
    home = cache / f"virtual-{host.installed('mindspore')}-{os.uname().machine}-{recipe}"
    name = "latest" if host.has_mindspore("<2.8") else "cann"  # by which MindSpore recognises CANN
    if not home.exists():
        if missing := [tool for tool in ("g++", "nm", "strings", "ldd") if not shutil.which(tool)]:
            raise UserError(
                f"Virtual cards are built on first use, with {', '.join(missing)}, which this machine lacks. "
                "Install the system packages g++ and binutils"
            )
        try:
            cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cache) as scratch, console.phase("Building the virtual card, once"):
                _build(Path(scratch, "new", name), Path(scratch))
                Path(scratch, "new").rename(home)
        except OSError as error:
            if not home.exists():  # otherwise another process finished first
                raise UserError(f"{cache}: {error.strerror}. Set XDG_CACHE_HOME to a folder to build in") from error
    return home / name


def _build(cann: Path, scratch: Path) -> None:
    version = "8.2.0" if host.has_mindspore("<2.8") else "8.5.0"
    for path, text in {
        "compiler/version.info": f"Version={version}\n",
        f"{PYTHON_PACKAGES}/te/__init__.py": _TE,
        f"{PYTHON_PACKAGES}/te/version.py": f'version = "{version}"\n',
        f"{PYTHON_PACKAGES}/hccl/__init__.py": "",
        f"{PYTHON_PACKAGES}/hccl/sys_version.py": f'__sys_version__ = "{version}"\n',
    }.items():
        (cann / path).parent.mkdir(parents=True, exist_ok=True)
        (cann / path).write_text(text)
    (folder := cann / "lib64").mkdir()

    written = scratch / "written.o"
    includes = "".join(f'#include "{path.name}"\n' for path in sorted(_HERE.glob("cann/*.cpp")))
    _compile(includes, "-O1", "-c", "-o", written)
    libraries, symbols = _wanted()
    wanted = sorted(symbols - _defined([written]))
    operators = [name for name in wanted if re.match("aclnn(?!Init$|Finalize$)", name)]
    (scratch / "aliases").write_text("".join(f"{name}GetWorkspaceSize = plan_operator;\n" for name in operators))
    rest = _the_rest(operators, sorted(set(wanted) - set(operators)))
    link = ["-x", "none", str(written), str(scratch / "aliases"), "-shared", "-pthread", "-lrt"]
    _compile(rest, *link, "-o", folder / "libascendcl.so")
    # A symbol that is looked up in any of these is found in the library that it depends on.
    for name in libraries - {"libascendcl.so"}:
        _compile("", "-shared", f"-L{folder}", "-Wl,--no-as-needed", "-lascendcl", "-o", folder / name)
    _compile((_HERE / "preload.cpp").read_text(), "-shared", "-nostdlib", "-o", folder / PRELOAD)
    _compile((_HERE / "alone.cpp").read_text(), "-shared", "-o", folder / ALONE)


def _the_rest(operators: list[str], others: list[str]) -> str:
    """The source of every function that `cann/` does not define."""
    lines = ["#include <string>", "int fail(const std::string &);", 'extern "C" {']
    lines.append("int launch_operator(const char *, void *, void *);")
    for name in operators:
        lines.append(
            f'int {name}(void *, long, void *plan, void *on) {{ return launch_operator("{name}", plan, on); }}'
        )
    for name in others:
        answer = f'fail("it has no {name}")' if _DOES_WORK.match(name) else "0"
        lines.append(f"long {name}() {{ return {answer}; }}")
    return "\n".join([*lines, "}"])


def _wanted() -> tuple[set[str], set[str]]:
    """The libraries and the symbols that the Ascend plug-ins link to or look up, and that MindSpore lacks."""
    spec = importlib.util.find_spec("mindspore")
    assert spec and spec.origin
    libraries = [path for path in Path(spec.origin).parent.rglob("*.so*") if path.is_file()]
    plugins = [path for path in libraries if path.name in _PLUGINS]
    if not plugins:
        raise UserError("this build of MindSpore has no Ascend plug-in; install the standard Linux wheel")
    report = _output("ldd", "-r", *plugins)
    absent = set(re.findall(r"(\S+) => not found", report)) - {path.name for path in libraries}
    linked = set(re.findall(r"undefined symbol: (?!_*Py)([\w.]+)", report))
    headers = "".join(path.read_text("utf-8") for path in Path(spec.origin).parent.glob("include/**/ascend/**/*.h"))
    declared = re.findall(r"_(?:METHOD|SIMU|CREATE)\(((?:acl|Hccl)\w+)", headers)
    named = re.findall(r"^((?:aclnn|Hcom)[A-Z]\w+?)(?:GetWorkspaceSize)?$", _output("strings", *plugins), re.M)
    symbols = {*(linked - _defined(libraries, "-D")), *declared, *named}
    return absent | {f"lib{name}.so" for name in _OPENED_BY_NAME.split()}, symbols


def _defined(files: list[Path], *options: str) -> set[str]:
    return set(re.findall(r"^[0-9a-f]+ \w ([\w.]+)", _output("nm", *options, "--defined-only", *files), re.M))


def _output(*command: str | Path) -> str:
    # A real CANN must not resolve the symbols, and the tools must answer in English.
    environment = {"PATH": os.environ["PATH"], "LC_ALL": "C"}
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment).stdout


def _compile(source: str, *arguments: str | Path) -> None:
    done = subprocess.run([*_COMPILE, "-", *arguments], input=source, capture_output=True, text=True)
    if done.returncode:
        raise RunError(f"g++ could not build the virtual card, which needs C++17:\n{done.stderr}")
