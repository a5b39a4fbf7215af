"""Masked rounds under dropouts, kills and distrust."""

import json
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedleaf_common import identity
from fedleaf_common.classes import names
from fedleaf_common.errors import FedleafError
from fedleaf_common.protocol import wire
from fedleaf_common.secure_sum import masks
from fedleaf_common.storage import files
from fedleaf_server import checkpoint, rounds
from fedleaf_server.aggregation import cohort
from fedleaf_server.aggregation import masked as masked_sum
from scripted import CHANGE, PIN, KilledError, Scripted, ScriptedLab, labs_named

STEPS = ["open", "share", "round", "confirm", "unmask"]


def unlike_labs(count):
    changes = np.random.default_rng(count).normal(0, 1e-3, (count, 4)).astype(np.float32)
    return {f"lab{i}": ScriptedLab(f"lab{i}", change=change, weight=2 ** (i % 3)) for i, change in enumerate(changes)}


@st.composite
def dropouts(draw):
    count = draw(st.integers(4, 8))
    spare = count - max(3, 2 * count // 3 + 1)
    lost = st.tuples(st.sampled_from(STEPS), st.sampled_from([True, "reply"]))
    return count, draw(st.dictionaries(st.sampled_from(list(unlike_labs(count))), lost, max_size=spare))


@pytest.mark.slow
@given(dropouts())
def test_a_masked_round_equals_the_plain_one_whoever_drops_out_at_whichever_step(case):
    count, drops = case

    def fault(lab, step, number):
        return lab in drops and step in STEPS[STEPS.index(drops[lab][0]) :] and drops[lab][1]

    absent = {lab for lab, (step, _) in drops.items() if step in STEPS[:3]}
    with tempfile.TemporaryDirectory() as scratch:
        masked = Scripted(Path(scratch, "m"), unlike_labs(count), masked=True, fault=fault, patience=1).coordinate(1)
        plain = Scripted(Path(scratch, "p"), unlike_labs(count), fault=lambda lab, s, _: lab in absent and s == "round")
        assert np.array_equal(masked.current.offsets["net"], plain.coordinate(1).current.offsets["net"])
    assert masked.history.rounds[0].left_out.keys() == absent


@pytest.mark.parametrize("step", STEPS[:3])
def test_a_federation_of_three_reveals_nothing_without_one_lab_and_waits_for_it(tmp_path, step):
    def fault(lab, at, number):
        return (lab, at) == ("c", step) and len(run.waits) < 2

    run = Scripted(tmp_path, labs_named("abc"), masked=True, fault=fault, patience=1)
    with pytest.raises(FedleafError, match="Too few labs completed round 1"):
        run.coordinate()
    assert run.answered("unmask") == []
    assert run.coordinate().current.offsets["net"] == pytest.approx(2 * CHANGE, abs=1e-5)


@pytest.mark.parametrize("step", STEPS)
def test_a_server_and_labs_killed_at_any_step_lose_no_round_and_count_none_twice(tmp_path, step):
    def kill(lab, at, number):
        if (lab, at, number) == ("c", step, 2):
            raise KilledError

    with pytest.raises(KilledError):
        Scripted(tmp_path, labs_named("abc"), masked=True, fault=kill).coordinate(3)
    labs = labs_named("abc")
    state = Scripted(tmp_path, labs, masked=True).coordinate(3)
    assert [(summary.number, summary.fate) for summary in state.history.rounds] == [(n, "kept") for n in (1, 2, 3)]
    assert state.current.offsets["net"] == pytest.approx(3 * CHANGE, abs=2e-5)
    assert labs["a"].trained == ([3] if step in ("confirm", "unmask") else [2, 3])


def rewrite_in_format_1(folder):
    for path in folder.glob("*/masking.json"):
        state = json.loads(path.read_text()) | {"format": 1}
        del state["protocol"], state["crc32"]
        path.write_text(json.dumps(state))
    for path in folder.glob("sums/*"):
        state, arrays = files.load_with_arrays(masked_sum._Collected, path)
        text = state.model_copy(update={"format": 1}).model_dump_json(exclude={"protocol"})
        files.save_with_arrays(path, SimpleNamespace(model_dump_json=lambda text=text: text), arrays)


@pytest.mark.parametrize(
    ("killed_at", "fate"),
    [(("c", "round"), "kept"), (("a", "confirm"), "kept"), (("c", "confirm"), "lost"), (("c", "unmask"), "lost")],
)
def test_a_sum_left_under_the_masks_of_protocol_1_is_asked_again_or_lost_but_never_unmasked(tmp_path, killed_at, fate):
    """A fourth lab is silent in that round, so its masks would have to be taken off."""

    def unbound(array, shared, lab, peer, *purpose):
        masks.apply(array, masks.derive(shared, *purpose), add=lab < peer)

    def fault(lab, step, number):
        if number == 2 and (lab, step) == killed_at:
            raise KilledError
        return (lab, step, number) == ("d", "round", 2)

    with patch.object(masks, "apply_between", unbound), pytest.raises(KilledError):
        Scripted(tmp_path, labs_named("abcd"), masked=True, fault=fault).coordinate(3)
    rewrite_in_format_1(tmp_path)
    state = Scripted(tmp_path, labs_named("abcd"), masked=True).coordinate(3)
    fates = [summary.fate for summary in state.history.rounds]
    assert fates == ["kept", fate, "kept"]
    assert state.current.offsets["net"] == pytest.approx(fates.count("kept") * CHANGE, abs=2e-5)
    assert state.history.finished == list("abcd")


def test_a_sum_that_was_unmasked_under_protocol_1_is_used(tmp_path):
    with patch.object(rounds, "_check_and_apply", side_effect=KilledError), pytest.raises(KilledError):
        Scripted(tmp_path, labs_named("abc"), masked=True).coordinate()
    rewrite_in_format_1(tmp_path)
    state = Scripted(tmp_path, labs_named("abc"), masked=True).coordinate()
    assert state.current.offsets["net"] == pytest.approx(2 * CHANGE, abs=1e-5)


def test_a_lab_that_offers_an_unusable_key_is_left_out_and_the_others_go_on(tmp_path):
    run = Scripted(tmp_path, labs_named("abcx"), masked=True)
    masker, honest = run.labs["x"].masker, run.labs["x"].masker.open

    def open_with_zero_key(*arguments, **options):
        reply = honest(*arguments, **options)
        offer = reply.offer.model_copy(update={"mask_key": bytes(32)})
        signed = offer.model_copy(update={"signature": identity.sign(masker.key, offer.statement)})
        return reply.model_copy(update={"offer": signed})

    masker.open = open_with_zero_key
    (summary,) = run.coordinate(1).history.rounds
    assert summary.summed["tail/net"] == ["a", "b", "c"]
    assert summary.left_out == {"x": "it offered a key that is repeated or unusable"}


@pytest.mark.parametrize("step", STEPS[3:])
def test_the_unmasking_waits_for_a_lab_that_it_needs(tmp_path, step):
    def fault(lab, at, number):
        return (lab, at) == ("c", step) and not run.waits

    run = Scripted(tmp_path, labs_named("abc"), masked=True, fault=fault, patience=1)
    assert run.coordinate().current.offsets["net"] == pytest.approx(2 * CHANGE, abs=1e-5)
    assert run.waits == ["Unmasking round 1 needs c."]


@pytest.mark.parametrize("run_id", ["run", "another run with the same seed"])
def test_a_round_cannot_be_summed_again_without_one_of_its_labs(tmp_path, run_id):
    Scripted(tmp_path, labs_named("abcd"), masked=True).coordinate(1)
    (tmp_path / checkpoint.FILE_NAME).unlink()
    again = Scripted(tmp_path, labs_named("abc"), masked=True, run=run_id)
    with pytest.raises(FedleafError, match="nothing was learned"):
        again.coordinate(1)
    assert again.answered("round") == again.answered("unmask") == []


def test_counts_are_summed_only_over_whole_circles(tmp_path):
    """Each lab scores its own power of two of photos, so a total shows exactly who is in it."""
    labs = {name: ScriptedLab(name, score=lambda _, n=2**i: (n, n)) for i, name in enumerate("abcdefg")}
    offline = {("g", 1), ("b", 3)}
    run = Scripted(
        tmp_path, labs, masked=True, away=lambda *at: at in offline, fault=lambda *at: at == ("e", "round", 4)
    )
    summaries = run.coordinate(5).history.rounds
    assert [summary.validation[1] for summary in summaries] == [0b111111, 0b111111, 0b111000, 0, 0b111111]
    assert [len(summary.summed["tail/net"]) for summary in summaries] == [6, 7, 6, 6, 7]


def test_a_class_filter_is_sent_only_among_three_labs_that_have_one(tmp_path):
    for folder, naming in (("two", "ab"), ("three", "abc")):
        labs = labs_named(naming) | labs_named("x", names_classes=False)
        trained = Scripted(tmp_path / folder, labs, masked=True).coordinate().current.trained
        assert trained.any() == names.in_sketch("a", trained) == (folder == "three")


def test_a_circle_gives_no_class_filter_that_lacks_one_of_its_labs(tmp_path):
    """The filter would speak for a backbone that d does not hold. A run without that backbone would add d's classes."""
    labs = labs_named("abc", pins={"net": PIN, "more": PIN}) | labs_named("d")
    state = Scripted(tmp_path, labs, masked=True).coordinate(1)
    assert (state.history.naming, state.history.rounds[0].counted) == (["net", "more"], list("abcd"))
    assert not state.current.trained.any()


def test_labs_that_keep_failing_do_not_stall_the_others(tmp_path):
    run = Scripted(
        tmp_path, labs_named("abcde"), masked=True, fault=lambda lab, step, _: lab in "de" and step == "round"
    )
    assert [summary.summed["tail/net"] for summary in run.coordinate().history.rounds] == [["a", "b", "c"]] * 2


def test_a_circle_whose_first_sum_failed_is_dealt_again(tmp_path):
    run = Scripted(tmp_path, labs_named("abcd"), masked=True, fault=lambda lab, step, _: (lab, step) == ("d", "round"))
    run.away = lambda lab, number: lab == "d" and number > 1
    history = run.coordinate().history
    assert [summary.counted for summary in history.rounds] == [[], ["a", "b", "c"]]
    assert list(history.unfinished) == ["d"]


def test_a_lab_that_missed_the_end_gets_its_model_when_the_server_starts_again(tmp_path):
    Scripted(tmp_path, labs_named("abcd"), masked=True, away=lambda lab, number: lab == "d" and number > 1).coordinate()
    history = Scripted(tmp_path, labs_named("abcd"), masked=True, away=lambda lab, _: lab != "d").coordinate().history
    assert (history.finished, history.unfinished, len(history.rounds)) == (["a", "b", "c", "d"], {}, 2)


def test_two_labs_work_together_only_if_both_allow_it(tmp_path):
    with pytest.raises(FedleafError, match="--allow-two-labs"):
        Scripted(tmp_path, labs_named("a", min_labs=2) | labs_named("b"), masked=True).coordinate()
    shutil.rmtree(tmp_path)
    state = Scripted(tmp_path, labs_named("ab", min_labs=2), masked=True).coordinate()
    assert state.current.offsets["net"] == pytest.approx(2 * CHANGE, abs=1e-5)


def test_a_lab_whose_key_is_not_trusted_is_left_out(tmp_path):
    labs = labs_named("abc", accept=lambda keys: {lab: key for lab, key in keys.items() if lab != "x"}) | labs_named(
        "x"
    )
    summary = Scripted(tmp_path, labs, masked=True).coordinate().history.rounds[0]
    assert summary.summed["tail/net"] == ["a", "b", "c"]
    assert summary.left_out == {"x": "its key awaits `fedleaf client trust` at a, b, c"}
    assert cohort.without_distrust({"a": ["b", "c"], "b": [], "c": []}) == {"a": "it has not accepted the keys of b, c"}


def test_equal_values_never_look_alike_on_the_wire(tmp_path):
    run = Scripted(tmp_path, labs_named("abc"), masked=True)
    run.coordinate()
    sent = [wire.arrays_of(reply.content) for _, step, reply in run.replies if step == "round"]
    assert len({arrays["arrays/validation"].data for arrays in sent}) == len(sent) == 6
    assert all(np.count_nonzero(arrays["arrays/trained"].numpy()) > 16_000 for arrays in sent)


def test_a_server_cannot_switch_masking_off(tmp_path):
    run = Scripted(tmp_path, labs_named("abc"), masked=True)
    run.masked = False
    with pytest.raises(FedleafError, match="Too few labs"):
        run.coordinate()
    assert run.answered("round") == []
