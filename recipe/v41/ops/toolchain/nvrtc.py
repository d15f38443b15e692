"""NVRTC as a program: reads a JSON request on stdin, writes PTX to stdout or the compiler's log to stderr.

A process of its own lets units compile in parallel, and keeps NVRTC, some releases of which initialise CUDA, out of a
caller that will fork. It loads the library by path, because cuda-bindings would take the one that matches its own
major version, from wherever it finds one. It imports only the standard library, to start quickly.
"""

import ctypes
import json
import sys
from collections.abc import Collection, Mapping


def compile_to_ptx(library: str, file_name: str, files: Mapping[str, str], options: Collection[str]) -> bytes:
    nvrtc = ctypes.CDLL(library)
    nvrtc.nvrtcGetErrorString.restype = ctypes.c_char_p
    program = ctypes.c_void_p()

    def check(status: int) -> None:
        if status:
            sys.exit(nvrtc.nvrtcGetErrorString(status).decode())

    def fetch(output: str) -> bytes:
        size = ctypes.c_size_t()
        check(getattr(nvrtc, f"nvrtcGet{output}Size")(program, ctypes.byref(size)))
        text = ctypes.create_string_buffer(size.value)
        check(getattr(nvrtc, f"nvrtcGet{output}")(program, text))
        return text.value

    headers = {name: text for name, text in files.items() if name != file_name}
    source = files[file_name].encode(), file_name.encode()
    texts, names = _c_strings(headers.values()), _c_strings(headers)
    check(nvrtc.nvrtcCreateProgram(ctypes.byref(program), *source, len(headers), texts, names))
    status = nvrtc.nvrtcCompileProgram(program, len(options), _c_strings(options))
    sys.stderr.buffer.write(fetch("ProgramLog"))
    check(status)
    return fetch("PTX")


def _c_strings(strings: Collection[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(strings))(*(string.encode() for string in strings))


if __name__ == "__main__":
    sys.stdout.buffer.write(compile_to_ptx(**json.load(sys.stdin)))
