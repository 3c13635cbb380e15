"""How long a step of a language model's server takes."""

from typing import Any, NamedTuple


class Step(NamedTuple):
    """The coefficients of a step's time, in seconds. docs/llm.md gives the formula."""

    base: Any
    prefill_token: Any = 0.0
    sequence: Any = 0.0  # for each request that decodes,
    kv_token: Any = 0.0  # and for each token of its context
    prefill_step: Any = 0.0  # once in a step that has any prefill
    attention: Any = 0.0  # for each pair of a prefill token and a token before it
    experts: Any = 0.0  # to read all the experts' weights
    expert_share: Any = 0.0  # no time: the share of the experts that one token uses
    overhead: Any = 0.0  # before the scheduler sees a request,
    overhead_token: Any = 0.0  # and for each token of its prompt

    def at_speed(self, speed: float) -> "Step":
        return Step(*(seconds / speed for seconds in self))._replace(expert_share=self.expert_share)

    def decode_seconds(self, decoding: Any, context: Any) -> Any:
        return self.base + self.sequence * decoding + self.kv_token * context

    def prefill_seconds(self, prefill: Any, pairs: Any) -> Any:
        return self.prefill_step * (prefill > 0) + self.prefill_token * prefill + self.attention * pairs

    def expert_seconds(self, tokens: Any) -> Any:
        """To read the experts that at least one of so many tokens uses."""
        return self.experts * (1 - (1 - self.expert_share) ** tokens)

    def seconds(self, prefill: Any, decoding: Any, context: Any = 0, pairs: Any = 0) -> Any:
        """Of a step with that many `prefill` tokens, and `decoding` requests that have `context` tokens in all."""
        dense = self.decode_seconds(decoding, context) + self.prefill_seconds(prefill, pairs)
        return dense + self.expert_seconds(prefill + decoding)
