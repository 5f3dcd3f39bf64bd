"""Train each family from its own initialization and from each recipe, and print docs/training.md's table of recipes.

Usage: python scripts/training/score_recipes.py FOLDER [FAMILY...]

The folder has the exports of score_modules.py. A cell is the recipe's loss over that of the family's own
initialization: each the mean over the last fifth of the steps, and over three seeds. Needs the `research` extra.
"""

import statistics
import sys
from pathlib import Path

import torch
from families import FAMILIES, train

import onnxinit

SEEDS, STEPS = range(3), 200
RECIPES = {
    "default": {},
    "`--kaiming`": {"kaiming": True},
    "`--zero-residual`": {"zero_residual": True},
    "`--calibrate`": {"calibrate": True},
}
EXPORTS = ("dynamo", "legacy", "dynamo_any_batch")  # one for each seed


def final_loss(family, net, parameters, seed):
    return statistics.mean(train(family, net, parameters, seed, STEPS)[-STEPS // 5 :])


def own_loss(family, seed):
    torch.manual_seed(seed)
    net = family.make()
    return final_loss(family, net, net.parameters(), seed)


def recipe_loss(family, source, options, seed):
    start = onnxinit.reinit(
        source, source.with_name(f"{source.stem}.start.onnx"), seed=seed, batchnorm=family.has_batchnorm, **options
    )
    net = onnxinit.to_torch(start.output)
    return final_loss(family, net, net.parameter_groups(), seed)


def main(folder, names):
    print(f"| Family | Its own loss | {' | '.join(RECIPES)} |\n|---|{'--:|' * (len(RECIPES) + 1)}")
    for name in names:
        family = FAMILIES[name]
        own = statistics.mean(own_loss(family, seed) for seed in SEEDS)
        cells = []
        for options in RECIPES.values():
            losses = [recipe_loss(family, folder / f"{name}.{EXPORTS[seed]}.onnx", options, seed) for seed in SEEDS]
            cells.append(f"{statistics.mean(losses) / own:.2f}")
        print(f"| {name} | {own:.3f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or FAMILIES)
