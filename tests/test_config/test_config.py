import codecs
import json
import pickle
from pathlib import Path

import jsonschema
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from framework import Config, load_config
from framework.config.load import config_loader, load_for_any_system
from framework.config.schema import json_schema
from framework.config.yaml_io import Document, Origin, to_yaml
from framework.host.errors import InputError
from framework.host.system import os_name
from support import (
    ROOT,
    write,
)


def load(text, *overrides):
    return load_config(write("c.yaml", text), *overrides)


def faults(text, *overrides):
    with pytest.raises(InputError) as caught:
        load(text, *overrides)
    return str(caught.value).splitlines()


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n", "training:\n  # epochs: 3\ncallbacks:\n"])
def test_every_key_has_a_default(text):
    assert load(text) == Config()


def test_platform_settings_alone_are_a_config():
    config = load("training: {platform_settings: {linux: {num_workers: 4}, windows: {num_workers: 0}}}")
    assert config.training.platform_settings.here.num_workers == {"linux": 4, "windows": 0}.get(
        os_name(), "auto"
    )


def test_all_faults_are_reported_at_once_in_order():
    found = faults(
        """
        seed: 1
        seed: 2
        data: {source: cifar-10}
        model: {name: missing.py:net}
        training:
          optimiser: {name: sgd}
          epochs: 0
          platform_settings:
            windows: {start_method: fork}
        """,
        "run.threads=many",
    )
    assert found == [
        "c.yaml:2: seed is set twice, on lines 1 and 2. Keep one.",
        'c.yaml:3: data.source can\'t be "cifar-10". Did you mean cifar10?',
        "c.yaml:4: model.name names the file missing.py, which does not exist. "
        "Give its path from the working folder, or from the config's.",
        "c.yaml:6: training.optimiser is not a setting. Did you mean training.optimizer?",
        "c.yaml:7: training.epochs must be a whole number of 1 or more, not 0.",
        "c.yaml:9: training.platform_settings.windows.start_method can't be fork: Windows has no fork. "
        "Use spawn, or remove the line.",
        'argument run.threads=many: run.threads must be auto or a whole number of 1 or more, not "many".',
    ]


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("epochs: 3", "Did you mean training.epochs?"),
        ("training: {lr: 0.1}", "Did you mean training.optimizer.lr?"),
        ("training: {label_smoothing: 0.1}", "Did you mean task.args.label_smoothing?"),
        ("training: {optimizer: {betas: [0.9, 0.99]}}", "Arguments go under training.optimizer.args."),
        ("training: {optimizer: {lr: '0,1'}}", "decimal point"),
        ("training: {optimizer: {lr: .nan}}", "a number of 0 or more"),
        ("training: {epochs: true}", "whole number"),
        ("training: {epochs: 2.5}", "whole number"),
        ("training: {epochs: null}", "set training.max_steps"),
        ("training: {max_steps: None}", "Write null"),
        ("training: {precision: bf-16}", "Did you mean bf16?"),
        ("training: {monitor: test/accuracy}", "only at the end"),
        ("training: {schedule: {warmup_steps: 5, warmup_epochs: 1}}", "Set one of them to null"),
        ("training: {schedule: {name: cosine, milestones: [1]}}", "no effect"),
        ("training.epochs: 3", "on a line of its own"),
        ("training: {epochs:3}", "a colon and a space"),
        ("model: resnet18", "Set model.name to resnet18."),
        ("model: {name: mlp, args: {hiden: [3]}}", "Did you mean model.args.hidden?"),
        ("model: {name: convnet, args: {widths: []}}", "at least one"),
        ("task: {args: {label_smoothing: 2}}", "from 0 to below 1"),
        ("data: {val_fraction: 10%}", "as a fraction"),
        ("data: {args: {size: 3}}", "there are none here"),
        ("data: {source: 'json:loads', augment: {flip: true}}", "built-in sources only"),
        ("data: {source: 'no_such_package.x:y'}", "Install it"),
        ("data: {mirrors: [ftp://x]}", "https://"),
        ("callbacks: [{args: {}}]", "callbacks.0.name is missing"),
        ("callbacks: {name: x}", "must be a list"),
        ("format: 2", "Upgrade Crosstrain"),
        ("- seed", "must hold settings"),
        ("seed: !!python/object/apply:int [1]", "plain values"),
        ("seed: [1", "not valid YAML"),
        ("seed: \x07", "control character"),
        ("seed: &a [*a]", "alias"),
        ("seed: " + "[" * 3000, "nested"),
        ("extends: [a, b]", "one file"),
        ("extends: c.yaml", "circle"),
        ("data: {cache: decoded}", "data.cache works on the image files of a built-in source"),
        ("data: {image_size: 100000}", "of up to 8192 pixels"),
        ("data: {image_size: 224x224}", "or [height, width]"),
        ("data: {source: 'json:loads', image_size: 8}", "built-in sources only"),
        ("data: {augment: {crop_scale: [1, 0.5]}}", "must be [least, most]"),
        ("data: {augment: {crop_scale: [50, 100]}}", "shares of the area"),
        ("data: {augment: {transforms: [{name: 'missing.py:blur'}]}}", "transforms.0.name names the file"),
        ("data: {normalize: {mean: [120], std: [0.2]}}", "Divide them by 255"),
        ("data: {source: MNIST}", "torchvision/NAME"),
        ("model: {name: net.py}", "Write net.py:callable"),
        ("data: {augment: false}", "shift: 0, flip: false}"),
        ("training: {early_stopping: true}", "Write {} to turn it on"),
        ("training: {optimizer: {lr: 1, args: {lr: 2}}}", "Keep one"),
        ("data: {mirrors: ['http://me:secret@127.0.0.1/']}", "~/.netrc"),
        ("extends: quikstart", "Did you mean quickstart?"),
    ],
    ids=lambda value: repr(value[:40]),
)
def test_a_fault_has_its_line_and_cure(text, hint):
    assert any(fault.startswith("c.yaml:1: ") and hint in fault for fault in faults(text))


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("seed:\xa00\n\n# data\ndata:\n  root: x", "the no-break space on line 1"),
        ("data:\n  source:\xa0digits", "the no-break space"),
        ("data:\n  source\uff1adigits", "the full-width colon"),
        ("data:\n\u3000source: digits", "the full-width space"),
        ("```yaml\nseed: 1\n```", "Remove the ``` on line 1"),
    ],
)
def test_what_pasting_leaves_is_named(text, hint):
    assert hint in faults(text)[0]


def test_an_alias_bomb_is_refused():
    lines = ["a0: &a0 [x]", *(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(12))]
    assert "100,000 values" in faults("\n".join(lines))[0]


def test_scalars_follow_yaml_1_2():
    config = load(
        """
        seed: 010
        training: {optimizer: {lr: 1e-3, args: {eps: 1e-8, list: [5E2], quoted: '1e-3', land: no, at: 1:30}}}
        run: {deterministic: yes, dir: 007}
        """
    )
    assert config.seed == 10
    assert config.training.optimizer.lr == 0.001
    expected = {"eps": 1e-8, "list": [500.0], "quoted": "1e-3", "land": "no", "at": "1:30"}
    assert config.training.optimizer.args == expected
    assert config.run.deterministic
    assert config.run.dir == "007"


def test_tabs_as_indentation_name_every_line():
    assert faults("training:\n\tepochs: 3\n\tbatch_size: 4\n") == [
        "c.yaml:2: is indented with a tab. Use spaces.",
        "c.yaml:3: is indented with a tab. Use spaces.",
    ]


def test_tabs_elsewhere_are_white_space():
    path = Path("c.yaml")
    path.write_bytes(b"seed:\t3\t# three\n\t\n\t# note\ntraining:\t\n  epochs: 4\t\n")
    assert load_config(path).seed == 3
    assert load_config(path).training.epochs == 4


@pytest.mark.parametrize("path", [r"C:\train\new", r"C:\Users\me", r"data\new", "D:\\data\\", r"\\nas\train"])
@pytest.mark.parametrize("key", ["data: \n  root", "model:\n  args:\n    weights_file"])
def test_a_windows_path_in_double_quotes_shows_the_right_quoting(key, path):
    found = faults(f'{key}: "{path}"\nsede: 1')
    assert found[0].endswith(f"Write '{path}'")
    assert "sede" in found[-1]


@pytest.mark.parametrize("written", [r"C:\train\new", r"'C:\train\new'", r'"C:\\train\\new"'])
def test_a_windows_path_written_rightly_is_kept(written):
    config = load(f"training:\n  platform_settings:\n    windows:\n      data_root: {written}")
    assert config.training.platform_settings.windows.data_root == r"C:\train\new"


def test_a_path_under_any_key_is_known_by_being_there():
    Path("data/train").mkdir(parents=True)
    assert faults(r'model: {args: {images: "data\train"}}')[0].endswith(r"Write 'data\train'")


def test_an_escape_that_is_meant_is_kept():
    assert load(r'model: {args: {separator: "\t"}}').model.args == {"separator": "\t"}


@pytest.mark.skipif(os_name() == "windows", reason="drives exist on Windows")
def test_a_drive_is_refused_where_there_are_none():
    assert "windows.data_root" in faults(r"data: {root: 'C:\data'}")[0]


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "gbk"]
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_chinese_comment_in_any_encoding(encoding, line_end):
    Path("c.yaml").write_bytes(f"# 训练设置{line_end}seed: 7  # 种子{line_end}".encode(encoding))
    assert load_config("c.yaml") == Config(seed=7)


def test_an_unknown_encoding_is_named_where_it_matters():
    text = "seed: 7\ndata: {root: 数据}"
    Path("c.yaml").write_bytes(codecs.BOM_UTF16_BE + text.encode("utf-16-be"))
    assert load_config("c.yaml").data.root == "数据"
    Path("c.yaml").write_bytes(text.encode("gbk"))
    with pytest.raises(InputError, match=r"c.yaml:2: .*GBK.*Save the file as UTF-8"):
        load_config("c.yaml")


def test_anchors_and_merge_keys():
    systems = load(
        """
        training:
          platform_settings:
            linux: &usual {num_workers: 4, pin_memory: true}
            windows: {num_workers: 1, <<: *usual}
        """
    ).training.platform_settings
    assert systems.windows.num_workers == 1
    assert systems.windows.pin_memory


def test_a_file_extends_another_and_overrides_come_last():
    write("shared/grandparent.yaml", "seed: 1\ntraining: {epochs: 1, batch_size: 1, early_stopping: {}}")
    write("shared/parent.yaml", "extends: grandparent.yaml\ntraining: {epochs: 2}\nrun: {threads: 2}")
    config = load("extends: shared/parent.yaml\nrun:\ntraining: {early_stopping: null}", "seed=4")
    assert config.seed == 4
    assert config.training.epochs == 2
    assert config.training.batch_size == 1
    assert config.run.threads == 2
    assert config.training.early_stopping is None


def test_a_fault_in_an_extended_file_names_that_file():
    write("base.yaml", "\n\ntraining:\n  epochs: -1")
    assert faults("extends: base.yaml\ntraining: {batch_size: 3}")[0].startswith(
        "base.yaml:2: training.epochs"
    )


def test_args_are_not_inherited_by_another_name():
    base = "model: {name: convnet, args: {widths: [8]}}"
    assert load(base, "model.args.hidden=[4]", "model.name=mlp").model.args == {"hidden": [4]}
    assert load(base, "model.name=convnet").model.args == {"widths": [8]}
    assert load(base, "model.args={}").model.args == {}


def test_the_recipes_augmentation_and_momentum_go_with_their_names():
    config = load_config("config", "data.source=digits", "training.optimizer.name=adamw")
    assert config.data.augment.flip is None
    assert config.training.optimizer.momentum is None
    for names in [], ["training.optimizer.name=sgd"]:
        config = load_config("config", "training.optimizer.momentum=0.9", *names)
        assert config.training.optimizer.momentum == 0.9


def test_a_file_may_extend_the_shipped_one_of_its_own_name():
    own = load_config(write("quickstart.yaml", "extends: quickstart\nseed: 5"))
    assert own.seed == 5
    assert own.data.source == "digits"


def test_an_override_reaches_into_a_list_that_another_one_gave():
    config = load("", "callbacks=[{name: 'json:dumps', args: {a: 1}}]", "callbacks.0.args.a=2")
    assert config.callbacks[0].args == {"a": 2}


def test_overrides():
    config = load(
        "callbacks: [{name: 'json:dumps', args: {a: 1}}]",
        "training.optimizer.lr=3e-4",
        "training.optimizer.args={betas: [0.9, 0.99]}",
        "callbacks.0.args.b=null",
        "model.weights=out #1: a=b",
        "data.root=1.10",
    )
    assert config.training.optimizer.lr == 0.0003
    assert config.training.optimizer.args == {"betas": [0.9, 0.99]}
    assert config.callbacks[0].args == {"a": 1, "b": None}
    assert config.model.weights == "out #1: a=b"
    assert config.data.root == "1.10"


@pytest.mark.parametrize(
    "override", ["seed", "=1", "a..b=1", "trainng.epochs=1", "seed=[1", "seed.x=1", "extends=config"]
)
def test_a_wrong_override_is_named(override):
    assert faults("", override)[0].startswith(f"argument {override}: ")


def test_a_callable_is_found_beside_the_config_and_not_run():
    write("exp/nets.py", "raise SystemExit\ndef small(): ...")
    assert load_config(write("exp/c.yaml", "model: {name: nets.py:small}")).model.name == "exp/nets.py:small"
    assert "Did you mean small?" in faults("model: {name: exp/nets.py:smal}")[0]


def test_of_two_files_of_one_name_the_choice_is_never_silent(caplog):
    config = write("exp/c.yaml", "model: {name: nets.py:small}")
    write("exp/nets.py", "def small(): ...")
    write("nets.py", "print(small)")
    assert load_config(config.absolute()).model.name == "exp/nets.py:small"
    assert caplog.text == ""
    write("nets.py", "def small(): ...")
    assert load_config(config).model.name == "nets.py:small"
    assert f"write {Path('exp/nets.py')}" in caplog.text


@pytest.mark.parametrize("source", ["folder", "table", "torchvision/Food101"])
def test_a_source_that_may_have_image_files_takes_a_cache(source):
    assert load("data: {cache: decoded}", f"data.source={source}").data.cache == "decoded"


def test_a_folder_that_windows_refuses_loads_only_for_any_system():
    file = str(write("c.yaml", "run: {dir: ' '}"))
    assert load_for_any_system(file)[0].run.dir == " "
    with pytest.raises(InputError, match=r"run\.dir is empty"):
        load_config(file)


def test_a_loader_for_many_overrides_repeats_the_files_mistakes():
    load_with = config_loader(str(write("c.yaml", "seed: 1\nseed: 2")))
    with pytest.raises(InputError, match=r"c\.yaml:2: seed is set twice"):
        load_with(["training.epochs=1"])


def test_configs_share_no_default():
    Config().data.augment.crop_scale.append(2)
    assert Config().data.augment.crop_scale == [0.35, 1.0]


def test_a_config_survives_pickling():
    config = load("seed: 3")
    assert pickle.loads(pickle.dumps(config)) == config


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_shipped_configs_load_by_name_and_fit_the_schema(path):
    assert load_config(path.stem) == load_config(path)
    jsonschema.validate(yaml.safe_load(path.read_bytes()), json_schema())


def test_a_section_knows_whether_it_names_a_callable():
    config = Config(data={"source": "own.py:load"}, model={"name": "timm/resnet18"})
    assert config.data.is_callable
    assert not config.model.is_callable
    assert not config.training.optimizer.is_callable


def test_the_schema_refuses_what_the_reader_refuses():
    for wrong in {"epoch": 1}, {"epochs": 0}, {"platform_settings": {"windows": {"start_method": "fork"}}}:
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate({"training": wrong}, json_schema())


def test_every_setting_is_marked_and_documented():
    pages = "config", "data", "training"
    manual = "".join((ROOT / "docs" / f"{page}.md").read_text("utf-8") for page in pages)
    schema = json_schema()
    for section in schema, *schema["$defs"].values():
        for name, setting in section["properties"].items():
            if "$ref" not in setting and name != "extends":
                assert setting["x-setting"] in ("experiment", "platform")
                assert f"{name}`" in manual


plain_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.sampled_from(["1e-3", "no", "010", "0o7", "null", "<<", "C:\\new", "数据", "a\tb", "=", ""])
    | st.text("ab 1.e-:#'\"[{\n", max_size=6),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text("ab1<", max_size=2), inner, max_size=3)
    ),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(plain_values)
def test_what_is_written_reads_back_the_same(value):
    found = []
    read = Document(to_yaml({"value": value}), Origin(), found).data
    assert json.dumps(read) == json.dumps({"value": value})
    assert found == []
