"""What `join` tells a lab before anything is sent. docs/privacy.md has the whole account."""

from fedleaf_client.deployment.settings import LabSettings

_CLASS_NAMES = (
    "Class names are not sent, but they are no secret. The coordinator can look up each name on a published",
    "class list, and see whether this lab or one of the few summed with it has that class.",
    "It can also see whether this lab stops because none of its classes is on that list. --own-names prevents that.",
    "Whoever holds the backbones can also test guessed class names, and rebuild a classifier for them.",
    "To prevent that, at a cost in accuracy, join with --local-heads.",
)
_SOLVED_MEMBER = (
    "With a solved member, as in the default recipe, these go into the sums too, unless you give --local-heads",
    "or --epsilon:",
    "- The mean and spread of the features that the backbones find in this lab's photos.",
    "- Weights fitted to those photos. They tell whether a given photo was trained on, far more readily than",
    "  other members do.",
    "- Weights for familiarity. With them, whoever holds the backbones can test whether the network has a guessed",
    "  crop, and what its photos are like.",
    "- For each crop, the mean and spread of how unusual its validation photos look. That shows how many labs have",
    "  a guessed crop, and is this lab's own figure if no other lab has that crop.",
)
_AFTERWARDS = (
    "The coordinator can export the network's model, and give it to anyone. That holds the shared backbones, with",
    "all that they reveal, and names this lab.",
    "`fedleaf client leave` has the server delete the weights that hold this lab's work. Other labs keep their",
    "copies, and an exported model cannot be recalled.",
)


def disclosure(settings: LabSettings, *, sent_openly: bool) -> list[str]:
    """The notice's lines. `sent_openly` means that this home has been in a run without differential privacy."""
    labs = "two labs, so the other lab can work out yours" if settings.allow_two_labs else "at least three labs"
    false_labs = "one false or colluding lab" if settings.allow_two_labs else "two false or colluding labs"
    lines = [
        f"The server sees changes and counts only as masked sums over {labs}.",
        f"With {false_labs}, the coordinator could read this lab's values. To keep false labs out,",
        "join with --only-trusted-peers, and confirm each peer's fingerprint with `fedleaf client trust`.",
        "Photos, file names and per-photo scores stay here. sent.log lists all that leaves.",
    ]
    if settings.local_heads:
        lines.append("Local heads: class names stay here too, and nobody can test them. This lab gains less.")
    else:
        lines += _CLASS_NAMES
    if settings.epsilon:
        lines.append(
            f"Single photos are protected by differential privacy: epsilon {settings.epsilon:g} over all runs."
        )
        if sent_openly:
            lines.append("That cannot cover what this lab sent in its runs without --epsilon.")
    else:
        lines.append("The sums can reveal something of the photos behind them. --epsilon limits that, at a high cost.")
    if not (settings.local_heads or settings.epsilon):
        lines += _SOLVED_MEMBER
    headline = "This lab will send changes to the shared backbones, pooled validation counts and its rough size."
    return [headline, *(f"  {line}" for line in (*lines, *_AFTERWARDS))]
