from functools import partial

import jax
import numpy as np

import jaxsched as js
from jaxsched.api.policies import load_policies


def all_in_one(names):
    """A policy that is any of these, by its parameter, so that one compiled program tries them all."""
    policies = [policy for name in names for policy in load_policies(name)]

    def act(chosen, memories, seen, key):
        def branch(index):
            memory, machine = policies[index].act(policies[index].params, memories[index], seen, key)
            return [*memories[:index], memory, *memories[index + 1 :]], machine

        return jax.lax.switch(chosen, [partial(branch, index) for index in range(len(policies))])

    def init(chosen, machines):
        return [policy.init(policy.params, machines) for policy in policies]

    return [js.Policy(act, init, np.int32(index), tracks_jobs=True) for index in range(len(policies))]
