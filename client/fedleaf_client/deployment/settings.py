"""A lab's own settings. The server has no say in any of them."""

from pydantic import Field

from fedleaf_common.config.settings import Machine, Privacy, Settings
from fedleaf_common.config.user_files import validate
from fedleaf_common.protocol.enrolment import RunConfig
from fedleaf_common.secure_sum.terms import MIN_LABS

REMEMBERED = {"crop", "local_heads", "epsilon", "delta", "only_trusted_peers", "all_classes", "own_names"}
"""A home keeps these, so that leaving an option out never weakens a lab's privacy or changes its classes."""


class LabSettings(Machine, Privacy):
    """What `client join --config` may hold. The two maxima bound what the server may ask for.

    `all_classes` adds the agreed classes that the lab lacks, and is None until the lab has chosen. `own_names` lets it
    train although none of its classes is on the agreed list.
    """

    crop: str | None = None
    recipe: str | None = None
    alone: bool = True
    allow_two_labs: bool = False
    only_trusted_peers: bool = False
    all_classes: bool | None = None
    own_names: bool = False
    max_rounds: int = Field(200, ge=1)
    max_million_weights: float = Field(150, gt=0)

    @property
    def min_labs(self) -> int:
        """The fewest labs in a sum to which this lab contributes."""
        return 2 if self.allow_two_labs else MIN_LABS

    def for_run(self, config: RunConfig) -> Settings:
        """The settings of a run: this lab's own, with the server's rounds and seed."""
        own = self.model_dump(include=set(Settings.model_fields))
        return validate(Settings, own | {"rounds": config.rounds, "seed": config.seed}, "The server's settings")
