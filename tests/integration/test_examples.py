"""The examples, at a tiny size."""

import importlib

import pytest

from examples import cupy_step

TINY = ["--steps", "20", "--batch", "4", "--context", "48", "--layers", "1", "--heads", "2"]


def load(name):
    pytest.importorskip("torch")
    return importlib.import_module(f"examples.{name}")


def test_a_step_in_cupy_lowers_the_loss():
    before, after = cupy_step.main(tokens=100)
    assert 0 < after < 0.99 * before


@pytest.mark.parametrize("name", ["train_gpt", "train_bert"])
def test_training_follows_torch_more_closely_than_another_seed_does(capsys, name):
    example = load(name)
    ours, theirs, reseeded = (
        run.curve for run in example.compare(example.task, example.ours, example.theirs, TINY).values()
    )
    assert ours[-1] < 0.8 * ours[0]
    assert (ours - theirs).abs().mean() < (reseeded - theirs).abs().mean() / 3
    assert "tokens a second" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["train_gpt", "train_bert"])
def test_both_attentions_compute_the_same(monkeypatch, name):
    example, device, torch = load(name), load("training").DEVICE, pytest.importorskip("torch")
    monkeypatch.setattr(example, "DROPOUT", 0.0, raising=False)
    torch.manual_seed(0)
    arguments = (*torch.randn(3, 2, 48, 2, 64, device=device).half(), torch.tensor([48, 13], device=device))
    torch.testing.assert_close(example.ours(*arguments), example.theirs(*arguments), atol=4e-3, rtol=0)


def test_any_text_file_serves_if_it_is_long_enough(capsys, tmp_path):
    parse, path = load("training").parse, tmp_path / "text.txt"
    path.write_text("attention " * 5)
    assert parse([*TINY, "--text", str(path)]).text == b"attention " * 5
    for arguments in (["--text", str(path), "--context", "50"], ["--text", str(tmp_path / "absent")]):
        with pytest.raises(SystemExit):
            parse(arguments)
        assert "error: --text" in capsys.readouterr().err
