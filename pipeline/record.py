"""What every stored value shares: the version that wrote it, and its base class."""

from pydantic import BaseModel, ConfigDict

VERSION = "0.2.0"


class Record(BaseModel):
    """A frozen value that survives a trip through JSON: a step's settings or its result."""

    model_config = ConfigDict(frozen=True, extra="forbid")
