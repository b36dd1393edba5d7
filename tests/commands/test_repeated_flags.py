"""A flag that is given twice is used twice, or refused."""

from typing import Annotated

import pytest
import tyro
from tyro.conf import UseAppendAction

from capsie_hub import cli
from capsie_train import cli as train_cli


@pytest.mark.parametrize(
    ("main", "line", "message"),
    [
        (cli.main, "embed a --out a.npz --out b.npz", "--out b.npz would replace the earlier --out a.npz"),
        (cli.main, "embed a --out a.npz --batch_size=2 --batch-size 3", "the earlier --batch_size 2"),
        (cli.main, "probe fit a --out b --overwrite --no-overwrite", "the earlier --overwrite"),
        (train_cli.main, "pretrain quick --data a b --steps 1 --data c", "the earlier --data a b. Give the flag once"),
        (train_cli.main, "pretrain --model.standardize-poses --model.no-standardize-poses", "would replace"),
        (train_cli.main, "benchmark --size 32 --size 64", "the earlier --size 32"),
    ],
)
def test_a_flag_that_would_be_dropped_is_refused(main, line, message, capsys):
    with pytest.raises(SystemExit, match="1"):
        main(line.split())
    assert message in capsys.readouterr().err


def test_appended_and_identical_flags_are_used():
    def command(
        files: tuple[str, ...],
        /,
        *,
        box: Annotated[UseAppendAction[tuple[tuple[int, int], ...]], tyro.conf.arg(metavar="X Y")] = (),
        seed: int = 0,
    ):
        return files, box, seed

    line = cli.CommandLine.read("test", "--box 1 -2 --seed 5 --box 3 4 --seed=5 -- --seed".split())  # noqa: SIM905
    assert cli.run_function(command, line) == (("--seed",), ((1, -2), (3, 4)), 5)


def test_an_error_of_the_system_names_the_file_and_the_cause(tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        cli.main(["embed", "a", "--out", str(tmp_path / f"{'x' * 300}.npz")])
    message = capsys.readouterr().err
    assert "xx.npz" in message and "File name too long" in message and "Errno" not in message
