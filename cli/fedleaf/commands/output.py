"""Results as they appear on stdout."""

import dataclasses
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table

from fedleaf_common.display import one_line, visible
from fedleaf_common.reports import diseases, new_places, server_wording, verdicts, wording
from fedleaf_common.reports.wording import percent, points
from fedleaf_common.results import Comparison, Evaluation, Results, ServerResults

if TYPE_CHECKING:
    from fedleaf_client.diagnosis.answers import Diagnosis
    from fedleaf_client.imaging.mask_files import Segmented
    from fedleaf_client.inspection.findings import Inspection
    from fedleaf_common.reports.evaluation import Assessment
    from fedleaf_simulations.bench.records import Bench, Race


def say(text: str) -> None:
    """Print a line that may hold users' names."""
    print(visible(text))


def show_run(results: Results, out: Path) -> None:
    """Print a simulation's verdicts, and where its files are."""
    _show_results(results)
    if (out / "report.html").exists():
        say(f"\nReport: {out / 'report.html'}\nModels: {out / 'labs' / '<lab>' / 'model.onnx'}")
    else:
        say(f"\nResults: {out / 'results.json'}")
    for model in results.network.values():
        if model.file:
            tested = f" ({percent(model.accuracy)} of {model.photos:,} test photos right)" if model.photos else ""
            say(f"For someone who is no lab: {out / model.file}{tested}")
    _lines(f"No model for someone who is no lab. {why}" for why in wording.without_network(results))


def show_lab(results: Results, home: Path, run: Path) -> None:
    """Print a deployed lab's verdict, and where its files are."""
    _show_results(results)
    if results.succession:
        say(f"{wording.succession(results.succession)} This run's model is {run / 'model.onnx'}.")
    say(f"\nReport: {home / 'report.html'}\nModel: {home / 'model.onnx'}")


def _show_results(results: Results) -> None:
    if results.generated:
        say("These figures are on generated leaves, and say nothing about real crops.\n")
    if len(results.labs) == 1:
        _show_one_lab(results, *results.labs)
    else:
        _show_several_labs(results)
    for held in results.hold_out:
        _lines(["", f"At {held}, which took no part:"])
        table(new_places.HEADERS, new_places.rows(results, held))
        _lines(new_places.lacking(results, held))
    concerned = defaultdict(list)
    for name, lab in results.labs.items():
        for line in wording.cautions(lab):
            concerned[line].append(name)
    if notes := [*(f"{wording.some(labs)}: {line}" for line, labs in concerned.items()), *wording.design(results)]:
        print()
        _lines(notes)


def _show_one_lab(results: Results, name: str) -> None:
    lab = results.labs[name]
    places = {"At home": verdicts.at_home(results, name)}
    if lab.shares_classes_with is None and results.gain:
        places["Across the network"] = verdicts.across_the_network(results)
    _lines(f"{place}: {verdict.headline}. {' '.join(verdict.sentences)}" for place, verdict in places.items())
    _lines(verdicts.exported(results, name))
    if lab.exported_test:
        print()
        _show_classes(lab.exported_test)


def _show_several_labs(results: Results) -> None:
    judges = (verdicts.at_home, verdicts.elsewhere)
    for judge, summary in zip(judges, verdicts.overall(results), strict=True):
        say(summary)
        judged = {name: judge(results, name) for name in results.labs}
        if rows := [_verdict_row(name, verdict) for name, verdict in judged.items() if verdict.federated is not None]:
            table(["Lab", "Federated", "Alone", "Gain in points", "Verdict"], rows)
        print()
    for name, lab in results.labs.items():
        if lab.exported_test:
            _lines([f"{name}: {diseases.confusions(lab.exported_test)[0]}"])
        if lab.choice.exported == "alone":
            _lines([f"{name}: {' '.join(verdicts.exported(results, name))}"])


def _verdict_row(name: str, verdict: verdicts.Verdict) -> list[str]:
    gain = verdict.gain
    difference = f"{points(gain.accuracy)} ({' to '.join(map(points, gain.interval))})" if gain else "n/a"
    word = {"good": "helped", "bad": "did harm", "level": "not clear", "untested": "n/a"}[verdict.tone]
    return [name, percent(verdict.federated), percent(verdict.alone), difference, word]


def _show_classes(evaluation: Evaluation) -> None:
    rows = [
        [label, str(figures.photos), *map(percent, (figures.recall, figures.sure_share, figures.sure_accuracy))]
        for label, figures in evaluation.per_class.items()
        if figures.photos
    ]
    table(["Class", "Photos", "Best guess right", "Gives an answer", "Is then right"], rows)
    _lines(diseases.confusions(evaluation))


def _lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(one_line(line))


def show_server(results: ServerResults) -> None:
    """Print a server's state and its labs."""
    say(server_wording.state(results))
    if awaited := server_wording.awaited(results):
        say(awaited)
    rows = []
    for name, lab in results.labs.items():
        traffic = [decimal(size) if size else "" for size in (lab.upload_bytes, lab.download_bytes)]
        rows.append([name, server_wording.lab_state(lab), server_wording.work(name, results), *traffic])
    table(["Lab", "State", "Work in the model", "Sent", "Received"], rows)
    if scores := server_wording.scores(results):
        say("Summed validation accuracy after round " + ", ".join(f"{n}: {percent(s)}" for n, s in scores.items()))
    for line in (*server_wording.cautions(results), *server_wording.next_steps(results)):
        say(line)
    if results.page:
        say(f"Status page: {results.page}")


def show_comparison(comparison: Comparison, out: Path) -> None:
    """Print the table of `compare`."""
    rows = [
        [name, *map(percent, (row.accuracy, row.deviation, row.macro_f1)), f"{row.seconds:.0f}" if row.seconds else ""]
        for name, row in comparison.rows.items()
    ]
    table(["", "Accuracy", "Deviation", "Macro-F1", "Seconds"], rows)
    say(f"{wording.significance(comparison)}\nTable and plot: {out / 'comparison.html'}")


def show_bench(bench: "Bench") -> None:
    """Print the tables of `bench`: every side by itself, and then our recipes against each peer."""
    say(f"{bench.labs} labs, {bench.training_photos} training photos, {bench.hardware}. Seconds are processor time.")
    sides = bench.ours | {f"peer: {name}": peer for name, peer in bench.peers.items()}
    rows = [
        [name, f"{side.round_seconds:.2f}", f"{side.seconds[-1]:.1f}", percent(side.accuracy[-1])]
        for name, side in sides.items()
    ]
    table(["Side", "Seconds a round", "Seconds in all", "Last accuracy"], rows)
    for name, peer in bench.peers.items():
        races = [race for race in bench.races if race.peer == name]
        rates = ", ".join(f"{tuned.rate:g}" for tuned in peer.rates.values())
        best = f"{percent(races[0].target_accuracy)} after {races[0].peer_seconds_to_target:.1f} seconds"
        say(f"\nPeer: {name}, with learning rate {rates}. Its best is {best}.")
        table(["Recipe", "Seconds to that", "Times sooner", "Our errors over its"], list(map(_race_row, races)))
    say(f"\nThe hardest peer for {bench.recipe}: {bench.hardest_peer}.")


def _race_row(race: "Race") -> list[str]:
    errors = "n/a" if race.error_ratio is None else f"{race.error_ratio:.2f}"
    if race.seconds_to_target is None:
        return [race.recipe, "never", "n/a", errors]
    return [race.recipe, f"{race.seconds_to_target:.1f}", f"{race.time_to_accuracy_speedup:.1f}", errors]


def show_areas(segmented: Sequence["Segmented"]) -> None:
    """Print each photo's affected share, or why it has none."""
    from fedleaf_client.imaging.segmentation import DOUBTS

    for row in segmented:
        answer = f"no area: {DOUBTS[row.doubt]}" if row.doubt else f"{percent(row.affected)} affected"
        say(f"{row.photo}: {answer}")
    if any(row.doubt for row in segmented):
        say("An area needs one whole leaf, flat on plain white or grey paper, without a hard shadow.")


def show_inspection(inspection: "Inspection") -> None:
    """Print the findings of `inspect`."""
    from fedleaf_client.data.dataset import skipped_notes
    from fedleaf_client.inspection import wording as words

    found = inspection.findings
    lab = inspection.dataset
    print(one_line(f"{found.lab}: {words.headline(found)}"))
    rows = [[label, str(count), *map(str, found.sides[label].values())] for label, count in found.classes.items()]
    table(["Class", "Photos", "Train", "Validation", "Test"], rows)
    for line in (*skipped_notes(lab.skipped, lab.root), *words.cautions(found), words.background(found)):
        say(f"- {one_line(line)}")


def show_evaluation(evaluation: "Assessment") -> None:
    """Print the figures of `evaluate`."""
    low, high = map(percent, evaluation.accuracy_interval)
    say(f"Accuracy {percent(evaluation.accuracy)} on {evaluation.photos} photos (95% interval {low} to {high})")
    say(f"Macro-F1 {percent(evaluation.macro_f1)}, which weighs all classes alike\n{wording.confidence(evaluation)}")
    _show_classes(evaluation)
    show_coverage(evaluation)


def show_coverage(assessment: "Assessment") -> None:
    """Which photos the figures leave out, and which they may wrongly include."""
    if assessment.left_out:
        say(f"Left out: training photos, with their copies and plots ({assessment.left_out}).")
    if not assessment.training_known:
        say(
            "Which photos this model trained on is not known here, and any of them make the figures too high. "
            "To leave them out, run this command from the folder of its run, or from its lab's home."
        )
    for name, unknown in assessment.unknown_classes.items():
        line = f"{name} is not one of the model's classes, and is not in the figures."
        line += f" It declined {unknown.declined} of {unknown.photos} ({percent(unknown.declined / unknown.photos)})"
        taken_for = ", ".join(f"{count} for {label}" for label, count in unknown.taken_for.items())
        print(one_line(f"{line}, and took {taken_for}." if taken_for else f"{line}."))


def show_diagnoses(diagnoses: Sequence["Diagnosis"]) -> None:
    """Print a line for each photo or plant."""
    from fedleaf_client.diagnosis.wording import evidence, sentence

    for diagnosis in diagnoses:
        print(one_line(f"{diagnosis.photo}: {sentence(diagnosis)}"))
        for line in evidence(diagnosis.plant) if diagnosis.plant else ():
            print(f"  {one_line(line)}")


def write_json(diagnoses: Sequence["Diagnosis"]) -> None:
    """Print diagnoses as JSON."""
    print(json.dumps([dataclasses.asdict(diagnosis) for diagnosis in diagnoses], indent=1))


def table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print a table whose cells stay plain text."""
    columns = [Column(headers[0], overflow="fold"), *(Column(header, justify="right") for header in headers[1:])]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(one_line, row))
    Console(markup=False, highlight=False, emoji=False).print(table)
