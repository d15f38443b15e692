"""The published files: where they are, their sizes and their hashes.

The figures come from other projects' manifests, as we have never held these files.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from v41.checkpoint.discovery import shard_name
from v41.checkpoint.metadata import Layout

DEFAULT_BUILD = "IQ2_XXS"
DEFAULT_LAYOUT: Layout = "B"

_REPOSITORY = "ISTA-DASLab/DeepSeek-V4.1-Flash-1017-GSQ-RCO-GGUF"
_PREFIX = "DeepSeek-V4.1-Flash-1017-GSQ-RCO-"
_REVISIONS: dict[Layout, str] = {
    "A": "cb02422c900df489cea5833e8a92171224059b3c",
    "B": "a419d74cd28d5b9f8c5e2b9077d11a609c17bc32",
}
_SHARD_COUNTS: dict[Layout, int] = {"A": 4, "B": 6}  # layout B's sixth shard is the Engram file

# The size of each version of a file, by its SHA-256.
Versions = dict[str, int]

# Layout A's first shard was published again with a longer chat template.
_SHARDS: dict[str, dict[Layout, tuple[Versions, ...]]] = {
    "IQ2_XXS": {
        "A": (
            {
                "d46efb67ccffd8fb5d7f18b423896381b9e06d8491e161c370ddf3b05b07e050": 39_075_714_624,
                "2dfe9711eac1f7814aa59154d11e8f27739f8b96875dc1e667eac9f8c756e1fe": 39_075_725_728,
            },
            {"cec1b2c3da429dc768b8bb9bc4dc4403d81f74d34db660a6a34ee3e555bf2c70": 39_388_449_504},
            {"9d9c2140fcb134a0b9a74dedd0e5167e68077af6d08ce7f856bce112f0a35dd3": 39_246_891_616},
            {"9b790a2297ed3cdede379fc984f4a52bb95f3b23724c797af11d1fa6a69db059": 20_527_837_312},
        ),
        "B": (
            {"f356f198561f56df36f7ab92d7238a926646d76de992c34f15bcb939a5f529b9": 5_780_704},
            {"25af3785ccf925f54137e1ead4c481a8952315dc0b1af6519a99407f67bce8f3": 39_535_781_184},
            {"8168d0998fc494def2e1952d83c131425a108660aae9d29190f5a8670ab62b48": 39_736_712_000},
            {"9eb9b4de1968f150dfc207eb31c27be9cd9b5666a9a6246bde8a22b184b4bee0": 39_036_908_384},
            {"7e35f6b4e6fc46f6c4b152b593d84d683c5ece695ae6ad734f556198c041bec1": 19_923_784_832},
        ),
    },
    "IQ1_M": {
        "A": (
            {
                "6e3f0d5ff53d00428ec32c079db9e8255cb410ccaa435e5342aaa8a47fe1339d": 39_358_830_464,
                "a7be0d5a48e4d1c13c5535f9123d9131ab8964e5acf8a0c01d14970e4b7f4df9": 39_358_841_536,
            },
            {"34d68c99fdae9948f9f0af0dafe308e805ce0a78d2c48641b24cc57242fdc0af": 39_176_113_248},
            {"a08468c83955e0c4d3a9eb3f7b86c45b7bbac55d99c4640039a296a8a4b327ea": 39_997_334_720},
            {"b05f26a92325aa6845cebcb3ec1f93d2e65ebf89bdc3f805695960d2f0681832": 2_188_841_824},
        ),
        "B": (
            {"3e8ddd11441edd4bc19bacaef5dbe38818af2cbdf0820fb70f1d2d851fcc192a": 5_780_704},
            {"be4ceb1caf1bed28e886860cf6a52adc8f5ca9eb0d2098ade39bb4179d48b323": 39_340_012_896},
            {"758c66ba65236e8ce0820c21a7b6f9b2947681df8cc509f672a77722e8191b9a": 38_698_805_888},
            {"04a5bea2b38eb576f49efc19c0a677768d6e2a8ea5772d72fb6cb79e1733a212": 39_707_055_008},
            {"7c8dbee99890f05dbc420eba6f44393f5228d06248fe61e1ae8ed002449c7549": 2_969_539_840},
        ),
    },
    "IQ2_XS": {
        "A": (
            {
                "4c65307992ab586c527ca1f6f64062aa96a33b23c02b7fed103f45f75e854798": 39_535_776_992,
                "d9b949d55e27242b8afc7c2928749b888372d4c39682f9a131670d1c2555155e": 39_535_788_064,
            },
            {"933461a974fcccee741bf2f9798201e72ab4aa3f8a952be56f849896ca6ea30e": 39_494_617_536},
            {"bbf91fa346a85ebaf32dd4fd5c456b534d780d381e54f46ac90783a481373240": 39_423_838_496},
            {"e5b2f8781fab688cd4bc3bc7a69651b5dbb90ed94965657c6bead8bb4774f3cf": 36_771_591_232},
        ),
        "B": (
            {"0182a2a1f42d319a0dbc6e34aa82a063880c069fe3aafbbea86018f386e64e5f": 5_780_704},
            {"5c88039fa640460a9fc3465a6dfcd162a4083dd738d55e5b52e025be14555a08": 39_581_533_600},
            {"0fddebfd05f0a36cfd107ba5dfd2547e64df61adbab39560a5a5f5521ca099a5": 39_417_972_640},
            {"c577a43c6e6e615838a1655a0b162541edeac6f36542f08c4a9593a70dcaf500": 39_079_187_648},
            {"851d8605bf504962054d17ea8a0d9e2e0a228d085d396bd865a4de9f16d90fbd": 37_141_423_776},
        ),
    },
}
_ENGRAM_NAME = "DeepSeek-V4.1-Flash-Engram-IQ4_NL.gguf"
_ENGRAM: Versions = {  # with layout A's header, and with B's; either serves either layout
    "eb19f30d368d393784e1fc54fdfaffc427ebb2110bf3762fdf5a8fbb9a2d740a": 110_595_290_816,
    "3dac4c54893ad7aa89103c0028500eadc78e74112cef3a2930a97e67dc9fb4f3": 110_595_290_816,
}
_OFFICIAL_REPOSITORY = "deepseek-ai/DeepSeek-V4.1-Flash-1017"
_OFFICIAL_REVISION = "1bae0e1088993b9b82de08f59de5be5a34e42170"
_OFFICIAL_DRAFTER: dict[int, Versions] = {
    44: {"3e8ac315c2bcca3e83c5e6e25c5758a75c03732063a6ff0c1b0e24b9ff49f6e6": 2_652_728_736},
    45: {"9c73b27c4343236790008979d5e0b565f687aa64440031b9e096fed1ab8039c5": 2_573_998_176},
    46: {"1dccc19a3741972c661de734572dc7d4b899e6e99bfbdf3ae4e057c707e5b339": 2_706_402_896},
}

_PROJECTOR_NAME = "mmproj-DeepSeek-V4.1-Flash-1017-BF16.gguf"
_PROJECTOR: Versions = {"0fdc4b7693f287e9665940cf42bd39c546ffe4f0def89c569d7d0e45d60d2df1": 972_208_096}
_IMAGE_BIAS: Versions = {"710b11267b4db392d1fdb558f36ba8e0e91a91f4e8180c953c912e18eacf843d": 61_440}
BIAS_FILE = "exp_probs_b_vl.f32"
UNSLOTH_PROJECTOR = "9a1ef7c4"  # how the hash of their conversion of the same weights begins

# Other files that have a published one's name and size. We know only the first eight digits of their hashes.
EARLIER_DRAFTER_SHARD = "9a6b39fb"  # of the release before 1017
# AtomicChat's Uncensored builds load as ISTA's do, and differ from them in these shards alone.
_UNCENSORED_SHARDS: dict[tuple[str, Layout, int], str] = {
    ("IQ2_XXS", "A", 4): "92e1b7aa",
    ("IQ1_M", "A", 3): "fb1dd52e",
    ("IQ1_M", "A", 4): "25eb979d",
    ("IQ2_XS", "A", 4): "18305a5a",
}


@dataclass(frozen=True, eq=False)
class PublishedFile:
    repository: str
    revision: str
    name: str
    versions: Versions
    uncensored_prefix: str | None = None  # the start of the hash of AtomicChat's file of this name, if that differs

    @property
    def nbytes(self) -> int:
        """The size of the file's largest version."""
        return max(self.versions.values())

    def has_size(self, nbytes: int) -> bool:
        return nbytes in self.versions.values()

    def has_hash(self, sha256: str) -> bool:
        return sha256 in self.versions

    def is_uncensored(self, sha256: str | None) -> bool:
        return bool(sha256 and self.uncensored_prefix and sha256.startswith(self.uncensored_prefix))


@dataclass(frozen=True)
class Release:
    """One build in one layout, with the drafters that go with it."""

    build: str
    layout: Layout
    shards: tuple[PublishedFile, ...]
    engram: PublishedFile
    official_drafter: tuple[PublishedFile, ...]  # the form that fetch gets for a folder without a drafter
    converted_drafter: PublishedFile
    projector: PublishedFile | None = None
    image_bias: PublishedFile | None = None  # only for layout A, whose shards lack it

    def __str__(self) -> str:
        return f"the published {self.build} build in layout {self.layout}"


def _release(build: str, layout: Layout) -> Release:
    revision = _REVISIONS[layout]
    shards = tuple(
        PublishedFile(
            _REPOSITORY,
            revision,
            shard_name(_PREFIX + build, index, _SHARD_COUNTS[layout]),
            versions,
            _UNCENSORED_SHARDS.get((build, layout, index + 1)),
        )
        for index, versions in enumerate(_SHARDS[build][layout])
    )
    official = tuple(
        PublishedFile(_OFFICIAL_REPOSITORY, _OFFICIAL_REVISION, f"model-{number:05d}-of-00048.safetensors", versions)
        for number, versions in _OFFICIAL_DRAFTER.items()
    )
    converted = PublishedFile(
        "unsloth/DeepSeek-V4.1-Flash-1017-GGUF",
        "85f81fb970add013033f25e94006713ca2c0aaf2",
        "dspark-DeepSeek-V4.1-Flash-1017-Q8_0.gguf",
        {"6ba6ac1b331c540691a209e7fc97dec2a24e295acb1e755c84c7d24a4373927a": 7_976_914_240},
    )
    engram = PublishedFile(_REPOSITORY, revision, _ENGRAM_NAME, _ENGRAM)
    projector = PublishedFile(_REPOSITORY, _REVISIONS["B"], _PROJECTOR_NAME, _PROJECTOR)
    bias = PublishedFile(_REPOSITORY, _REVISIONS["B"], BIAS_FILE, _IMAGE_BIAS) if layout == "A" else None
    return Release(build, layout, shards, engram, official, converted, projector, bias)


BUILDS = tuple(_SHARDS)
RELEASES = [_release(build, layout) for build, layouts in _SHARDS.items() for layout in layouts]


def weight_bytes(build: str) -> int:
    """The size of a build's shards, without the Engram table."""
    return sum(shard.nbytes for shard in _release(build, DEFAULT_LAYOUT).shards)


def mixed_builds(hashes: Mapping[PublishedFile, str | None]) -> str | None:
    """A complaint, if these files are partly AtomicChat's and partly ISTA's. Such a mixture loads without an error."""
    theirs = [file.name for file, sha256 in hashes.items() if file.is_uncensored(sha256)]
    istas = [file.name for file, sha256 in hashes.items() if file.uncensored_prefix and sha256 in file.versions]
    if not (theirs and istas):
        return None
    return (
        f"{' and '.join(theirs)} is AtomicChat's and {' and '.join(istas)} is ISTA's, so together they are neither "
        "one's model. Get both from the same publisher"
    )


def release_of(first_shard_name: str) -> Release | None:
    return next((release for release in RELEASES if release.shards[0].name == first_shard_name), None)
