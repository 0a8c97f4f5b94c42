"""Bindings for NVRTC, NVIDIA's run-time compiler. It comes with PyTorch's CUDA builds and needs no GPU or toolkit.

The bindings use ctypes, as those of the driver do. NVIDIA's own Python bindings are tied to one CUDA release, and a pip
requirement cannot select the release that matches torch's.
"""

import ctypes
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch


class CompileResult(NamedTuple):
    """The machine code and the compiler's log of one NVRTC compilation."""

    cubin: bytes
    log: str  # includes ptxas's report of registers and spills


def find_library_path(torch_directory: Path) -> str:
    """Return the path of NVRTC. On Windows it is in torch's `lib`; on Linux, in a separate wheel or on the system."""
    for path in (torch_directory / "lib").glob("nvrtc64_*_0.dll"):
        return str(path)
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return load_nvidia_dynamic_lib("nvrtc").abs_path


def get_version() -> tuple[int, int]:
    """Return NVRTC's major and minor version. Raises if the library cannot be loaded."""
    major, minor = ctypes.c_int(), ctypes.c_int()
    _call_nvrtc("Version", ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


@functools.cache
def get_supported_architectures() -> tuple[int, ...]:
    """Return the compute capabilities that this NVRTC compiles for, as 10 * major + minor."""
    count = ctypes.c_int()
    _call_nvrtc("GetNumSupportedArchs", ctypes.byref(count))
    architectures = (ctypes.c_int * count.value)()
    _call_nvrtc("GetSupportedArchs", architectures)
    return tuple(architectures)


def compile_source(name: str, source: bytes, headers: Mapping[str, bytes], options: Sequence[str]) -> CompileResult:
    """Compile CUDA C++ to a cubin.

    Args:
        name: The file name to show in messages.
        source: The text of the translation unit.
        headers: The text of each header that it may include, by name.
        options: NVRTC's command-line options.

    Raises:
        RuntimeError: The compilation fails. The message contains the compiler's log.
    """
    program, header_names = ctypes.c_void_p(), _make_string_array([header.encode() for header in headers])
    header_texts = _make_string_array(list(headers.values()))
    _call_nvrtc("CreateProgram", ctypes.byref(program), source, name.encode(), len(headers), header_texts, header_names)
    try:
        option_array = _make_string_array([option.encode() for option in options])
        status = _load_library().nvrtcCompileProgram(program, len(options), option_array)
        log = _read_output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise RuntimeError(f"NVRTC could not compile {name} with {' '.join(options)}:\n{log}")
        return CompileResult(_read_output(program, "CUBIN"), log)
    finally:
        _call_nvrtc("DestroyProgram", ctypes.byref(program))


def _make_string_array(strings: Sequence[bytes]) -> ctypes.Array:
    """Return `strings` as a C array of `char *`."""
    return (ctypes.c_char_p * len(strings))(*strings)


def _read_output(program: ctypes.c_void_p, output_name: str) -> bytes:
    """Return the bytes that `nvrtcGet<output_name>` writes for `program`."""
    size = ctypes.c_size_t()
    _call_nvrtc(f"Get{output_name}Size", program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    _call_nvrtc(f"Get{output_name}", program, buffer)
    return buffer.raw


@functools.cache
def _load_library() -> ctypes.CDLL:
    """Load the shared library of NVRTC that `find_library_path` finds."""
    library = ctypes.CDLL(find_library_path(Path(torch.__file__).parent))
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    return library


def _call_nvrtc(name: str, *args: Any) -> None:
    """Call the function `nvrtc<name>`, and raise RuntimeError if it returns an error."""
    if status := getattr(_load_library(), f"nvrtc{name}")(*args):
        raise RuntimeError(f"nvrtc{name} failed with {_load_library().nvrtcGetErrorString(status).decode()}")
