import subprocess
import sys
from random import Random

import pytest
from tokenizers import Tokenizer

from tests.data_files import official_tokenizer_file
from v41.checks.validate.needle_task import BLOCK, fact, filler, needle_task


def test_a_seed_gives_one_task_and_seeds_give_fresh_values():
    assert needle_task(1, 50, 0.5) == needle_task(1, 50, 0.5)
    assert len({needle_task(seed, 0, 0.5).value for seed in range(50)}) == 50


@pytest.mark.parametrize("depth", [0, 0.1, 0.5, 1])
def test_the_fact_stands_once_at_its_depth(depth):
    task = needle_task(3, 1000, depth)
    assert task.prompt.count(task.value) == 1
    assert task.prompt.index(fact(task.key, task.value)) / len(task.prompt) == pytest.approx(depth, abs=0.01)
    assert all(value in task.prompt for value in task.decoy_values)


def test_only_the_value_itself_is_an_answer():
    task = needle_task(4, 0, 0)
    value = task.value
    assert all(map(task.is_answered_by, [value, f"It is **{value}**.", f"{int(value):,}"]))
    assert not any(map(task.is_answered_by, ["", value[:-1], f"{value}0", f"{value} or {task.decoy_values[0]}"]))


def test_every_block_of_filler_has_the_same_tokens():
    tokenizer = Tokenizer.from_file(str(official_tokenizer_file()))
    assert len({len(tokenizer.encode(" ".join(filler(Random(seed), BLOCK)))) for seed in range(20)}) == 1


def test_it_needs_only_the_standard_library():
    subprocess.run(
        [sys.executable, "-S", "-c", f"import sys; sys.path[:0] = {_own_path()}; import {needle_task.__module__}"],
        check=True,
    )


def _own_path():
    return [sys.modules["v41"].__path__[0].removesuffix("v41")]
