"""What the planner and the CPU worker learn from a recipe, without a device."""

import subprocess
import sys
from typing import get_args

import msgspec
import numpy as np
import pytest

from rapidmoe.moe.recipes import EXACT, RECIPES, SPLIT_RECIPES, RecipeName, ServedRecipe
from rapidmoe.moe.shape import ExpertShape
from rapidmoe.moe.synthetic import split_experts
from rapidmoe.store.model_store import ModelSpec
from rapidmoe.weights.blocks import Q4_K
from rapidmoe.weights.planes import expert_bytes

from support import tiny
from support.synthetic import config_of


def test_every_name_that_a_flag_or_a_manifest_can_hold_has_a_recipe():
    assert tuple(RECIPES) == get_args(ServedRecipe)
    assert tuple(SPLIT_RECIPES) == get_args(RecipeName)


@pytest.mark.parametrize("name", SPLIT_RECIPES)
def test_the_planned_size_of_an_expert_is_what_its_planes_take(name):
    shape = ExpertShape(count=8, width=256, hidden=512, top_k=2)
    bases, residuals = split_experts(np.random.default_rng(0), (shape.count, shape.width, shape.hidden), name)
    sizes = RECIPES[name].sizes(shape)
    assert sizes.base_bytes == pytest.approx(expert_bytes(bases.format), abs=8)  # Each has a part of the codebook.
    stages = [sizes.residual_bytes, sizes.second_stage_bytes][: RECIPES[name].max_stages]
    assert stages == pytest.approx([expert_bytes(stage.format) for stage in residuals], abs=8)


def test_a_spec_finds_its_recipe_again_in_another_process():
    config = config_of(tiny.CONFIG)
    sent = ModelSpec(config, "exact", ((Q4_K,) * 3,) * len(config.moe_layers))
    received = msgspec.json.decode(msgspec.json.encode(sent), type=ModelSpec)
    assert received.recipe is EXACT
    assert received.expert_sizes() == sent.expert_sizes()


def test_the_recipes_import_no_torch():
    script = "import sys, rapidmoe.moe.recipes; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
