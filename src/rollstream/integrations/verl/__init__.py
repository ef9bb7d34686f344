"""Lets verl's `main_ppo` train on a run's rollouts. docs/verl.md is the manual.

Importing this package registers the trainer mode `rollstream`. verl does so if VERL_USE_EXTERNAL_MODULES names it.
"""

from typing import Any

import verl.utils.config

from rollstream.integrations.verl import trainer as trainer
from rollstream.integrations.verl.settings import check_chosen

_validate_config = verl.utils.config.validate_config


def _validate_config_and_choice(config: Any, *arguments: Any, **options: Any) -> None:
    check_chosen(config)
    _validate_config(config, *arguments, **options)


# verl has no hook that runs under every trainer, and `main_ppo` calls this function before it chooses one.
verl.utils.config.validate_config = _validate_config_and_choice
