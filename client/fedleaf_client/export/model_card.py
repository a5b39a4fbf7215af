"""What a network's model says about itself: its metadata with the model card, and that card as a page."""

from collections.abc import Iterable
from pathlib import Path

from fedleaf_client.data.labels.lab_file import UNSPECIFIED
from fedleaf_client.diagnosis import answers, model_file
from fedleaf_client.diagnosis.metadata import Metadata, ModelCard, ModelClass
from fedleaf_client.export.network_plan import NetworkPlan
from fedleaf_common.classes.names import normalise
from fedleaf_common.errors import FedleafError
from fedleaf_common.reports import server_wording
from fedleaf_common.reports.templates import fill
from fedleaf_common.results import CalibrationInfo, Source
from fedleaf_common.storage import files, output_paths

_MARK = b"<title>fedleaf model card"
_LIMITS = (
    "It knows only its classes. Any other disease, pest or damage may be taken for one of them, even as a sure answer.",
    "It declines most pictures that are unlike the labs' photos of the crop, but not all.",
    "It is only as right as the labs' labels, which nobody else has seen. A class may rest on a few photos of one lab.",
    "Whoever holds this file can test whether the labs had a guessed crop or class, and whether a given photo was "
    "trained on. It names the labs, and cannot be recalled if one of them withdraws.",
)
_NOT_TESTED = (
    "Photos from any place, camera or season but the labs' own. Expect less there, and check it on labelled photos "
    "of yours with fedleaf evaluate.",
    "This file itself, and each class or crop apart. The labs scored the shared weights on their own classes, and "
    "sent only totals over all their crops.",
    "How often it declines, and how often a sure answer is wrong.",
)


def metadata_of(plan: NetworkPlan, *, generated: bool) -> Metadata:
    """Return the metadata of a network's model. Nothing in it depends on where or when the model is written."""
    crop = None if normalise(plan.crop) == UNSPECIFIED else plan.crop
    calibration = plan.calibration
    photos = plan.shared.score.scored if plan.shared.score else 0

    def described(listed: Iterable[str], source: Source) -> tuple[ModelClass, ...]:
        return tuple(ModelClass(label=n, folders=(f"{crop}___{n}" if crop else n,), source=source) for n in listed)

    return Metadata(
        classes=described(plan.classes.values(), "network"),
        untrained=described(plan.untrained.values(), "untrained"),
        size=plan.preparation.size,
        sure_from=answers.sure_from(len(plan.classes)),
        kind="federated",
        backbones=calibration.members,
        fusion=calibration.fusion,
        generated=generated,
        crops=(crop or UNSPECIFIED,),
        safeguards=CalibrationInfo(
            temperature=calibration.temperature,
            calibration_photos=photos,
            familiar_photos=photos,
            familiar_from="network",
        ),
        card=_card(plan, crop),
    )


def card_path(model: Path) -> Path:
    """Return where the card of a model file is written."""
    return model.with_name(f"{model.name.removesuffix('.onnx')}.card.html")


def write_beside(model: Path, metadata: Metadata) -> None:
    """Write the card in a model's metadata as a page."""
    page = fill("card.html.jinja", model=metadata, results=metadata.card, server_wording=server_wording)
    files.write_atomically(card_path(model), page.encode())


def require_replaceable(model: Path) -> None:
    """Refuse a place where the model or its card would replace anything but an earlier network's model or card."""
    remedy = "Give another --out, such as potato.onnx."
    if model.exists() and not _is_network_model(model):
        raise FedleafError(f"{model} already exists, and is no network's model. {remedy}")
    output_paths.require_own_file(card_path(model), _MARK, "model card", remedy)


def _is_network_model(path: Path) -> bool:
    try:
        return model_file.open_model(path)[1].card is not None
    except FedleafError:
        return False


def _card(plan: NetworkPlan, crop: str | None) -> ModelCard:
    shared = plan.shared
    limits = list(_LIMITS)
    if crop is None:
        limits.insert(0, "Its labs named no crop, so its classes may be those of several crops.")
    if plan.numbered:
        limits.append(f"It lacks the classes {', '.join(plan.numbered)}: a bare number differs from lab to lab.")
    if plan.preparation != shared.recipe.preparation:
        limits.append(
            "Each lab tuned the segmentation on its own photos. This model segments with the recipe's untuned "
            "settings, so it may be less accurate than the figures say, and decline more."
        )
    return ModelCard(
        purpose=(
            f"A first opinion on a close photo of one {f'{crop} ' if crop else ''}leaf, for someone who is no lab, "
            "such as an extension service. Have a specialist confirm an answer before you spray or destroy a crop."
        ),
        crop=crop,
        run=plan.calibration.digest,
        lineage=shared.lineage,
        calibrating_labs=plan.calibration.labs,
        validation=shared.score,
        gain=shared.gain,
        limits=limits,
        not_tested=_NOT_TESTED,
    )
