"""What `join` tells a lab before anything is sent. docs/privacy.md has the whole account."""

from fedleaf_client.deployment.settings import LabSettings


def disclosure(settings: LabSettings, *, sent_openly: bool) -> list[str]:
    """The notice's lines. `sent_openly` means that this home has been in a run without differential privacy."""
    labs = "two labs, so the other lab can work out yours" if settings.allow_two_labs else "at least three labs"
    false_labs = "one false or colluding lab" if settings.allow_two_labs else "two false or colluding labs"
    lines = [
        "This lab will send changes to the shared backbones, pooled validation counts and its rough size.",
        f"  The server sees changes and counts only as masked sums over {labs}.",
        f"  With {false_labs}, the coordinator could read this lab's values. To keep false labs out,",
        "  join with --only-trusted-peers, and confirm each peer's fingerprint with `fedleaf client trust`.",
        "  Photos, file names and per-photo scores stay here. sent.log lists all that leaves.",
    ]
    if settings.local_heads:
        lines.append("  Local heads: class names stay here too, and nobody can test them. This lab gains less.")
    else:
        lines += [
            "  Class names are not sent, but they are no secret. The coordinator can look up each name on a published",
            "  class list, and see whether this lab or one of the few summed with it has that class.",
            "  Whoever holds the backbones can also test guessed class names, and rebuild a classifier for them.",
            "  To prevent that, at a cost in accuracy, join with --local-heads.",
        ]
    if settings.epsilon:
        lines.append(
            f"  Single photos are protected by differential privacy: epsilon {settings.epsilon:g} over all runs."
        )
        if sent_openly:
            lines.append("  That cannot cover what this lab sent in its runs without --epsilon.")
    else:
        lines.append(
            "  The sums can reveal something of the photos behind them. --epsilon limits that, at a high cost."
        )
    return lines
