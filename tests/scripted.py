"""Inspect's mock provider, playing a model that is a function of its prompt."""

import math
import warnings

import inspect_ai
from inspect_ai.model import Logprob, Logprobs, ModelOutput, ModelUsage, TopLogprob, get_model


def likeliest(chances):
    """A reply of one token, the first of these."""
    top = [TopLogprob(token=token, logprob=math.log(chance)) for token, chance in chances.items()]
    output = ModelOutput.from_content("model", top[0].token)
    first = Logprob(token=top[0].token, logprob=top[0].logprob, top_logprobs=top)
    output.choices[0].logprobs = Logprobs(content=[first])
    return output


def play(task, reply, name="model", **options):
    """Into logs/. A reply is text, or a whole ModelOutput."""

    def respond(messages, *_):
        said = reply(messages)
        output = ModelOutput.from_content(name, said) if isinstance(said, str) else said
        # Without it, the provider would download a tokeniser.
        output.usage = ModelUsage(input_tokens=5, output_tokens=2, total_tokens=7)
        return output

    model = get_model(f"mockllm/{name}", custom_outputs=respond, memoize=False)
    with warnings.catch_warnings(action="ignore"):
        (log,) = inspect_ai.eval(
            task,
            model,
            log_dir="logs",
            display="none",
            log_realtime=False,
            ctl_server=False,
            **options,
        )
    return log
