"""The example that generates text over a paged cache."""

import numpy as np
import pytest
from support.frameworks import to_numpy

from cuflash import reference
from examples import generate
from examples.generate import xp


@pytest.fixture(autouse=True)
def matrix_products():
    try:
        xp.ones((2, 2)) @ xp.ones((2, 2))
    except ImportError:
        pytest.skip("the layers need cuBLAS")


def tiny_model(layers=2, width=128):
    rng = np.random.default_rng(0)
    weights = {"wte.weight": rng.normal(0, 0.1, (50, width)), "wpe.weight": rng.normal(0, 0.1, (64, width))}
    norms = ["ln_f", *(f"h.{layer}.ln_{number}" for layer in range(layers) for number in (1, 2))]
    for name in norms:
        weights[f"{name}.weight"], weights[f"{name}.bias"] = np.ones(width), np.zeros(width)
    sizes = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for layer in range(layers):
        for name, (rows, columns) in sizes.items():
            weights[f"h.{layer}.{name}.weight"] = rng.normal(
                0, 1.5 * (rows * width) ** -0.5, (rows * width, columns * width)
            )
            weights[f"h.{layer}.{name}.bias"] = rng.normal(0, 0.1, columns * width)
    return generate.GPT2({"n_layer": layers, "n_head": 2, "layer_norm_epsilon": 1e-5}, weights)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 1e-2)])
def test_each_token_is_the_likeliest_after_its_whole_history(dtype, tolerance):
    def attend(layer, qkv):
        return xp.asarray(reference.attention(*to_numpy(qkv).swapaxes(0, 1)[:, None], causal=True)[0])

    model, prompts = tiny_model(), [list(range(21)), [7], [3, 1, 4, 1, 5]]
    for prompt, tokens in zip(prompts, generate.generate(model, prompts, 30, dtype), strict=True):
        history = xp.asarray(prompt + tokens[:-1])
        logits = to_numpy(model.logits(model.hidden(history, xp.arange(len(history)), attend)))[len(prompt) - 1 :]
        np.testing.assert_allclose(logits[np.arange(30), tokens], logits.max(-1), atol=tolerance, rtol=0)
        assert len(set(tokens)) > 3


@pytest.fixture
def gpt2():
    hub = pytest.importorskip("huggingface_hub")
    try:
        return generate.find("openai-community/gpt2")
    except hub.errors.LocalEntryNotFoundError:
        pytest.skip("the Hugging Face Hub is out of reach")


def test_gpt2_writes_what_it_does_in_transformers(gpt2, capsys):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    prompts = ["The quick brown fox jumps over the lazy dog, and then it runs into", "Attention is"]
    found = generate.main([*prompts, "--model", str(gpt2), "--tokens", "12", "--dtype", "float32"])

    printed, tokenizer = capsys.readouterr().out, transformers.AutoTokenizer.from_pretrained(gpt2)
    model = transformers.GPT2LMHeadModel.from_pretrained(gpt2, attn_implementation="eager")
    for prompt, tokens in zip(prompts, found, strict=True):
        with torch.no_grad():
            expected = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=12, do_sample=False)[0]
        assert tokens == expected[-12:].tolist()
        assert tokenizer.decode(expected) in printed


def test_a_folder_without_a_model_is_refused(tmp_path, capsys):
    for package in ("safetensors", "tokenizers"):
        pytest.importorskip(package)
    with pytest.raises(SystemExit):
        generate.main(["--model", str(tmp_path)])
    assert "--model has no config.json" in capsys.readouterr().err
