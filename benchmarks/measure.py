"""Running one step of a benchmark in a process of its own, so that its time and memory are its own."""

import os
import platform
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass

import psutil

GIB = 2**30


@dataclass(frozen=True)
class Measured:
    output: str
    seconds: float
    peak_resident: int
    peak_private: int  # Resident, less pages of mapped files, which the system can take back.


def run_python(*arguments: object) -> Measured:
    with tempfile.TemporaryFile("w+") as output:
        start, resident, private = time.perf_counter(), 0, 0
        process = psutil.Popen([sys.executable, *map(str, arguments)], stdout=output)
        while process.poll() is None:
            memory = process.memory_info()
            resident, private = max(resident, memory.rss), max(private, memory.rss - memory.shared)
            time.sleep(0.01)
        seconds = time.perf_counter() - start
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, process.args)
        output.seek(0)
        return Measured(output.read(), seconds, resident, private)


def machine() -> str:
    return f"{os.cpu_count()} cores ({platform.machine()}), {psutil.virtual_memory().total / GIB:.0f} GiB"
