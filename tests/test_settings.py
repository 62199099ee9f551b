import pytest

from modules.core.settings import Settings
from modules.errors import InputError
from modules.presets import load_preset, request_settings
from modules.storage.content import Content
from tests.cards import context_of, load_character


@pytest.fixture
def content(tmp_path):
    return Content(tmp_path)


def put(content, name, data):
    path = content.data_dir / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else data.encode())


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"temperature": 9}, "temperature should be less than or equal to 5, not 9."),
        ({"top_p": -0.1}, "top_p should be greater than or equal to 0, not -0.1."),
        ({"temperature": float("nan")}, "temperature should be a finite number, not nan."),
        ({"temprature": 1}, "temprature is not a setting. Did you mean temperature?"),
        ({"penalty_alpha": 0.6}, "penalty_alpha is not supported: it can only be 0, not 0.6."),
    ],
)
def test_a_bad_setting_gets_one_clear_message(values, message):
    with pytest.raises(InputError) as caught:
        Settings.parse(values)
    assert str(caught.value) == message


def test_neutral_values_integers_and_none_pass():
    assert Settings.parse({"penalty_alpha": "0.0", "guidance_scale": 1, "temperature": 1, "top_k": None}) == Settings()


def test_request_beats_preset_beats_default(content, caplog):
    put(content, "presets/Mine.yaml", "temperature: 0.3\nmin_p: 5e-2\nzzz: 1")
    settings = request_settings({"preset": "Mine", "temperature": 0, "yyy": 2}, content)
    assert settings == Settings(temperature=0, min_p=0.05)
    assert "zzz" in caplog.text
    assert "yyy" in caplog.text


def test_a_preset_as_people_save_it_reads_the_same(content):
    put(content, "presets/Mine.YML", '\ufeff\r\nTemperature : "0.3"\r\n\r\nTOP_K: 40.0\r\ndo_sample: "True"\r\n')
    assert load_preset("mine", content) == {"temperature": 0.3, "top_k": 40, "do_sample": True}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("temperature: 1+1", "temperature should be a valid number"),
        ("temperature: 0,7", "temperature should be a valid number"),
        ("temperature: !!python/object/apply:float ['1']", "mistake on line 1"),
        ("top_k: 1\n top_p: [", "mistake on line 2"),
        ("- a list", "key: value"),
        ("# é".encode("cp1252"), "not UTF-8"),
    ],
)
def test_a_broken_preset_is_named_and_nothing_is_evaluated(content, data, cause):
    put(content, "presets/Mine.yaml", data)
    with pytest.raises(InputError, match=f"Mine.yaml.*{cause}"):
        load_preset("Mine", content)


def test_a_name_cannot_leave_its_folder(content):
    put(content, "marker.yaml", "temperature: 0.3")
    put(content, "presets/Mine.yaml", "")
    for name in ("../marker", str(content.data_dir / "marker")):
        with pytest.raises(InputError, match="no preset named"):
            load_preset(name, content)


def test_shipped_content_loads_and_the_users_own_replaces_it(content, caplog):
    assert all(load_preset(name, content) for name in content.listing("preset"))
    assert all(context_of(load_character(name, content)) for name in content.listing("character"))
    assert not caplog.text
    put(content, "presets/balanced.yaml", "top_k: 3")
    assert load_preset("Balanced", content) == {"top_k": 3}


@pytest.mark.parametrize(
    ("file", "data"),
    [
        ("x.yaml", "name: No\ngreeting: Hi {{User}}, I am <BOT>\ncontext: |\n  One\n  Two\nyour_name: 007\n"),
        (
            "x.yml",
            "\ufeffName: No\r\n\r\nGreeting: Hi <user>, I am {{char}}\r\nContext: |\r\n"
            "  One\r\n  Two\r\nYour_Name: 007",
        ),
        (
            "No.json",
            '\ufeff{"greeting": "Hi {{user}}, I am {{char}}", "context": "One\\r\\nTwo", '
            '"your_name": "007", "name": null}',
        ),
    ],
)
def test_a_character_as_people_save_it_reads_the_same(content, file, data):
    put(content, f"characters/{file}", data)
    character = load_character(file.partition(".")[0], content)
    assert (character.name, character.greeting, context_of(character)) == ("No", "Hi 007, I am No", "One\nTwo")


@pytest.mark.parametrize(
    ("data", "cause"), [("name: x\nhello: Hi", "is not a character"), ("greeting: [waves]", "in quotes")]
)
def test_a_character_is_never_read_as_blank(content, data, cause):
    put(content, "characters/x.yaml", data)
    with pytest.raises(InputError, match=cause):
        load_character("x", content)
