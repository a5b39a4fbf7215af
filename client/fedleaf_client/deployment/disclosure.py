"""What `join` tells a lab before anything is sent. docs/privacy.md has the whole account."""

from fedleaf_client.deployment.settings import LabSettings


def disclosure(settings: LabSettings, *, sent_openly: bool) -> list[str]:
    """`sent_openly` means that this home has taken part in a run without differential privacy."""
    labs = "two labs, so the other lab can work out yours" if settings.allow_two_labs else "at least three labs"
    lines = [
        "This lab will send changes to the shared backbones, pooled validation counts and its rough size.",
        f"  The server sees changes and counts only as masked sums over {labs}.",
        "  Photos, file names, class names and per-photo scores stay here. sent.log lists all that leaves.",
    ]
    if settings.local_heads:
        lines.append("  Local heads: nobody can test class names against this lab's work, and it gains less.")
    else:
        lines += [
            "  Whoever holds the backbones can test guessed class names, and rebuild a classifier for them.",
            "  To prevent that, at a cost in accuracy, join with --local-heads.",
        ]
    if settings.epsilon:
        lines.append(
            f"  Single photos are protected by differential privacy: epsilon {settings.epsilon:g} over all runs."
        )
        lines += ["  That cannot cover what this lab sent in its runs without --epsilon."] if sent_openly else []
    else:
        lines.append(
            "  The sums can reveal something of the photos behind them. --epsilon limits that, at a high cost."
        )
    return lines
