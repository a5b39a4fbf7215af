import pytest

from fedleaf_common.config.recipe import built_in, load_recipe
from fedleaf_common.config.settings import load_settings
from fedleaf_common.errors import FedleafError
from fedleaf_common.storage import files


@pytest.fixture
def toml(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "settings.toml").write_text(text, encoding=encoding)
        return tmp_path / "settings.toml"

    return write


def test_options_win_and_paths_are_relative_to_the_file(toml, tmp_path):
    settings = load_settings(toml('rounds = 3\nseed = 4\nweights = "w"\nrecipe = "r.toml"'), rounds=5, seed=None)
    assert (settings.rounds, settings.seed) == (5, 4)
    assert (settings.weights, settings.recipe) == (tmp_path / "w", str(tmp_path / "r.toml"))


def test_a_file_saved_on_windows_with_other_spellings_reads_the_same(toml):
    clean = load_settings(toml("rounds = 3\nlabs_per_site = 2\ndevice = 'cpu'"))
    assert load_settings(toml('\r\nRounds = "3"\r\n\r\nLabs-Per-Site = 2\r\nDevice = "CPU"', "utf-8-sig")) == clean


def test_a_strategy_reads_the_same_from_a_file_and_from_options(toml):
    typed = load_settings(None, strategy="FedAdam", strategy_options=["Beta-1=0.5"])
    assert (typed.strategy, typed.strategy_options) == ("fedadam", {"beta_1": 0.5})
    assert load_settings(toml("strategy = 'fed-adam'\n[strategy_options]\nbeta_1 = 0.5")) == typed
    with pytest.raises(FedleafError, match="KEY=VALUE"):
        load_settings(None, strategy="fedadam", strategy_options=["0.5"])


@pytest.mark.parametrize("old", ["fedavg", "fedprox"])
def test_a_baseline_with_local_heads_has_two_names(toml, old):
    assert load_settings(toml(f"method = '{old}'")).method == f"{old}-local-heads"
    assert load_settings(None, method=old) == load_settings(None, method=f"{old}-local-heads")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("round = 3", "unknown key round. Did you mean rounds"),
        ("rounds = 0", "rounds: Input should be greater than or equal to 1"),
        ("rounds = 3\nRounds = 4", "given twice"),
        ("rounds: 3", "not valid TOML.*line 1"),
        ("cache_gb = inf", "cache_gb: Input should be a finite number"),
        pytest.param(f"seed = {'9' * 5000}", "over 4300 digits", id="long decimal"),
        pytest.param(f"seed = 0x{'f' * 5000}", "over 4300 digits", id="long hexadecimal"),
        pytest.param(f"crops = {'[' * 5000}{']' * 5000}", "nested too deeply", id="deep list"),
    ],
)
def test_bad_settings_are_named(toml, text, message):
    with pytest.raises(FedleafError, match=message):
        load_settings(toml(text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[[members]]\nbackbone = "a"\nsise = 64', "unknown key sise. Did you mean size"),
        ('[[members]]\nbackbone = "a"\n[[members]]\nbackbone = "a"', "only once"),
        ('[[members]]\nbackbone = "hf-hub:someone/thing"', r"members\.1\.backbone"),
        ('[[members]]\nbackbone = "a"\n[training]\nmin_steps = 99', "must not exceed"),
    ],
)
def test_bad_recipes_are_named(toml, text, message):
    with pytest.raises(FedleafError, match=message):
        load_recipe(str(toml(text)))


def test_a_cache_larger_than_any_disk_can_be_counted_in_bytes(toml):
    assert int(load_settings(toml("cache_gb = 1e308")).cache_gb * 1e9) == 10**18


def test_a_built_in_recipe_is_found_by_name_in_any_case():
    assert load_recipe("DEFAULT") == load_recipe(str(built_in()["default"]))


@pytest.mark.parametrize(
    ("text", "message"), [('{"format": 2}', "newer fedleaf"), ('{"form', "damaged"), ("[]", "damaged")]
)
def test_stored_files_of_another_format_are_refused(toml, text, message):
    with pytest.raises(FedleafError, match=message):
        files.load(files.Stored, toml(text))
