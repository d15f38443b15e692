"""Files in the place of CUDA IPC. Probes import this, so it imports no torch."""

import ctypes
import mmap
import os
import signal
import tempfile

from v41.comm.sharing import Sharing, SharingRefused

MAPPINGS = {}  # this process's, by address


class FileSharing(Sharing):
    def __init__(self, folder, device_index=0, out_of_reach=()):
        self.folder, self.device_index, self.out_of_reach = folder, device_index, out_of_reach

    def can_access(self, device_index):
        return device_index not in self.out_of_reach

    def allocate(self, nbytes):
        with tempfile.NamedTemporaryFile(dir=self.folder, delete=False) as file:
            file.truncate(nbytes)
        return self.map(file.name), os.fsencode(file.name)

    def open(self, handle):
        return self.map(handle)

    def close(self, address):
        MAPPINGS.pop(address).close()

    free = close

    def synchronize(self):
        pass

    def write(self, address, content):
        ctypes.memmove(address, content, len(content))

    def read(self, address, nbytes):
        return ctypes.string_at(address, nbytes)

    def copy(self, to_address, from_address, nbytes):
        ctypes.memmove(to_address, from_address, nbytes)

    def map(self, path, flags=mmap.MAP_SHARED):
        with open(path, "r+b") as file:
            mapping = mmap.mmap(file.fileno(), 0, flags=flags)
        address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        MAPPINGS[address] = mapping
        return address


class NoSharing(FileSharing):
    def allocate(self, nbytes):
        raise SharingRefused("not supported")


class Refusing(FileSharing):
    def open(self, handle):
        raise SharingRefused("too many peers")


class LosingWrites(FileSharing):
    def open(self, handle):
        return self.map(handle, mmap.MAP_PRIVATE)


class Hanging(FileSharing):
    def open(self, handle):
        signal.pause()


class Crashing(FileSharing):
    def open(self, handle):
        os._exit(1)


class Buggy(FileSharing):
    def open(self, handle):
        raise KeyError("a slip")


class OnlyInTheRank(FileSharing):
    """Passes the probe, and then opens memory as `faulty` does."""

    def __init__(self, folder, faulty):
        super().__init__(folder)
        self.faulty, self.rank_pid = faulty(folder), os.getpid()

    def open(self, handle):
        return self.faulty.open(handle) if os.getpid() == self.rank_pid else super().open(handle)
