"""The hyperparameters of DQN, Dueling-DQN and AIRL, and their two presets."""

from dataclasses import dataclass

from jaxsched.dispatch.model.checks import check_number
from jaxsched.errors import InputError
from jaxsched.learn.networks import INPUTS
from jaxsched.learn.rewards import REWARDS


@dataclass(frozen=True)
class QLearning:
    """The defaults are the tuned preset."""

    epochs: int = 6
    epoch_steps: int = 8000  # each places a job of every stream, then makes one update
    streams: int = 1
    hidden: int = 20
    batch: int = 32
    replay: int = 2000  # steps
    learning_starts: int = 500
    target_interval: int = 200
    inputs: str = "bounded"
    reward: str = "both"
    pretraining_steps: int = 3000
    adversarial_epoch: int = 3  # epochs before the expert turns adversary
    # These are traced, so a grid over them compiles once.
    learning_rate: float = 0.002
    final_rate_share: float = 0.0  # the rate falls linearly to this share of itself
    discount: float = 0.75
    greedy: float = 0.8  # the chance of the greedy action
    final_greedy: float = 0.98
    imitation: float = 0.01
    adversarial_rate: float = 0.0001

    def __post_init__(self) -> None:
        sizes = {"epochs": 10_000, "epoch_steps": 10**6, "streams": 2**16, "hidden": 4096, "batch": 2**16}
        for name, most in (sizes | {"replay": 10**7, "target_interval": 10**9}).items():
            check_number(name, getattr(self, name), 1, most, whole=True)
        for name in ("learning_starts", "pretraining_steps", "adversarial_epoch"):
            check_number(name, getattr(self, name), 0, 10**6, whole=True)
        for name in ("final_rate_share", "discount", "greedy", "final_greedy"):
            check_number(name, getattr(self, name), 0, 1)
        for name in ("learning_rate", "imitation", "adversarial_rate"):
            check_number(name, getattr(self, name), 0, 1e38)
        check_number("epochs x epoch_steps", self.epochs * self.epoch_steps, 1, 10**9, whole=True)
        check_number("epoch_steps x streams", self.epoch_steps * self.streams, 1, 10**8, whole=True)
        check_number("replay x streams", self.replay * self.streams, 1, 2**23, whole=True)
        for name, known in (("inputs", INPUTS), ("reward", REWARDS)):
            if getattr(self, name) not in known:
                raise InputError(f"{name} must be one of {', '.join(known)}, not {getattr(self, name)!r}")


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
