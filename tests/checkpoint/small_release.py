"""Small files in the place of the published ones. As a program, it runs `v41` with the files in its first argument."""

import hashlib
import sys
from pathlib import Path

from v41.checkpoint import published
from v41.checkpoint.published import PublishedFile, Release

ENGRAM = "Synth-Engram-IQ4_NL.gguf"


def small_releases(source):
    """Stand-ins for the releases, from the folders A, B and drafter in `source`. The repositories are the real ones."""

    def like(real, *paths):
        versions = {hashlib.sha256(data).hexdigest(): len(data) for data in map(Path.read_bytes, paths)}
        return PublishedFile(real.repository, real.revision, paths[0].name, versions)

    return [
        Release(
            real.build,
            real.layout,
            tuple(like(real.shards[0], path) for path in sorted((source / real.layout).glob("*-of-*"))),
            like(real.engram, source / "A" / ENGRAM, source / "B" / ENGRAM),
            tuple(like(file, source / "drafter" / file.name) for file in real.official_drafter),
            like(real.converted_drafter, *(source / "drafter").glob("*.gguf")),
        )
        for real in published.RELEASES
        if real.build == published.DEFAULT_BUILD
    ]


if __name__ == "__main__":
    from v41.checkpoint import hub
    from v41.cli.main import main

    published.RELEASES[:] = small_releases(Path(sys.argv.pop(1)))
    hub._PIECE_BYTES, hub._RETRY_SECONDS = 1 << 20, (0.01, 0.01)
    main()
