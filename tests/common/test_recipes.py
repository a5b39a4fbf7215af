import pytest

from fedleaf_common.config.ensemble_spec import OWN, spec_for
from fedleaf_common.config.recipe import Recipe, built_in, load_recipe
from fedleaf_common.errors import FedleafError

MEMBER = '[[members]]\nbackbone = "resnet18.a1_in1k"\n'


def read(tmp_path, text):
    (tmp_path / "mine.toml").write_text(text)
    return load_recipe(str(tmp_path / "mine.toml"))


def test_every_built_in_recipe_survives_the_trip_to_a_lab():
    assert list(built_in()) == ["cassava", "default", "fast", "groundnut", "jasmine", "jute", "plantifydr", "tuned"]
    for recipe in map(load_recipe, built_in()):
        assert Recipe.model_validate_json(recipe.model_dump_json()) == recipe


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (
            '[[preprocess]]\nstage = "wienner"',
            r"preprocess.stage: unknown stage wienner. Did you mean wiener\? Valid here: leaf_crop,",
        ),
        ("[[preprocess]]\nwindow = 3", "a table has no stage"),
        ('[[preprocess]]\nstage = "median"\nclip = 2', "unknown key clip. Valid here: stage, window"),
        ('[[preprocess]]\nstage = "median"\nwindow = 4', "preprocess.1.median.window: a window must be an odd"),
        ('[[preprocess]]\nstage = "segment"\nfuzzifier = 1', "fuzzifier: Input should be greater than or equal to 2"),
        ('[[preprocess]]\nstage = "gamma"\n[[preprocess]]\nstage = "leaf_crop"', "must be the first stage"),
        ('[fusion]\noptimiser = "adam"', "fusion.optimiser: Input should be 'irv-wsa', 'wsa', 'ppbo'"),
        ('[head]\nkind = "svm"', "head.kind: Input should be 'anchors', 'dense' or 'issae'"),
        ('[[members]]\nbackbone = "ecnn"', "needs head.fine_tune"),
    ],
)
def test_a_mistake_is_named_with_its_file_key_and_choices(tmp_path, text, problem):
    with pytest.raises(FedleafError, match=f"mine.toml: .*{problem}"):
        read(tmp_path, MEMBER + text)


def test_choices_may_be_typed_in_any_case(tmp_path):
    typed = '[[Preprocess]]\nStage = "Adaptive Threshold"\n[Fusion]\nRule = "Fuzzy-Rank"\nOptimiser = "IRV_WSA"'
    clean = '[[preprocess]]\nstage = "adaptive_threshold"\n[fusion]\nrule = "fuzzy_rank"'
    assert read(tmp_path, MEMBER + typed) == read(tmp_path, MEMBER + clean)


def test_a_lab_carries_the_common_members_only_beside_another_recipe():
    default, jute = load_recipe("tuned"), load_recipe("jute")
    assert spec_for(jute, jute).members == ["concatenated"]
    mixed = spec_for(jute, default)
    assert mixed.members == [*default.backbones, OWN]
    assert list(mixed.backbones) == [*default.backbones, *jute.backbones[1:]], "EfficientNet is trained once"
    assert len(spec_for(jute.model_copy(update={"frozen": True}), default).backbones) == 6
    assert spec_for(Recipe(members=default.members[:1]), default).members == default.backbones[:1]
    filtered = Recipe(members=default.members, preprocess=[{"stage": "clahe"}])
    assert all(name.endswith(".own") for name in spec_for(filtered, default).own_backbones)
    assert spec_for(load_recipe("cassava"), jute).members == [*jute.backbones, OWN]


def test_tuned_is_the_default_of_earlier_releases_with_the_same_digest():
    tuned = load_recipe("tuned")
    assert tuned.digest == "7fcaa8f6be9d82cb1efe3bf546a7416e8e54c6e62b8f6bfad2becc23648ec6fd"
    assert tuned.rounds == 16


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ('joined = [{ backbone = "resnet18" }]', "joined needs solved"),
        ("solved = true\nviews = 3", "must not exceed augmentation.views"),
        ("solved = true\nmax_weights = 500_000", "trains no tail"),
        ("solved = true\nsolved_rounds = 2", "solved_rounds without solved"),
        ('solved = true\n[head]\nkind = "dense"', "a solved member needs"),
    ],
)
def test_keys_that_do_not_go_with_a_solved_member_are_named(tmp_path, keys, problem):
    with pytest.raises(FedleafError, match=problem):
        read(tmp_path, MEMBER + keys)


def test_a_solved_member_is_carried_beside_another_recipe_under_a_name_of_its_own():
    fast, jute = load_recipe("fast"), load_recipe("jute")
    assert spec_for(jute, fast).members == [f"{fast.members[0].backbone}.solved", OWN]
    assert spec_for(Recipe(members=load_recipe("default").members[:1]), load_recipe("default")).common is None
