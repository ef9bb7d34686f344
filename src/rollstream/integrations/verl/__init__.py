"""Lets verl's `main_ppo` train on a run's rollouts. docs/verl.md is the manual.

Importing this package registers the trainer mode `rollstream`. verl does so if VERL_USE_EXTERNAL_MODULES names it.
"""

from rollstream.integrations.verl import trainer as trainer
