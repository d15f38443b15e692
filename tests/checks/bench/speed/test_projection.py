"""The estimate's arithmetic, on a made-up measurement in round numbers, and the commands that read measurements."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from v41.checks.bench.speed import projection
from v41.checks.bench.speed.projection import Estimate, Projection, Range
from v41.checks.bench.speed.result import Ceilings, Figure, Prefill, Result, RoundDetails, Row, Work
from v41.cli.bench.ops import app
from v41.errors import InputError

FIRST_RELEASE = Path(__file__).parents[3] / "data" / "speed-v1.json"
G, T = 10**9, 10**12
PROMPT = Prefill(
    tokens=131_072,
    follows=False,
    wall_seconds=9,
    gpu_seconds=8,
    inward_bytes=30 * G,
    outward_bytes=0,
    engram_rows=1_000_000,
    work=Work(weight_bytes=300 * G, flops=660 * T, received_bytes=120 * G),
)
MADE_UP = Result(
    card="made-up H200",
    ranks=4,
    ceilings=Ceilings(copy_gb_per_s=2900, gemm_tflop_per_s=660, pinned_gb_per_s=50),
    rows=[Row(name="miss", label="a miss", unit="ms", median=0.06, target=0.05)],
    round=RoundDetails(
        warm_ms=10, work=Work(weight_bytes=2.9 * G, collectives=100), fresh_misses=10, miss_bytes=2e6, engram_rows=45
    ),
    prefills=[PROMPT],
)


def bench(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def stored(path, result=MADE_UP):
    path.write_text(result.model_dump_json())
    return path


def test_our_estimates_follow_the_stated_method():
    warm, fresh, prompt = Projection(MADE_UP).ours()
    assert warm.total == pytest.approx((2.1 * 10 + 1, 10 + 2.1 * 9 + 0.53 + 2))
    more = (80 / 12.9 + 0.6 + 0.36, 80 / 12.2 + 2.1 * 0.6 + 2)
    assert fresh.total == pytest.approx([each + extra for each, extra in zip(warm.total, more, strict=True)])
    disk = 4e6 / 500e3, 4e6 / 90e3
    assert prompt.total == pytest.approx((disk[0] / 16 + 2.1 * 8 + 1, disk[1] / 16 + 20 + 2.1 * 7 + 3 + 120 / 12.2 + 1))


def test_a_projection_takes_the_counted_reads_and_chunks_and_none_of_the_measuring_disks_time():
    counted = {"engram_reads": 500_000, "chunk": 16_384, "wall_seconds": 109, "disk_wait_seconds": 100}
    result = MADE_UP.model_copy(update={"prefills": [PROMPT.model_copy(update=counted)]})
    (*_, prompt), (*_, theirs) = Projection(result).ours(), Projection(result).of_1277()
    assert prompt.terms["disk"] == pytest.approx((2e6 / 500e3, 2e6 / 90e3))
    assert prompt.terms["host"] == (0, 1)
    assert prompt.total.low == pytest.approx(4 / 8 + 2.1 * 8 + 1)
    assert theirs.terms["uplink"].high == pytest.approx(16 * 3.6, rel=0.01)


def test_at_best_the_collectives_beside_kernels_cost_nothing():
    work = PROMPT.work.model_copy(update={"overlapped_bytes": 90 * G})
    *_, prompt = Projection(MADE_UP.model_copy(update={"prefills": [PROMPT.model_copy(update={"work": work})]})).ours()
    assert prompt.terms["NVLink"] == pytest.approx((30 / 120, 120 / 40))


@pytest.mark.parametrize(("card", "tokens", "seconds"), [("H200", 1024, 21), ("H200", 512, 16.8), ("V100", 1024, 8)])
def test_what_cublas_gains_on_hopper_is_not_projected(card, tokens, seconds):
    times = {"prefill.gpu": 4, "prefill.gpu.no_cublas": 5}
    rows = [Row(name=name, label=name, unit="s", median=median) for name, median in times.items()]
    result = projection.inputs_of(MADE_UP.model_copy(update={"card": card, "rows": rows}))
    kernels = Projection(result).prefill_kernels(PROMPT.model_copy(update={"tokens": tokens}))
    assert kernels.low == pytest.approx(seconds)


def test_tokens_a_second_follow_from_a_fresh_round(tmp_path):
    _, fresh, _ = Projection(MADE_UP).ours()
    path = stored(tmp_path / "speed.json")
    speeds = json.loads(bench("project", "--from", path, "--json").stdout)["tokens_per_second"]
    assert speeds["code"] == pytest.approx([4700 / fresh.total.high, 4700 / fresh.total.low])
    assert "| prose | 53 to 74 | 2.17 |" in bench("project", "--from", path, "--markdown").stdout


def test_a_slow_disk_bounds_a_prompt():
    *_, prompt = Projection(MADE_UP, Range(10_000, 10_000)).ours()
    assert prompt.total == pytest.approx((400, 400))


def test_1277_computes_every_layer_and_streams_its_cold_experts():
    (*_, ours), (_, fresh, theirs) = Projection(MADE_UP).ours(), Projection(MADE_UP).of_1277()
    assert (fresh.published, theirs.published) == (53.5, 110)
    assert fresh.terms["uplink"].high == pytest.approx(19, rel=0.01)
    assert theirs.terms["uplink"].high == pytest.approx(16 * 3.6, rel=0.01)
    assert 1.9 < theirs.terms["kernels"].low / ours.terms["kernels"].low < 2


@pytest.mark.parametrize(("theirs", "verdict"), [(5, "50% below"), (15, "within"), (30, "50% above")])
def test_the_check_says_where_a_published_time_lies(theirs, verdict):
    assert Estimate("", "s", Range(10, 20), {}, theirs).verdict.startswith(verdict)


def test_a_v100s_kernel_times_are_taken_as_they_are_and_other_cards_refused():
    warm, *_ = Projection(MADE_UP.model_copy(update={"card": "Tesla V100-SXM2-32GB"})).ours()
    assert warm.terms["kernels"] == (10, 10)
    with pytest.raises(InputError, match="A100"):
        Projection(MADE_UP.model_copy(update={"card": "NVIDIA A100"}))


def test_a_projection_needs_a_measurement_and_gives_the_same_from_its_stored_inputs(tmp_path, monkeypatch):
    monkeypatch.setattr(projection, "STORED", tmp_path / "measured.json")
    assert "--from" in str(bench("project").exception)
    path = stored(tmp_path / "speed.json")
    projection.STORED.write_text(bench("project", "--from", path, "--inputs").stdout)
    report = json.loads(bench("project", "--json").stdout)
    assert report == json.loads(bench("project", "--from", path, "--json").stdout)
    assert (report["estimate"], len(report["estimates"]), len(report["check_against_1277"])) == (True, 3, 3)
    assert bench("project").stdout.count("ESTIMATE") == 2


def test_the_stored_measurement_can_be_read():
    assert json.loads(bench("project", "--json").stdout)["check_against_1277"]


def test_a_file_of_the_first_release_opens_whole():
    def holds(shown, written):
        if isinstance(written, dict):
            return all(holds(shown[name], part) for name, part in written.items())
        if isinstance(written, list):
            return all(holds(*pair) for pair in zip(shown, written, strict=True))
        return shown == written

    assert holds(
        json.loads(bench("speed", "--from", FIRST_RELEASE, "--json").stdout), json.loads(FIRST_RELEASE.read_text())
    )
    assert (
        "| first token after 131,072 tokens | 13 to 64 s |"
        in bench("project", "--from", FIRST_RELEASE, "--markdown").stdout
    )


def test_runs_are_joined_and_shown_in_markdown(tmp_path):
    host = Result(rows=[Row(name="host", label="the host", unit="ms", target=1, **Figure.of([1, 0.5, 0]).model_dump())])
    files = "--from", stored(tmp_path / "a.json"), "--from", stored(tmp_path / "b.json", host)
    table = bench("speed", *files, "--markdown").stdout
    assert "| a miss | 0.06 ms |  | 0.05 | NO |" in table
    assert "| the host | 0.5 ms | 0.5 | 1 | yes |" in table
    assert json.loads(bench("project", *files, "--json").stdout)["estimates"][0]["terms"]["host"] == [0.5, 1]


def test_a_run_on_part_of_a_card_says_so_and_is_neither_joined_with_a_whole_one_nor_projected(tmp_path):
    whole = stored(tmp_path / "whole.json")
    part = stored(tmp_path / "part.json", MADE_UP.model_copy(update={"multiprocessors": 80}))
    assert bench("speed", "--from", part).stdout.startswith("80 multiprocessors of made-up H200")
    for arguments in (("speed", "--from", whole, "--from", part), ("project", "--from", part)):
        error = bench(*arguments).exception
        assert isinstance(error, InputError)
        assert "80 multiprocessors of" in str(error)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot read"),
        ("{", "Invalid JSON"),
        ("{}", "names no format"),
        ('{"format": "v41-speed", "version": 2}', "version"),
        (MADE_UP.model_dump_json().replace("2900.0", "0"), "copy_gb_per_s"),
        (Result().model_dump_json(), "no round and no prefill"),
    ],
    ids=range(6),
)
def test_a_file_that_is_no_measurement_is_refused(content, cause, tmp_path):
    if content is not None:
        (tmp_path / "speed.json").write_text(content)
    error = bench("project", "--from", tmp_path / "speed.json").exception
    assert isinstance(error, InputError)
    assert cause in str(error)


@pytest.mark.parametrize(
    "arguments",
    [
        "--only host",
        "--json --markdown",
        "--from a.json --only miss",
        "--profile trace.txt",
        "--url ftp://nowhere",
        "--from a.json --sms 80",
        "--url http://localhost:1 --sms 80",
    ],
)
def test_options_that_make_no_sense_are_refused(arguments):
    assert isinstance(bench("speed", *arguments.split()).exception, InputError)
