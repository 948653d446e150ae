"""Models of transformers give the results of eager attention when they run on cuflash."""

import inspect

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import cuflash

NAME = "cufa"
LENGTH = 40
# One head size and one dtype, because each variant of a kernel has to be compiled.
SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
FAMILIES = {
    "llama": {},
    "gemma2": {"sliding_window": 9, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 7},
    "gpt_oss": {"sliding_window": 9, "num_local_experts": 2, "num_experts_per_tok": 2},
    "mistral": {"sliding_window": 9},
    "llama4_text": {"attention_chunk_size": 7, "moe_layers": [], "intermediate_size_mlp": 64},
}
MAIN = ["llama", "gemma2", "gpt_oss"]
ON_GPU = [pytest.param(family, "cuda", marks=pytest.mark.gpu) for family in MAIN]
EVERYWHERE = [*((family, "cpu") for family in FAMILIES), *ON_GPU]


@pytest.fixture(autouse=True)
def registered():
    # Imported late, because it takes seconds that every worker would spend on collecting.
    from cuflash.compat.transformers import register

    assert register() == NAME


def tiny(family, device="cpu", **changes):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a build of torch with CUDA")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **{**SIZES, **FAMILIES[family], **changes})
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            torch.nn.init.normal_(parameter, 1.0)
    return model.to(device).eval()


def batch(kind, device="cpu"):
    """A model's keywords, and which tokens are real."""
    tokens = torch.randint(1, 64, (3, LENGTH), generator=torch.Generator().manual_seed(1))
    slots, cuts = torch.arange(LENGTH), torch.tensor([[0], [5], [23]])
    real = {
        "left": slots >= cuts,
        "right": slots < LENGTH - cuts,
        "holes": (slots >= cuts // 2) & (slots < LENGTH - cuts // 2) & (slots % 7 != 3),
    }.get(kind, torch.ones_like(tokens, dtype=torch.bool))
    inputs = {"input_ids": tokens}
    if kind == "packed":
        lengths = [[LENGTH], [1, 25, 14], [17, 23]]
        inputs["position_ids"] = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in lengths])
    elif kind != "plain":
        inputs["attention_mask"] = real.long()
    return {name: value.to(device) for name, value in inputs.items()}, real.to(device)


def assert_same(model, compute, tolerance=2e-4):
    """Compares `compute()`, a dict of tensors, under both implementations."""
    results = []
    for name in ("eager", NAME):
        model.set_attn_implementation(name)
        assert model.config._attn_implementation == name
        results.append(compute())
    for name, expected in results[0].items():
        torch.testing.assert_close(
            results[1][name], expected, rtol=0, atol=tolerance * expected.abs().max().item(), msg=f"{name}: {{}}".format
        )


def step(model, inputs, real):
    model.zero_grad()
    logits = model(**inputs, use_cache=False).logits[real]
    logits.float().logsumexp(-1).mean().backward()
    return {"logits": logits, **{name: x.grad for name, x in model.named_parameters() if x.grad is not None}}


def generated(model, inputs, **options):
    output = model.generate(
        **inputs, max_new_tokens=5, do_sample=False, output_logits=True, return_dict_in_generate=True, **options
    )
    return {"logits": torch.stack(output.logits)}


@pytest.fixture
def calls(monkeypatch):
    """Each call's function, and its keywords that hide keys."""
    seen = []
    hiding = {"causal", "window", "q_offset", "kv_lens", "cache_lens", "key_range", "mask", "bias"}
    for name, function in {"attention": cuflash.attention, "decode": cuflash.decode}.items():

        def spy(*arrays, name=name, function=function, **options):
            seen.append((name, {key: value for key, value in options.items() if key in hiding}))
            return function(*arrays, **options)

        monkeypatch.setattr(cuflash, name, spy)
    return seen


@pytest.mark.parametrize(("family", "device"), EVERYWHERE)
@pytest.mark.parametrize("kind", ["plain", "left", "right", "packed"])
def test_training(family, device, kind, calls):
    model = tiny(family, device).train()
    assert_same(model, lambda: step(model, *batch(kind, device)))
    assert len(calls) == 2
    assert not any({"mask", "bias"} & options.keys() for _, options in calls)


# transformers 5.17 cannot generate from Llama 4 with a static cache; `test_a_prompt_in_pieces` covers its chunks.
@pytest.mark.parametrize(("family", "device"), [case for case in EVERYWHERE if case != ("llama4_text", "cpu")])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["ones", "left"])
def test_generation(family, device, cache, kind, calls):
    model = tiny(family, device)
    options = {"cache_implementation": cache, "disable_compile": True}
    assert_same(model, lambda: generated(model, batch(kind, device)[0], **options))
    assert [name for name, _ in calls] == ["attention"] * 2 + ["decode"] * 8
    assert not any({"mask", "bias"} & options.keys() for _, options in calls)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("task", ["training", "generation"])
def test_bfloat16_is_as_accurate_as_eager_attention(task, device):
    model = tiny("llama", device, head_dim=64, initializer_range=0.05).bfloat16()
    inputs, real = batch("ones", device)

    def compute(name, dtype):
        model.to(dtype).set_attn_implementation(name)
        if task == "training":
            results = step(model, inputs, real)
            return torch.cat([x.flatten() for name, x in results.items() if "self_attn" in name]).float()
        return in_pieces(model, inputs, [LENGTH - 2, 1, 1], transformers.DynamicCache(config=model.config)).float()

    truth = compute("eager", torch.float32)
    ours, theirs = ((compute(name, torch.bfloat16) - truth).norm() for name in (NAME, "eager"))
    assert ours <= 2 * theirs


@torch.no_grad()
def in_pieces(model, inputs, sizes, cache):
    logits, end = [], 0
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    for size in sizes:
        end += size
        tokens, mask = inputs["input_ids"][:, end - size : end], inputs["attention_mask"][:, :end]
        logits.append(model(tokens, attention_mask=mask, **{keyword: cache}).logits)
    return torch.cat(logits, 1)


@pytest.mark.parametrize("family", ["gemma2", "llama4_text"])
@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize("kind", ["ones", "left", "right", "holes"])
def test_a_prompt_in_pieces(family, is_static, kind):
    """The pieces stay within the window, cross it and lie beyond it."""
    model, (inputs, real) = tiny(family), batch(kind)

    def compute():
        cache = (
            transformers.StaticCache(config=model.config, max_cache_len=64)
            if is_static
            else transformers.DynamicCache(config=model.config)
        )
        return {"logits": in_pieces(model, inputs, [3, 1, 2, 6, 1, 20, 4, 1, 2], cache)[real]}

    assert_same(model, compute)


@pytest.mark.parametrize("kind", ["plain", "ones"])
def test_an_unpadded_batch_is_plainly_causal(kind, calls):
    model = tiny("llama")
    model.set_attn_implementation(NAME)
    step(model, *batch(kind))
    generated(model, batch(kind)[0])
    assert [options for _, options in calls] == [{"causal": True}] * 12


def test_holes_need_only_a_mask_of_the_keys(calls):
    model = tiny("gemma2")
    assert_same(model, lambda: step(model, *batch("holes")))
    assert [options["mask"].shape for _, options in calls] == [(3, 1, 1, LENGTH)] * 2


def test_generating_after_padding_on_the_right():
    """There is no window, which could leave the last padding token, whose logits count here, with no key at all."""
    model = tiny("llama")
    assert_same(model, lambda: generated(model, batch("right")[0]))


def test_layers_never_read_a_tensor_on_the_host():
    def reads(layers):
        model = tiny("gemma2", num_hidden_layers=layers)
        model.set_attn_implementation(NAME)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            generated(model, batch("left")[0])
        return sum(event.name == "aten::_local_scalar_dense" for event in profile.events())

    assert reads(2) == reads(4) > 0


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_mask_of_ones_own(dtype):
    model, (inputs, _) = tiny("llama"), batch("plain")
    visible = (torch.rand(3, 1, LENGTH, LENGTH) < 0.5) | torch.eye(LENGTH, dtype=torch.bool)
    additive = torch.where(visible, 0, torch.finfo(torch.float32).min)

    def compute():
        is_bool = dtype == torch.bool and model.config._attn_implementation == NAME
        return {"logits": model(**inputs, attention_mask=visible if is_bool else additive).logits}

    assert_same(model, compute)


def test_a_mask_function_of_ones_own():
    model, (inputs, real) = tiny("llama"), batch("left")

    def compute():
        embedded = model.get_input_embeddings()(inputs["input_ids"])
        mask = transformers.masking_utils.create_causal_mask(
            model.config, embedded, inputs["attention_mask"], None, or_mask_function=lambda b, h, i, j: j % 3 == 0
        )
        return {"logits": model(inputs["input_ids"], attention_mask=mask).logits[real]}

    assert_same(model, compute)


def test_the_mask_follows_a_layer_to_another_device():
    model, (inputs, _) = tiny("llama"), batch("left")
    model.set_attn_implementation(NAME)
    embedded = model.get_input_embeddings()(inputs["input_ids"])
    mask = transformers.masking_utils.create_causal_mask(model.config, embedded, inputs["attention_mask"], None)
    assert mask.to("meta", non_blocking=True).attention["key_range"][0].is_meta
    assert torch.equal(model(inputs["input_ids"], attention_mask=mask.to("cpu")).logits, model(**inputs).logits)


@pytest.mark.parametrize("use_cache", [False, True])
def test_a_flattened_batch_keeps_its_sequences_apart(use_cache):
    model, rows = tiny("gemma2"), [list(range(1, 20)), [7], list(range(30, 45))]
    model.set_attn_implementation("eager")
    expected = torch.cat([model(torch.tensor([row])).logits for row in rows], 1)
    model.set_attn_implementation(NAME)
    inputs = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)([{"input_ids": x} for x in rows])
    torch.testing.assert_close(model(**inputs, use_cache=use_cache).logits, expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize("kind", ["ones", "right", "holes"])
def test_an_encoder_with_a_window(kind):
    sizes = {name: value for name, value in SIZES.items() if name not in ("head_dim", "num_key_value_heads")}
    model = transformers.ModernBertModel(transformers.ModernBertConfig(**sizes, local_attention=8)).eval()
    inputs, real = batch(kind)
    assert_same(model, lambda: {"states": model(**inputs).last_hidden_state[real]})


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_an_encoder_and_a_decoder(cache):
    sizes = {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    config = transformers.BartConfig(vocab_size=64, d_model=32, init_std=0.2, **sizes)
    model = transformers.BartForConditionalGeneration(config).eval()
    assert_same(model, lambda: generated(model, batch("right")[0], cache_implementation=cache))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    model = tiny("gemma2").train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(model, lambda: step(model, *batch("left")))


def test_autocast():
    model, (inputs, _) = tiny("llama", initializer_range=0.05), batch("left")
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(
            model, lambda: {"logits": in_pieces(model, inputs, [39, 1], transformers.DynamicCache())[:, -1]}, 3e-2
        )


def test_dropout_applies_in_training_alone():
    model, (inputs, _) = tiny("llama", attention_dropout=0.5), batch("plain")
    assert_same(model, lambda: {"logits": model(**inputs).logits})
    assert not torch.equal(model.train()(**inputs).logits, model(**inputs).logits)


@pytest.mark.parametrize("kind", ["packed", "left"])
def test_a_compiled_model(kind):
    torch.compiler.reset()
    model, (inputs, real) = tiny("gemma2").train(), batch(kind)
    model.set_attn_implementation("eager")
    expected = step(model, inputs, real)
    model.set_attn_implementation(NAME)
    model.compile(fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(step(model, inputs, real), expected, rtol=1e-3, atol=1e-4)


def test_compiled_generation_compiles_once():
    torch.compiler.reset()
    model, graphs = tiny("llama"), []
    config = transformers.CompileConfig(fullgraph=True, mode=None, backend=lambda graph, _: graphs.append(0) or graph)
    config._compile_all_devices = True

    def compute():
        is_ours = model.config._attn_implementation == NAME
        options = {"compile_config": config} if is_ours else {}
        return generated(model, batch("left")[0], cache_implementation="static", **options)

    assert_same(model, compute)
    assert len(graphs) == 1


def test_what_cannot_be_honoured_is_refused():
    model, (inputs, _) = tiny("llama"), batch("plain")
    model.set_attn_implementation(NAME)
    with pytest.raises(ValueError, match="output_attentions"):
        model(**inputs, output_attentions=True)
    config = transformers.BloomConfig(vocab_size=64, hidden_size=32, n_layer=1, n_head=2)
    with pytest.raises(TypeError, match="outside transformers' attention interface"):
        transformers.AutoModel.from_config(config, attn_implementation=NAME)(**inputs)
    config = transformers.XGLMConfig(vocab_size=64, d_model=32, ffn_dim=32, num_layers=1, attention_heads=2)
    with pytest.raises(AttributeError, match="outside transformers' attention interface"):
        transformers.AutoModel.from_config(config, attn_implementation=NAME)(**inputs)


@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-bert/bert-base-uncased"]
)
def test_published_weights(name):
    import huggingface_hub as hub

    try:
        files = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
        folder = hub.snapshot_download(name, allow_patterns=files)
    except hub.errors.LocalEntryNotFoundError:
        pytest.skip("the Hugging Face Hub is out of reach")
    is_encoder = "bert" in name
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="right" if is_encoder else "left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = ["The quick brown fox jumps over the lazy dog, and then it runs away into the dark forest", "Paris is the"]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    kind = transformers.AutoModelForMaskedLM if is_encoder else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation=NAME)
    with torch.no_grad():
        assert_same(model, lambda: {"logits": model(**inputs).logits[inputs["attention_mask"].bool()]}, 2e-5)
    if not is_encoder:
        assert_same(model, lambda: generated(model, inputs), 2e-5)
