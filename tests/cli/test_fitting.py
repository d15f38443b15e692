"""`plan` and `serve` on boxes of many sizes. They share the release's footprints, which take seconds to measure."""

import json
import random
from dataclasses import replace
from pathlib import Path

import pytest

from v41.checkpoint.published import BUILDS, weight_bytes
from v41.checkpoint.release import build_checkpoint
from v41.checks.bench.speed.tables import render, span
from v41.cli.bench.hardware import box_tables, check_table, release_footprints
from v41.engine.plan.footprint import Footprints
from v41.engine.plan.search import Sizes, find_plan
from v41.settings.gpus import Gpus
from v41.settings.machine import DRIVER_BYTES, GIB, MIB, Machine
from v41.settings.switches import Switches

ROOT = Path(__file__).parents[2]
CARDS = 4
REFERENCE_BOX = "--gpus", "4x32GiB", "--host-ram", "54GiB"
CHOSEN = "max_model_len", "chunk", "max_num_seqs"
GIVEN = {
    "--chunk": ["8192", "2048"],
    "--max-model-len": ["524288"],
    "--max-num-seqs": ["1", "4"],
    "--offload": ["0.1", "0.2", "0.8"],
    "--cache-ram": ["2GiB", "30GiB"],
    "--engram-ram": ["1GiB", "200GiB"],
    "--draft": ["none"],
}

CORNERS = [
    (32 * GIB, 54 * GIB, {}),
    (32 * GIB, 25 * GIB, {}),
    (32 * GIB, 12 * GIB, {}),
    (32 * GIB, 54 * GIB, {"--offload": "0.01"}),
    (32 * GIB, 54 * GIB, {"--engram-ram": "200GiB"}),
    (32 * GIB, 24 * GIB, {"--chunk": "8192"}),
    (32 * GIB, 26 * GIB, {"--engram-ram": "200GiB", "--cache-ram": "30GiB"}),
]


@pytest.fixture(scope="module")
def footprints():
    return release_footprints(CARDS)


@pytest.fixture
def plan(v41, footprints, monkeypatch):
    def shared(checkpoint, drafter, world_size, switches, kernels, vision):
        assert (checkpoint, world_size, kernels) == (footprints.checkpoint, CARDS, True)
        assert switches == Switches(spin_waits=switches.spin_waits)
        return footprints

    def run(*arguments):
        result = v41("plan", "--json", *arguments)
        report = json.loads(result.stdout)
        assert result.returncode == (0 if report["fits"] else 1)
        return report | {"log": result.stderr}

    monkeypatch.setattr("v41.cli.fitting.Footprints", shared)
    return run


@pytest.fixture
def dry_run(v41, plan, monkeypatch):
    def run(machine, flags):
        monkeypatch.setattr("v41.settings.fit.find_gpus", lambda: Gpus(("GPU",) * CARDS, "made up"))
        monkeypatch.setattr("v41.cli.serve.find_machine", lambda device, ranks: machine)
        result = v41("serve", "--dummy", "--dry-run", "--json", *words(flags))
        assert result.returncode == 0
        assert "would refuse" not in result.stderr
        return {name: choice["value"] for name, choice in json.loads(result.stdout)["settings"].items()}

    return run


def words(flags):
    return [word for pair in flags.items() for word in pair]


def box_flags(card_bytes, host_bytes):
    return {"--gpus": f"{CARDS}x{-(-card_bytes // MIB)}MiB", "--host-ram": f"{-(-host_bytes // MIB)}MiB"}


def random_box(seed):
    """Half of the boxes have about the RAM at which their cards begin to fit, where settings have to give way."""
    rng = random.Random(seed)
    card_gib = rng.choice([3, 6, 12, 16, 24, 32, 32, 48])
    host_gib = max(8, 146 - 4 * card_gib) + rng.uniform(0, 20) if seed % 2 else rng.uniform(8, 200)
    given = rng.sample(sorted(GIVEN), rng.choice([0, 1, 1, 2, 3]))
    return card_gib * GIB, round(host_gib * 1024) * MIB, {flag: rng.choice(GIVEN[flag]) for flag in given}


@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 200), marks=pytest.mark.soak)], ids=["few", "many"])
def test_a_plan_that_fits_starts_and_all_advice_fits(plan, dry_run, seeds):
    seen = set()
    for card_bytes, host_bytes, flags in [*CORNERS, *map(random_box, seeds)]:
        report = plan(*words(flags | box_flags(card_bytes, host_bytes)))
        if report["fits"]:
            settings, machine = report["settings"], Machine(card_bytes - DRIVER_BYTES, host_bytes)
            assert sum(report["gpu_bytes"].values()) <= machine.gpu_bytes
            assert sum(report["host_bytes"].values()) <= machine.host_bytes
            chosen = {"--" + name.replace("_", "-"): str(settings[name]) for name in CHOSEN}
            chosen["--draft"] = settings["draft"]
            assert all(chosen[flag] == value for flag, value in flags.items() if flag in chosen)
            for started in (dry_run(machine, flags), dry_run(machine, flags | chosen)):
                assert [started[name] for name in CHOSEN] == [settings[name] for name in CHOSEN]
                assert (started["draft"] or "none") == settings["draft"]
            seen.add("lowered" if "to fit this machine" in report["log"] else "as it is")
            continue
        assert report["advice"]
        for advice in report["advice"]:
            assert advice["text"] in report["problem"]
            larger = box_flags(card_bytes + advice["more_gpu_bytes"], host_bytes + advice["more_host_bytes"])
            followed = plan(*words(flags | advice["flags"] | larger))
            assert followed["fits"], (card_bytes, host_bytes, flags, advice)
            if "--draft" in advice["text"].partition("also leaves")[2]:
                assert followed["settings"]["draft"] == "auto"
            seen |= {*advice["flags"], *(kind for kind in ("more_gpu_bytes", "more_host_bytes") if advice[kind])}
            seen |= {"several flags"} if len(advice["flags"]) > 1 else set()
    kinds = {"lowered", "as it is", "more_gpu_bytes", "more_host_bytes", "several flags"}
    assert seen >= kinds | {"--offload", "--chunk", "--cache-ram", "--engram-ram"}


def test_the_release_fits_four_v100s(plan):
    report = plan(*REFERENCE_BOX)
    assert (report["fits"], report["problem"], report["advice"]) == (True, None, [])
    assert report["settings"].items() >= {"phase": 3, "tp": 4, "max_model_len": 524_288, "device": "cuda"}.items()
    assert (report["settings"]["chunk"], report["settings"]["max_num_seqs"]) == (16_384, 4)
    assert "to fit this machine" not in report["log"]
    shorter = plan(*REFERENCE_BOX, "--chunk", 8192)
    assert shorter["settings"]["chunk"] == 8192
    assert 0.85 <= shorter["resident_expert_fraction"] <= report["resident_expert_fraction"] < 1
    assert sum(report["gpu_bytes"].values()) <= 31.7 * GIB
    assert sum(report["host_bytes"].values()) <= 54 * GIB


@pytest.mark.parametrize("mib", [32_766, 32_770])
def test_the_chunk_does_not_hang_on_a_few_mib(plan, mib):
    assert plan("--gpus", f"4x{mib}MiB", "--host-ram", "54GiB")["settings"]["chunk"] == 16_384


def test_images_cost_no_resident_experts_and_give_way_before_the_drafter(plan):
    seeing, blind = plan(*REFERENCE_BOX), plan(*REFERENCE_BOX, "--mmproj", "none")
    assert seeing["gpu_bytes"] == blind["gpu_bytes"] and "vision" not in blind["host_bytes"]
    assert f"take {seeing['host_bytes']['vision'] / GIB:.1f} GiB" in (ROOT / "docs/images.md").read_text()
    reports = (plan("--gpus", "4x32GiB", "--host-ram", f"{gib}GiB") for gib in range(32, 24, -1))
    tight = next(report for report in reports if report["settings"]["mmproj"] == "none")
    assert (tight["settings"]["draft"], tight["settings"]["max_model_len"]) == ("auto", 524_288)
    assert "the model will see no images" in tight["log"]


def test_four_small_cards_get_a_plan_and_the_reason_against_it(plan):
    report = plan("--gpus", "4x16GiB", "--host-ram", "54GiB")
    assert (report["fits"], report["estimate"]) == (False, None)
    assert sum(report["host_bytes"].values()) > 54 * GIB
    assert "GiB" in report["problem"] and "Engram table" not in report["problem"]  # none of it is in RAM
    assert report["problem"] in report["log"]


def test_32_gib_of_ram_cost_only_the_chunk_and_the_slots(plan):
    report = plan("--gpus", "4x32GiB", "--host-ram", "32GiB")
    assert report["fits"]
    assert (report["settings"]["draft"], report["settings"]["max_model_len"]) == ("auto", 524_288)
    assert f"chose --chunk {report['settings']['chunk']} to fit" in report["log"]


def test_slots_give_way_to_other_programs_but_the_drafter_and_the_context_do_not(dry_run):
    def started(free_gib):
        settings = dry_run(Machine(32 * GIB - DRIVER_BYTES, 64 * GIB, free_gib * GIB), {})
        return [settings[name] for name in ("draft", *CHOSEN)]

    assert started(60) == ["auto", 524_288, 16_384, 4]
    assert started(41) == ["auto", 524_288, 8192, 2]  # four need 40.3 GiB with images, and the system needs two more
    assert started(38) == ["auto", 524_288, 8192, 1]
    assert started(10) == ["auto", 524_288, 2048, 1]


@pytest.mark.parametrize(
    ("ranks", "switches", "chunk"),
    [(2, {}, 16_384), (1, {}, 8192), (2, {"shard_tokens": 0}, 8192), (2, {"lend_workspace": False}, 8192)],
)
def test_an_open_chunk_is_raised_only_if_it_is_sharded_and_costs_no_expert(synth, ranks, switches, chunk):
    footprints = Footprints(synth, None, ranks, Switches(**switches), kernels=True)
    wanted = Sizes(False, 32_768, 8192, 1, 0.4, None, None)
    roomy, _ = find_plan(footprints, Machine(GIB << 4, GIB << 6), wanted, unset=[])
    machine = Machine(sum(roomy.gpu_bytes.values()) + (0 if "lend_workspace" in switches else GIB), GIB << 6)
    plan, sizes = find_plan(footprints, machine, replace(wanted, offload=None), unset=["chunk"])
    assert (plan.fits, plan.chunk, sizes.chunk) == (True, chunk, chunk)


def test_footprints_do_not_depend_on_what_was_measured_before(synth):
    used, fresh = (Footprints(synth, None, 1, Switches(), kernels=True) for _ in range(2))
    used.of(4096, 2048, sequences=4)
    assert used.of(4096, 512, sequences=1) == fresh.of(4096, 512, sequences=1)


def test_the_readme_has_the_estimate_for_the_reference_box(plan):
    report, readme = plan(*REFERENCE_BOX), (ROOT / "README.md").read_text()
    figures = report["estimate"]
    rates = [f"{span(rate)} tokens a second" for rate in figures["tokens_per_second"].values()]
    waits = [f"{span(each)} s" for each in (figures["follow_up_seconds"], *figures["first_token_seconds"].values())]
    assert [figure for figure in (*rates, *waits) if f"| {figure} |" not in readme] == []


@pytest.mark.parametrize("worse", ["--links pcie", "--uplink 3", "--disk-reads 20000", "--gpus 4x24GiB"])
def test_a_lesser_box_is_estimated_to_be_slower(plan, worse):
    box = "--gpus", "4x32GiB", "--host-ram", "80GiB", "--engram-ram", 0
    usual, lesser = plan(*box)["estimate"], plan(*box, *worse.split())["estimate"]
    for end in (0, 1):
        assert lesser["tokens_per_second"]["code"][end] < usual["tokens_per_second"]["code"][end]
        assert lesser["first_token_seconds"]["131072"][end] > usual["first_token_seconds"]["131072"][end]
    # At best, an 8K prompt's links hide behind the uplink.
    (low, high), (usual_low, usual_high) = (each["first_token_seconds"]["8192"] for each in (lesser, usual))
    assert high > usual_high and (low >= usual_low if worse == "--links pcie" else low > usual_low)


def test_a_table_in_ram_makes_the_disk_irrelevant(plan):
    slow, fast = (plan("--gpus", "4x32GiB", "--host-ram", "192GiB", "--disk-reads", n) for n in (1000, 10**6))
    assert slow["engram_fraction"] == 1
    assert slow["estimate"]["first_token_seconds"] == fast["estimate"]["first_token_seconds"]


@pytest.mark.parametrize("build", BUILDS)
def test_each_build_is_planned_at_its_published_size(build):
    planned = sum(tensor.nbytes for tensor in build_checkpoint(build).tensors.values())
    assert planned == pytest.approx(weight_bytes(build), rel=0.005)


def test_the_estimate_is_labelled(v41, plan):
    assert "estimates, not measurements" in v41("plan", *REFERENCE_BOX).stdout


def test_the_hardware_page_is_as_generated(footprints):
    """Only the rows of four cards are made again: nearly any change to the plan or the forecast shows in those."""
    lines = render([*box_tables([footprints]), check_table()], markdown=True).splitlines()
    page = (ROOT / "docs/hardware.md").read_text().splitlines()
    assert [line for line in lines if line not in page] == [], "paste in `v41 bench hardware --markdown`"
