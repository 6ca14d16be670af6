"""The recipes, which say how an expert is divided between a GPU and the host."""

from typing import Literal

RecipeName = Literal["neuron", "paper"]
ServedRecipe = Literal["neuron", "paper", "exact"]
