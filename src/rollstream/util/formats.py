"""The version of every stored format, and the one check that refuses data from a newer release."""

from dataclasses import dataclass

from rollstream.errors import FormatError


@dataclass(frozen=True)
class Format:
    """A stored format. Any change to it needs a new `version`, and a reader that still opens the earlier ones."""

    version: int

    def check(self, found: int, what: object) -> None:
        """Raise unless this release can read version `found`. The message calls the data `what`."""
        if found > self.version:
            raise FormatError(
                f"{what} has format {found} and this release reads up to {self.version}: upgrade rollstream"
            )


REDIS_KEYS = Format(6)
PAYLOAD = Format(4)
ARCHIVE = Format(4)
CHECKPOINT = Format(2)
READER_STATE = Format(1)
SCORER_JOB = Format(2)
GATEWAY_RECORD = Format(5)
GATEWAY_CALL = Format(1)
EPISODE_JOURNAL = Format(3)
WEIGHT_DELTA = Format(1)
RAW_COPY = Format(1)
ADDRESS_FILE = Format(2)
SECRETS_FILE = Format(1)
FOLDER_FILE = Format(1)
MOVE_PLAN = Format(1)
TASK_READING = Format(3)
