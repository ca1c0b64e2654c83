"""Config files, overrides and sweeps, up to the configs of their runs."""

import subprocess
import sys
from collections import Counter
from itertools import permutations, product

import pytest

from svcil_jax.cli.arguments import parse_arguments
from svcil_jax.errors import InputError
from svcil_jax.experiment import config_files
from svcil_jax.experiment.planning import plan_runs
from svcil_jax.experiment.resolvers import get_effective_settings

PLAIN_YAML = "# café\nseed: 10\ntrain:\n  learning_rate: 0.001\n  milestones: [0.5]\n"


def plan_command(*arguments, config="digits"):
    overrides = parse_arguments(["--config", "x", *arguments]).overrides
    return plan_runs([config_files.read_config(str(config))], overrides)


@pytest.mark.parametrize(
    "content",
    [
        PLAIN_YAML.replace("0.001", "1e-3").encode(),
        PLAIN_YAML.replace("\n", "\r\n").encode(),
        PLAIN_YAML.encode("utf-8-sig"),
        PLAIN_YAML.encode("utf-16"),
        PLAIN_YAML.replace("seed: 10", "seed: 010").encode(),
        (PLAIN_YAML + "loss:\n  # kd: 1\n").encode(),
        b"seed: '10'\ntrain.learning_rate: .001\ntrain.milestones:\n- 0.5\n",
    ],
)
def test_read_config_accepts_encodings_and_notations(tmp_path, content):
    (tmp_path / "c.yaml").write_bytes(content)
    config = plan_command(config=tmp_path / "c.yaml")[""]
    assert (config.seed, config.train.learning_rate, config.train.milestones) == (10, 0.001, (0.5,))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"train:\n  epoch: 3\n", "Did you mean train.epochs"),
        (b"epochs: 3\n", "Did you mean train.epochs"),
        (b"data: cifar100\n", "data is a section .* such as data.name"),
        (b"sead:\n", "Did you mean seed"),
        (b"seed:\n", "seed is None"),
        (b"train:\n  epochs: 3\ntrain:\n  momentum: 0\n", "train is given twice"),
        (b"train:\n\tepochs: 3\n", "line 2"),
        (b"# caf\xe9\nseed: 1\n", "UTF-8"),
        (b"", "must hold keys"),
        (b"method: finetune\nloss:\n  kd: 1\n", "loss.kd has no effect"),
        (b"sweep: [seed]\n", "list of such blocks"),
        (b"sweep:\n- seed: 3\n", "must be a list"),
        (b"sweep:\n  seed: 3\n", "must be a list"),
    ],
)
def test_plan_refuses_invalid_file(tmp_path, content, message):
    (tmp_path / "c.yaml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        plan_command(config=tmp_path / "c.yaml")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--memory.sise 3", "Did you mean memory.size"),
        ("--sweep.sed [1]", "Did you mean seed"),
        ("--train.epochs 0", "train.epochs is '0', but should be greater than 0"),
        ("--train.epochs true", "valid integer"),
        ("--loss.kd nan", "finite"),
        ("--method iCaRL", "Did you mean icarl"),
        ("--method lwf --loss.svdl 1", "because method is lwf"),
        ("--method joint --memory.size 9", "because method is joint"),
        ("--method fecam --train.later_learning_rate 1", "because method is fecam"),
        ("--method fecam --train.later_epochs 1", "because method is fecam"),
        ("--method pass --train.optimizer adamw", "because method is pass"),
        ("--train.optimizer adam --train.momentum 0.5", "because train.optimizer is adam"),
        ("--backbone.name a/b --backbone.mirror true", "because backbone.name is a/b"),
        ("--loss.classes new", "because method is svcil"),
        ("--loss.feature_reduction sum", "because method is svcil"),
        ("--method svcil_paper --loss.svdl 0 --loss.feature_reduction sum", "loss.svdl is 0"),
        ("--method svcil_paper --loss.alpha 1 --loss.feature_reduction sum", "loss.alpha is 1"),
        ("--method svcil_paper --memory.store features --loss.classes all", "store is features"),
        ("--method svcil_paper --memory.store features --forget.steps 1", "store is features"),
        ("--method pass --backbone.name a/b", "trains its backbone"),
        ("--train.decay cosine --train.milestones [0.5]", "because train.decay is cosine"),
        ("--method finetune --svm.C 1", "svm.C has no effect, because method is finetune"),
        ("--memory.rule random --memory.pool 2", "because memory.rule is random"),
        ("--memory.size null --memory.rule random", "because memory.size is None"),
        ("--loss.kd 0 --loss.temperature 3", "because loss.kd is 0"),
        ("--memory.size 9 --memory.bytes 9", "because memory.bytes is 9"),
        ("--protocol.increment [1, 2]", "Put a list in quotes"),
        ("--learn.steps 3", "learn.steps has no effect, because kind is classifier"),
        ("--kind generator", "because kind is generator"),
        ("--kind [generator]", "kind must be classifier or generator"),
    ],
)
def test_plan_refuses_invalid_classifier_override(arguments, message):
    with pytest.raises(InputError, match=message):
        plan_command(*arguments.split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--memory.size 3", "because kind is generator"),
        ("--method svcil", "'aligned', 'finetune' or 'ewc'"),
        ("--schedule published", "because method is aligned"),
        ("--method finetune --learn.ewc 1", "because method is finetune"),
        ("--method ewc --align.weight 1", "because method is ewc"),
        ("--forget.surrogate none --forget.steps 9", "because forget.surrogate is none"),
        ("--protocol.equal_compute true", "because forget.surrogate is noise"),
        ("--vae.hidden []", "at least 1 item"),
        ("--forget.surogate none", "Did you mean forget.surrogate"),
    ],
)
def test_plan_refuses_invalid_generator_override(arguments, message):
    with pytest.raises(InputError, match=message):
        plan_command(*arguments.split(), config="digits_generative")


@pytest.mark.parametrize(("dataset", "new_classes"), [("mnist", (1, 2)), ("fashion_mnist", (0, 1))])
def test_paper_config_matches_published_table_and_schedule(dataset, new_classes):
    configs = plan_command("--schedule", "published", config=f"{dataset}/paper").values()
    actual = [
        (c.protocol.forget, c.protocol.learn, c.method, c.forget.surrogate)
        for c in configs
        if not get_effective_settings(c).get("protocol.equal_compute")
    ]
    expected = product((8, 9), new_classes, ("ewc", "finetune"), ("new_class", "noise", "none"))
    assert sorted(actual) == list(expected)
    assert len(configs) == 4 * (6 + 2)
    for c in configs:
        assert (c.pretrain.steps, c.forget.steps, c.learn.steps) == (100_000, 10_000, 10_000)
        assert (c.train.batch_size, c.train.learning_rate, c.train.anneal) == (256, 1e-4, False)
        assert (c.forget.replay, c.forget.ewc, c.learn.ewc) == (1, 100, 100)
        assert c.fisher.samples == 50_000
        assert (c.judge.samples, c.sample.temperature) == (10_000, 1)


def test_pairs_config_covers_all_90_pairs():
    configs = plan_command(config="fashion_mnist/pairs").values()
    pairs = Counter((c.protocol.forget, c.protocol.learn) for c in configs)
    assert pairs == dict.fromkeys(permutations(range(10), 2), 4)


def test_plan_prefers_override_to_file_to_method_default():
    config = plan_command("--train.epochs=3", "--svm.refit", "false", "--data.root", "007")[""]
    assert (config.train.epochs, config.train.batch_size, config.data.root) == (3, 32, "007")
    assert config.loss.balance
    assert not config.svm.refit
    paper = plan_command("--method", "svcil_paper")[""]
    assert (paper.loss.balance, paper.svm.refit, paper.memory.rule) == (False, False, "boundary")


@pytest.mark.parametrize(
    ("file", "overrides", "expected"),
    [
        ({}, {"train.optimizer": "adam"}, (1e-3, 5e-4)),
        ({}, {"train.optimizer": "adamw"}, (1e-3, 0.05)),
        ({}, {"train.optimizer": "adamw", "train.learning_rate": 0.01}, (0.01, 0.05)),
        ({"train.learning_rate": 0.05}, {"train.optimizer": "adamw"}, (1e-3, 0.05)),
        ({"train.learning_rate": 0.05}, {"train.optimizer": "sgd"}, (0.05, 5e-4)),
        ({"train.optimizer": "adamw"}, {"method": "pass"}, (0.1, 5e-4)),
    ],
)
def test_learning_rate_and_weight_decay_follow_optimizer(file, overrides, expected):
    train = plan_runs([{"backbone.name": "resnet10"} | file], overrides)[""].train
    assert (train.learning_rate, train.weight_decay) == expected


OPTIMIZER_BLOCKS = [
    {"train.optimizer": ["sgd"], "train.learning_rate": [0.3]},
    {"train.optimizer": ["adam"], "train.learning_rate": [0.002]},
]


@pytest.mark.parametrize(
    ("file", "overrides", "expected"),
    [
        ({}, {"sweep.train.optimizer": ["sgd", "adam"]}, {("sgd", 0.05), ("adam", 1e-3)}),
        (
            {"sweep": [{"train.optimizer": ["adam"]}, {"seed": [1]}]},
            {},
            {("adam", 1e-3), ("sgd", 0.05)},
        ),
        ({"sweep.train.learning_rate": [0.2, 0.3]}, {"train.optimizer": "adam"}, {("adam", 1e-3)}),
        ({"sweep": OPTIMIZER_BLOCKS}, {}, {("sgd", 0.3), ("adam", 0.002)}),
        ({"sweep": OPTIMIZER_BLOCKS}, {"train.optimizer": "adam"}, {("adam", 0.002)}),
        ({"sweep": OPTIMIZER_BLOCKS}, {"train.optimizer": "adamw"}, {("adamw", 1e-3)}),
        ({"train.optimizer": "adam"}, {"sweep.train.learning_rate": [0.05]}, {("adam", 0.05)}),
        ({"train.optimizer": "adam"}, {"train.optimizer": "sgd"}, {("sgd", 0.05)}),
    ],
)
def test_learning_rate_stays_with_its_optimizer_in_sweep(file, overrides, expected):
    base = {"backbone.name": "resnet10", "train.learning_rate": 0.05}
    runs = plan_runs([base, file], overrides).values()
    assert {(run.train.optimizer, run.train.learning_rate) for run in runs} == expected


def test_override_disables_keys_of_file():
    assert "memory.size" not in get_effective_settings(plan_command("--method", "finetune")[""])
    assert "memory.size" not in get_effective_settings(plan_command("--memory.bytes", "90000")[""])


def test_memory_size_override_replaces_memory_bytes_of_file():
    assert plan_runs([{"memory.bytes": 5}], {"memory.size": 7})[""].memory.bytes is None


def test_sweep_plans_each_distinct_combination_once():
    file = {"sweep.method": ["svcil", "finetune"], "sweep.loss.kd": ["0.5", "1"]}
    names = ["method=svcil,loss.kd=0.5", "method=svcil,loss.kd=1.0", "method=finetune"]
    assert list(plan_runs([file], {})) == names
    assert list(plan_runs([file], {"method": "svcil"})) == ["loss.kd=0.5", "loss.kd=1.0"]


def test_sweep_blocks_are_concatenated_and_filtered_by_override():
    blocks = [
        {"method": ["icarl", "lwf"], "seed": ["0", "1"]},
        {"method": ["ewc"], "ewc": {"weight": ["5"]}},
    ]
    names = [f"method={method},seed={seed}" for method in ("icarl", "lwf") for seed in (0, 1)]
    assert list(plan_runs([{"sweep": blocks}], {})) == [*names, "method=ewc,seed=0,ewc.weight=5.0"]
    assert list(plan_runs([{"sweep": blocks}], {"method": "ewc"})) == ["ewc.weight=5.0"]
    assert len(plan_runs([{"sweep": blocks}], {"sweep.seed": ["7", "8", "9"]})) == 9


def test_later_file_overrides_and_disables_keys_of_earlier_file():
    files = [{"seed": 1, "memory.size": 9}, {"seed": 2, "method": "lwf"}]
    (config,) = plan_runs(files, {}).values()
    assert config.seed == 2
    assert "memory.size" not in get_effective_settings(config)
    with pytest.raises(InputError, match="size has no effect"):
        plan_runs([{"method": "lwf"}, {"memory.size": 9}], {})


@pytest.mark.parametrize(
    ("protocol", "sweep", "run_count"),
    [
        ("small", "compare/methods", 20 + 7 * 3),
        ("small", "compare/tune", 8 * 3),
        ("pretrained", "compare/frozen", 6),
        ("fewshot_pretrained", "compare/frozen", 6),
        ("small", "cifar100/forget", 3),
        ("t10", "ablate/attention", 8),
        ("t10", "ablate/retention", 5),
        ("t10", "ablate/losses", 6),
        ("t10", "ablate/alpha", 5),
        ("medium", "ablate/readings", 8),
        ("t10", "ablate/lambdas", 9),
    ],
)
def test_shipped_sweep_has_expected_run_count(protocol, sweep, run_count):
    files = [config_files.read_config(name) for name in (f"cifar100/{protocol}", sweep)]
    assert len(plan_runs(files, {})) == run_count


def test_run_name_escapes_path_separator():
    assert list(plan_runs([{"sweep.data.root": ["../a"]}], {})) == ["data.root=..%2Fa"]


def test_read_config_suggests_closest_shipped_name():
    with pytest.raises(InputError, match="Did you mean cifar100/t10"):
        config_files.read_config("cifar10/t10")


def test_help_lists_keys_without_importing_jax():
    command = [sys.executable, "-X", "importtime", "-m", "svcil_jax.main", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--memory.size" in process.stdout
    assert not {"jax", "numpy"} & {line.split()[-1] for line in process.stderr.splitlines()}
