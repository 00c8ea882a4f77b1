"""Inspect's mock provider, playing a model that is a function of its prompt."""

import warnings

import inspect_ai
from inspect_ai.model import ModelOutput, ModelUsage, get_model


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
