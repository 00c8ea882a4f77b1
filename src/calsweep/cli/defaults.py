"""`calsweep run --defaults`: find out what job the command names, and describe its keys."""

import sys
from collections.abc import Sequence

from calsweep.config.compose import compose_one, drafts
from calsweep.config.defaults import described, described_for
from calsweep.config.groups import OwnConfigs
from calsweep.config.keys import ROLE_NAMES
from calsweep.config.relevant import named_roles
from calsweep.core.settings import named_by
from calsweep.io.read.carried import carried_settings, columns_in
from calsweep.io.read.files import FileSource
from calsweep.io.read.paths import find_sources


def text_for(
    paths: Sequence[str], overrides: Sequence[str], own: OwnConfigs, multirun: bool
) -> str:
    """Describe the keys that matter to this command."""
    # A program that reads the bare command's output may look for any key.
    if not (paths or overrides or any(own) or sys.stdout.isatty()):
        return described()
    configs = drafts(
        overrides,
        own,
        multirun,
        lambda in_config, chosen: carried_settings(paths or in_config, chosen),
        lambda in_config: columns_in(paths or in_config, compose_one()),
    )
    roles = [role for config in configs for role in named_roles(config)]
    heading = ""
    if not roles:
        for path in paths or configs[0].data.path or ():
            roles += _roles_in(path)
        if not roles and (paths or configs[0].data.path):
            heading = "# No column is known to hold predictions, so every kind's keys are shown.\n"
            roles = ROLE_NAMES
    return heading + described_for(configs, list(dict.fromkeys(roles)))


def _roles_in(path: str) -> list[str]:
    """List the roles whose default columns are in the first source that a path matches."""
    defaults = compose_one()
    source = FileSource(find_sources(path)[0].path, defaults)
    if source.reduction:
        return ["logits"]
    return [role for role in ROLE_NAMES if set(named_by(defaults, role)) & set(source.names)]
