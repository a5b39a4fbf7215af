"""What a lab trains and fuses, given its own recipe and the federation's."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from fedleaf_common.config.recipe import ECNN, FusionRecipe, MemberRecipe, Recipe

OWN = "own recipe"
FROZEN = ".frozen"
SOLVED = ".solved"


class Member(NamedTuple):
    """One classifier of a recipe: the backbones that feed it, and the hidden layers of its head."""

    name: str
    backbones: tuple[str, ...]
    layers: tuple[int, ...]


@dataclass(frozen=True)
class EnsembleSpec:
    """The members of one lab's ensemble.

    In a mixed federation a lab carries the `common` members, and its own recipe's answer joins them as one more.

    A backbone goes by its timm name. One that both recipes cut alike is trained once, on the common members' photos,
    unless that would leave the own recipe's stages nothing to act on.
    """

    own: Recipe
    common: Recipe | None = None

    @cached_property
    def common_backbones(self) -> dict[str, MemberRecipe]:
        """The federation's members, by name. Empty unless the lab's recipe differs from the federation's."""
        members = map(self.common.as_trained, self.common.members) if self.common else ()
        return {member.backbone + _ending(member): member for member in members}

    @cached_property
    def own_backbones(self) -> dict[str, MemberRecipe]:
        """The members of the lab's own recipe, by name."""
        return {self._own_name(member): member for member in map(self.own.as_trained, self.own.members)}

    def _own_name(self, member: MemberRecipe) -> str:
        """A member's name, which is that of its common twin only if the two can be one."""
        ending = _ending(member)
        twin = self.common_backbones.get(member.backbone + ending)
        if twin is None:
            alike = True
        elif self.fits_heads:
            alike = (twin.size, twin.tail_stages) == (member.size, member.tail_stages)
        else:
            alike = twin == member and self._trained_alike
        return member.backbone + ("" if alike else ".own") + ending

    @property
    def _trained_alike(self) -> bool:
        parts = ("preprocess", "size", "augmentation", "balance", "training")
        return all(getattr(self.own, part) == getattr(self.common, part) for part in parts)

    @property
    def backbones(self) -> dict[str, MemberRecipe]:
        """Every backbone that the lab trains, by name."""
        return self.common_backbones | {k: m for k, m in self.own_backbones.items() if k not in self.common_backbones}

    @property
    def solved(self) -> list[str]:
        """The backbones whose projections are solved by least squares."""
        return [name for name, member in self.backbones.items() if member.solved]

    def recipe_of(self, backbone: str) -> Recipe:
        """The recipe whose photos and settings train a backbone."""
        return self.common if self.common and backbone in self.common_backbones else self.own

    @property
    def own_members(self) -> list[Member]:
        """The classifiers of the lab's own recipe."""
        head = self.own.head
        if head.concatenate:
            return [Member("concatenated", tuple(self.own_backbones), head.layers)]
        return [Member(k, (k,), head.layers if m.layers is None else m.layers) for k, m in self.own_backbones.items()]

    @property
    def fits_heads(self) -> bool:
        """Whether the lab fits heads of its own after the rounds."""
        return self.own.head.kind != "anchors"

    @property
    def anchored(self) -> list[str]:
        """The backbones that answer through name anchors, and so can know classes that the lab has no photo of."""
        return list(self.common_backbones if self.fits_heads else self.backbones)

    @property
    def members(self) -> list[str]:
        """What the final fusion fuses."""
        return [*self.common_backbones, OWN] if self.common else [member.name for member in self.own_members]

    @property
    def fusion(self) -> FusionRecipe:
        """The settings of the final fusion."""
        return (self.common or self.own).fusion


def _ending(member: MemberRecipe) -> str:
    """What a member's name has after its backbone's."""
    if member.solved:
        return SOLVED
    return FROZEN if member.frozen else ""


def spec_for(own: Recipe, federation: Recipe | None) -> EnsembleSpec:
    """A lab's ensemble. If its recipe is the federation's, or just some common members, it carries nothing more."""
    common = common_part(federation) if federation and federation != own else None
    if common is None or (
        own == common.model_copy(update={"members": own.members, "rounds": own.rounds})
        and set(own.members) <= set(common.members)
    ):
        return EnsembleSpec(own)
    return EnsembleSpec(own, common)


def common_part(recipe: Recipe) -> Recipe | None:
    """A recipe's pretrained backbones as members that every lab can carry: on plain photos, with name anchors."""
    members = [member.model_copy(update={"layers": None}) for member in recipe.members if member.backbone != ECNN]
    if not members:
        return None
    if recipe.head.kind != "anchors":
        return Recipe(members=members, training=recipe.training)
    return Recipe(members=members, training=recipe.training, augmentation=recipe.augmentation, fusion=recipe.fusion)
