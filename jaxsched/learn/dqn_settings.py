"""The hyperparameters of DQN, Dueling-DQN and AIRL, and their presets."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

from jaxsched.dispatch.model.checks import check_number
from jaxsched.dispatch.model.schema import Share, Table, between

Steps = Annotated[int, between(0, 10**6)]
Rate = Annotated[float, between(0, 1e38)]


@dataclass(frozen=True)
class QLearning(Table):
    """The defaults are the tuned preset."""

    epochs: Annotated[int, between(1, 10_000)] = 6
    epoch_steps: Annotated[int, between(1, 10**6)] = 8000  # each places a job of every stream, then makes one update
    streams: Annotated[int, between(1, 2**16)] = 1
    hidden: Annotated[int, between(1, 4096)] = 20
    layers: Literal["shared", "authors"] = "shared"
    batch: Annotated[int, between(1, 2**16)] = 32
    replay: Annotated[int, between(1, 10**7)] = 2000  # steps
    learning_starts: Steps = 500
    target_interval: Annotated[int, between(1, 10**9)] = 200
    inputs: Literal["bounded", "raw", "waits", "balancer"] = "bounded"
    reward: Literal["deadline", "smooth", "both"] = "both"
    td_loss: Literal["squared", "absolute"] = "squared"
    exploration: Literal["random", "authors"] = "random"
    pretraining_steps: Steps = 3000
    adversarial_epoch: Steps = 3  # epochs before the expert turns adversary
    # These are traced, so a grid over them compiles once.
    learning_rate: Rate = 0.002
    final_rate_share: Share = 0.0  # the rate falls linearly to this share of itself
    discount: Share = 0.75
    greedy: Share = 0.8  # the chance of the greedy action
    final_greedy: Share = 0.98
    imitation: Rate = 0.01
    adversarial_rate: Rate = 0.0001

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("epochs x epoch_steps", self.epochs * self.epoch_steps, 1, 10**9, whole=True)
        check_number("epoch_steps x streams", self.epoch_steps * self.streams, 1, 10**8, whole=True)
        check_number("replay x streams", self.replay * self.streams, 1, 2**23, whole=True)


TRACED = ("learning_rate", "final_rate_share", "discount", "greedy", "final_greedy", "imitation", "adversarial_rate")

PAPER = QLearning(
    replay=500,
    target_interval=1200,
    inputs="raw",
    reward="deadline",
    learning_rate=0.005,
    final_rate_share=1.0,
    discount=0.99,
    greedy=0.8,
    final_greedy=0.8,
    imitation=0.01,
    adversarial_rate=0.005,
)
# The AIRL of the authors' code. From its fourth epoch on, the steps between updates grow by two with every job, so it
# makes only three more. Those three are the only ones with an imitation loss.
AUTHORS = replace(
    PAPER,
    epochs=3,
    layers="authors",
    replay=800,
    inputs="waits",
    reward="smooth",
    td_loss="absolute",
    exploration="authors",
    learning_rate=0.001,
    greedy=0.9,
    final_greedy=0.9,
    imitation=0.0,
)
