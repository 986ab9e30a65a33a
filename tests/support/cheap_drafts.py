"""The real server, but with step costs at which every draft pays. A tiny model's measured ones would allow none."""

from warmchat.engine.costs import TokenCost
from warmchat.serving.load import assembly
from warmchat.serving.load.profiling import StepCosts


def cheap_steps(*_):
    return StepCosts(10.0, TokenCost(costs=(1.0, 1.005)))


if __name__ == "__main__":
    from warmchat.cli import main

    assembly.profile_steps = cheap_steps
    main()
