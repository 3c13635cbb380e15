"""Every way in which the examples are made smaller than the manual writes them, so that all run in minutes."""

import gc
import re
from unittest import mock

from jaxsched.api import deployments, setting
from jaxsched.api.policies import default_policies
from jaxsched.batch.registry import ALGORITHMS
from jaxsched.dispatch.policies import registry

# Patterns in a command or a Python block, and their replacements. Of two values for a flag, the later one counts.
REPLACEMENTS = {
    r"^jaxsched train dispatch .*": r"\g<0> --epochs 1 --streams 2",
    r"^jaxsched train dispatch --.*": r"\g<0> --jobs 200",
    r"^jaxsched train selector .*": r"\g<0> --epochs 1 --seeds 1 --partitions 2 --subsystems 10",
    r"^jaxsched train selector (?!.*--(aslib|features)).*": r"\g<0> --instances 110",
    r"^jaxsched (size|sweep) (?!\S+\.).*": r"\g<0> --jobs 200 --streams 1",
    r"^jaxsched compare --graph .*": r"\g<0> --jobs 200",
    r"^jaxsched size .*--input-tokens .*": r"\g<0> --rate 2 --max-machines 4",
    r"^(jaxsched size .*--policy \S+) --policy \S+": r"\1",
    r"--agent airl": r"\g<0> --set pretraining_steps=10",
    r"--seeds \d+": "--seeds 1",
    r"label_pool\([\d_]+": "label_pool(110",
    r"(train_selector\(.*)seeds=\d+": r"\1seeds=1, epochs=1",
}
RIVALS = {name: registry.FIXED[name] for name in ("round-robin", "earliest-finish")}  # of a policy that was trained
SMALL_POOL = ("random", "greedy")


def one_default_policy(*arguments):
    names = default_policies(*arguments)
    return ["earliest-finish"] if "earliest-finish" in names else names[-1:]


def smaller(text, patches):
    """A command or Python block, made smaller. What must be patched for that is entered into `patches`."""
    patches.enter_context(mock.patch.object(setting, "default_policies", one_default_policy))
    patches.enter_context(mock.patch.object(registry, "FIXED", RIVALS))
    patches.enter_context(mock.patch.object(deployments, "WAYS", (4,)))  # of tensor parallelism
    if re.search(r"train selector|label_pool|--algorithm all", text):
        (pool,) = gc.get_referents(ALGORITHMS)  # the dict behind that read-only view
        patches.enter_context(mock.patch.dict(pool, {name: ALGORITHMS[name] for name in SMALL_POOL}, clear=True))
    for pattern, replacement in REPLACEMENTS.items():
        text = re.sub(pattern, replacement, text)
    return text
