"""`generate` gives transformers' own tokens, under a limit that covers its cache and its loop."""

import copy
import functools
import types

import peft
import pytest
import torch
import transformers as hf

import autochunk
from autochunk._generation.sizes import Sizes
from autochunk._native.runtime import Program
from benchmarks.measure import peak_bytes, relative_error
from support import Function, assert_matches, mlp

MIB = 2**20
slow = pytest.mark.slow
#: Large weights, so that each token depends on the whole of its context.
_DECODER = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_SPECIAL = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
_TWO_STACKS = {
    "vocab_size": 96,
    "d_model": 32,
    "init_std": 0.3,
    **_SPECIAL,
    **{f"{x}_layers": 1 for x in ("encoder", "decoder")},
    **{f"{x}_attention_heads": 2 for x in ("encoder", "decoder")},
    **{f"{x}_ffn_dim": 64 for x in ("encoder", "decoder")},
}
_NEO = {
    "attention_types": [[["local", "global"], 1]],
    "num_hidden_layers": 2,
    "window_size": 8,
    "max_position_embeddings": 70,
}
WITH_LOGITS = {"return_dict_in_generate": True, "output_logits": True}


def decoder(kind="llama", device="cpu", **options):
    config = hf.AutoConfig.for_model(kind, **_DECODER | options)
    return hf.AutoModelForCausalLM.from_config(config).to(device).eval()


def t5(device):
    widths = {"vocab_size": 96, "d_model": 32, "d_kv": 8, "d_ff": 64}
    config = hf.T5Config(num_layers=1, num_heads=2, **widths, **_SPECIAL)
    return hf.T5ForConditionalGeneration(config).to(device).eval()


def bart(device):
    config = hf.BartConfig(max_position_embeddings=50, **_TWO_STACKS)
    return hf.BartForConditionalGeneration(config).to(device).eval()


def prompts(length, device="cpu", rows=2):
    """The first row is padded on the left."""
    ids = torch.randint(3, 96, (rows, length), device=device)
    ids[0, : length // 3] = 0
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def assert_as_eager(fast, model, **options):
    results = []
    for each in fast, model:
        torch.manual_seed(1)
        results.append(each.generate(**{"max_new_tokens": 6} | options, **WITH_LOGITS))
    ours, theirs = results
    assert ours.sequences.tolist() == theirs.sequences.tolist()
    assert_matches(ours.logits, theirs.logits)
    return results


@pytest.fixture(scope="module")
def llama(device):
    torch.manual_seed(0)
    model = decoder(device=device)
    return model, autochunk.compile(model, max_memory=2 * MIB)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "top_p": 0.9},
        {"use_cache": False},
        {"cache_implementation": "static"},
    ],
    ids=["greedy", "sampling", "no cache", "static"],
)
def test_a_left_padded_batch_gives_the_same_tokens(llama, device, options):
    model, fast = llama
    assert_as_eager(fast, model, **prompts(70, device), **options, disable_compile=True)


def test_beams_give_the_same_tokens(llama, device):
    model, fast = llama
    assert_as_eager(fast, model, **prompts(40, device, rows=1), num_beams=2, max_new_tokens=12)


def test_a_streamer_gets_each_token(llama, device):
    class Streamer(list):
        put = list.append

        def end(self):
            self.append(None)

    ids = llama[1].generate(**prompts(9, device), max_new_tokens=3, streamer=(seen := Streamer()))
    assert seen.pop() is None
    assert torch.column_stack(seen).tolist() == ids.tolist()


def test_no_length_of_prompt_or_answer_compiles(llama, device, compilations):
    model, fast = llama
    assert_as_eager(fast, model, **prompts(20, device))
    compilations.clear()
    for length in 1, 2, 32, 33, 34, 200:
        assert_as_eager(fast, model, **prompts(length, device))
    assert_as_eager(fast, model, **prompts(5, device), max_new_tokens=7)
    assert not compilations


def test_each_token_runs_at_the_same_addresses(llama, device, monkeypatch):
    calls, enqueue = [], Program.enqueue

    def noting(program, part, inputs, outputs, weights, arena):
        calls.append([*inputs, *outputs, arena])
        enqueue(program, part, inputs, outputs, weights, arena)

    monkeypatch.setattr(Program, "enqueue", noting)
    assert_as_eager(llama[1], llama[0], **prompts(20, device))
    assert len({tuple(x.data_ptr() for x in call) for call in calls[-6:]}) == 1


def test_the_cache_that_comes_back_continues_a_conversation(llama, device):
    model, fast = llama
    ours, theirs = assert_as_eager(fast, model, **prompts(20, device))
    ids = torch.cat([ours.sequences, prompts(2, device)["input_ids"]], 1)
    turn = {"input_ids": ids, "attention_mask": (ids != 0).long(), "max_new_tokens": 6}
    turn["attention_mask"][:, 20:] = 1
    expected = model.generate(**turn, **WITH_LOGITS).logits
    for each, cache in (fast, theirs), (fast, ours), (model, ours):
        cache = copy.deepcopy(cache.past_key_values)
        assert_matches(each.generate(**turn, past_key_values=cache, **WITH_LOGITS).logits, expected)
        assert cache.get_seq_length() == ids.shape[1] + 5


@slow
def test_a_prompt_may_leave_out_the_tokens_that_are_cached(llama, device):
    model, fast = llama
    ids = torch.randint(3, 96, (2, 300), device=device)
    caches = [model(ids[:, :290]).past_key_values for _ in range(2)]
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 4, **WITH_LOGITS}
    ours = fast.generate(ids[:, 290:], past_key_values=caches[0], **options)
    theirs = model.generate(ids[:, 290:], past_key_values=caches[1], **options)
    assert_matches(ours.logits, theirs.logits)


@slow
def test_a_model_that_cannot_be_traced_goes_on_in_pytorch_under_auto(device):
    model = decoder(device=device)
    model.model.norm.register_forward_hook(lambda _, __, x: x if x.sum() > 0 else -x)
    with pytest.warns(UserWarning, match="runs in PyTorch"):
        assert_as_eager(autochunk.compile(model), model, **prompts(9, device), num_beams=2)


@pytest.mark.parametrize("options", [{}, pytest.param({"num_beams": 3}, marks=slow)])
def test_the_least_limit_holds_and_has_no_room_for_a_second_cache(device, options):
    model = decoder(device=device, num_hidden_layers=4, head_dim=32)
    options = prompts(1000, device, rows=1) | {"max_new_tokens": 3} | options
    with pytest.raises(autochunk.MemoryLimitError, match="the cache for 1,024 tokens") as refusal:
        autochunk.compile(model, max_memory=1).generate(**options)
    limit, cache = refusal.value.minimum_bytes, options.get("num_beams", 1) * 2 * MIB
    fast = autochunk.compile(model, max_memory=limit)
    assert fast.generate(**options).tolist() == model.generate(**options).tolist()
    assert cache < peak_bytes(lambda: fast.generate(**options), device) <= limit < 2 * cache


@pytest.mark.parametrize("make", [t5, pytest.param(bart, marks=slow)])
def test_an_encoder_decoder_gives_the_same_tokens(device, make, compilations):
    fast = autochunk.compile(model := make(device), max_memory=2 * MIB)
    assert_as_eager(fast, model, **prompts(20, device))
    compilations.clear()
    assert_as_eager(fast, model, input_ids=prompts(31, device)["input_ids"])
    assert not compilations


@slow
@pytest.mark.parametrize("make", [t5, bart])
def test_an_encoder_decoder_takes_beams_and_a_prompt_for_its_decoder(device, make):
    fast = autochunk.compile(model := make(device), max_memory=4 * MIB)
    start = torch.randint(3, 96, (2, 43), device=device)
    assert_as_eager(fast, model, **prompts(20, device), num_beams=2, decoder_input_ids=start)


@slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"attn_implementation": "eager"}),
        ("mistral", {"sliding_window": 8}),
        ("gemma2", {"sliding_window": 8, "num_hidden_layers": 2, "head_dim": 8}),
        ("qwen3", {"head_dim": 8}),
        ("phi3", {}),
        ("gpt2", {"n_positions": 56}),
        ("gpt_neox", {}),
        ("opt", {"ffn_dim": 64, "word_embed_proj_dim": 32, "init_std": 0.3}),
        ("bloom", {}),
        ("gpt_neo", _NEO),
        ("xglm", {"ffn_dim": 64, "init_std": 0.3}),
        ("llama", {"num_key_value_heads": 1, "num_attention_heads": 8, "head_dim": 6}),
    ],
)
def test_families_of_decoders(device, kind, options):
    model = decoder(kind, device, **options)
    assert_as_eager(autochunk.compile(model, max_memory=2 * MIB), model, **prompts(50, device))


@slow
def test_embeddings_can_be_the_prompt(llama, device):
    model, fast = llama
    assert_as_eager(fast, model, inputs_embeds=torch.randn(2, 40, 32, device=device))


@slow
def test_a_lora_generates_and_can_be_switched_off(device):
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(decoder(device=device), config).eval()
    fast, inputs = autochunk.compile(model, max_memory=2 * MIB), prompts(20, device)
    tuned, _ = assert_as_eager(fast, model, **inputs)
    with model.disable_adapter():
        plain, _ = assert_as_eager(fast, model, **inputs)
    assert tuned.sequences.tolist() != plain.sequences.tolist()


@slow
def test_a_long_prompt_attends_over_a_growing_part_of_the_cache(device):
    model = decoder(device=device)
    assert_as_eager(autochunk.compile(model, max_memory=8 * MIB), model, **prompts(4500, device, 1))


@pytest.mark.parametrize("rows", [1, pytest.param(2, marks=slow)], ids=["plain", "padded"])
def test_a_very_long_prompt_runs_in_leaps_whose_attention_is_causal(device, rows, monkeypatch):
    for name, tokens in ("_SHORT", 32), ("_LONG", 64):
        monkeypatch.setattr(f"autochunk._generation.sizes.{name}", tokens)
    model, ids = decoder(device=device, num_hidden_layers=2), prompts(70, device)["input_ids"]
    fast, ids = autochunk.compile(model, max_memory=2 * MIB), ids[-rows:]
    ours, theirs = assert_as_eager(fast, model, input_ids=ids, attention_mask=(ids != 0).long())
    built = fast._autochunk.programs.builder.loaded.values()
    text = b"".join(x.program._files["program.mlir"] for x in built)
    assert b"causal past 64" in text
    assert b"graph.decode" in text
    if rows == 2:  # A later turn begins between two leaps.
        ids = torch.cat([ours.sequences, prompts(60, device)["input_ids"]], 1)
        mask = torch.cat([ids[:, :70] != 0, torch.ones_like(ids[:, 70:])], 1)
        turn = {"input_ids": ids, "attention_mask": mask, "max_new_tokens": 2, **WITH_LOGITS}
        results = (
            x.generate(**turn, past_key_values=earlier.past_key_values).logits
            for x, earlier in ((fast, ours), (model, theirs))
        )
        assert_matches(*results)


@slow
@pytest.mark.parametrize("length", [10, 22, 40], ids=["short", "crossing", "long"])
@pytest.mark.parametrize("kind", ["llama", "phi3"])
def test_rotary_embeddings_may_rescale_with_the_length(device, kind, length):
    options = {"max_position_embeddings": 24}
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    if kind == "phi3":
        options = {"original_max_position_embeddings": 24}
        factors = {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
        rope |= {"rope_type": "longrope", **factors, **options}
    model, inputs = decoder(kind, device, rope_parameters=rope, **options), prompts(length, device)
    # Each keeps the frequencies of the longest sequence that it has seen.
    assert_as_eager(autochunk.compile(copy.deepcopy(model), max_memory=2 * MIB), model, **inputs)


def llava():
    vision = {"image_size": 16, "patch_size": 4, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision |= {"hidden_size": 16, "intermediate_size": 32}
    config = hf.LlavaConfig(vision_config=vision, text_config=_DECODER, image_token_index=2)
    return config, lambda _: {"pixel_values": torch.randn(2, 3, 16, 16)}


def qwen_vl():
    vision = {"depth": 1, "num_heads": 2, "patch_size": 2, "temporal_patch_size": 1}
    vision |= {"hidden_size": 16, "out_hidden_size": 32, "intermediate_size": 32, "window_size": 8}
    text = _DECODER | {"rope_parameters": {"rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
    config = hf.Qwen2_5_VLConfig(text_config=text, vision_config=vision, image_token_id=2)
    return config, lambda ids: {
        "pixel_values": torch.randn(128, 12),
        "image_grid_thw": torch.tensor([[1, 4, 16], [1, 8, 8]]),
        "mm_token_type_ids": (ids == 2).int(),
    }


@slow
@pytest.mark.parametrize("make", [llava, qwen_vl])
def test_a_prompt_may_hold_images(device, make, compilations):
    config, images_for = make()
    model = hf.AutoModelForImageTextToText.from_config(config).to(device).eval()
    fast, counts = autochunk.compile(model, max_memory=2 * MIB), set()
    for length in 40, 50:
        inputs = prompts(length, device)
        inputs["input_ids"][:, 20:36] = 2
        inputs |= {name: x.to(device) for name, x in images_for(inputs["input_ids"]).items()}
        assert_as_eager(fast, model, **inputs, suppress_tokens=[2])
        counts.add(len(compilations))
    assert len(counts) == 1


@slow
def test_pytorchs_loop_may_call_a_compiled_inner_model(device):
    model = decoder(device=device, hidden_size=64, num_hidden_layers=2)
    twin = copy.deepcopy(model)
    twin.model = autochunk.compile(twin.model, max_memory=None)
    assert_as_eager(twin, model, **prompts(64, device, rows=1), max_new_tokens=3)


def test_generate_itself_can_be_compiled(llama, device):
    model, inputs = llama[0], prompts(20, device)
    fast = autochunk.compile(model.generate, kwargs=inputs, max_memory=2 * MIB)
    assert_as_eager(types.SimpleNamespace(generate=fast), model, **inputs)
    assert fast.report.limit_bytes < 2 * MIB
    short = functools.partial(model.generate, max_new_tokens=6)
    assert autochunk.compile(short, max_memory=2 * MIB)(**inputs).equal(short(**inputs))


@pytest.mark.parametrize("is_module", [False, pytest.param(True, marks=slow)])
def test_a_function_that_calls_generate_keeps_the_limit(
    llama, device, is_module, compilations, tmp_path
):
    model, (judge, _) = llama[0], mlp(device)

    def answer(ids):
        tokens = model.generate(ids, max_new_tokens=6)[:, -6:]
        return tokens, judge(tokens.sum().expand(2048, 8) / 100)

    function = Function(lambda _, x: answer(x), model=model, judge=judge) if is_module else answer
    ids = torch.randint(3, 96, (2, 200), device=device)
    fast = autochunk.compile(function, (ids,), max_memory=2 * MIB)
    assert_matches(fast(ids), answer(ids))
    compilations.clear()
    assert peak_bytes(lambda: fast(ids[:, 9:]), device) <= 2 * MIB
    assert peak_bytes(lambda: answer(ids), device) > 4 * MIB
    assert not compilations
    assert fast.report.regions
    assert "__getattribute__" not in vars(torch.nn.Module)
    with pytest.raises(autochunk.AutoChunkError, match="it calls generate"):
        autochunk.export(function, (ids,), tmp_path / "unwritten.mlir")


@slow
@pytest.mark.parametrize("make", [lambda _: decoder(intermediate_size=4096), t5])
def test_a_model_on_the_host_has_its_cache_on_the_device(link, make):
    model, inputs = make("cpu"), prompts(40)
    fast = link.compile(model, max_memory=MIB)
    with link.within(MIB):
        fast(**inputs, labels=inputs["input_ids"])
        assert_as_eager(fast, model, **inputs)
        assert_as_eager(fast, model, **inputs, num_beams=2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "hidden states"),
        ({"prompt_lookup_num_tokens": 2}, "assisted generation"),
        ({"guidance_scale": 2.0}, "second cache"),
        ({"cache_implementation": "quantized"}, "quantized"),
        ({"custom_generate": print}, "own loop"),
    ],
)
def test_what_would_pass_the_limit_is_refused(llama, device, options, cause):
    with pytest.raises(autochunk.AutoChunkError, match=f"generate cannot be held.*{cause}"):
        llama[1].generate(**prompts(4, device, rows=1), max_new_tokens=2, **options)


@slow
def test_a_percentage_is_of_the_peak_with_the_prompt_in_one_piece(device):
    model = decoder(device=device, num_hidden_layers=2, intermediate_size=2048)
    options = prompts(1000, device) | {"max_new_tokens": 3}
    fast = autochunk.compile(model, max_memory="20%")
    assert_as_eager(fast, model, **options)
    ours, eager = (peak_bytes(lambda x=x: x.generate(**options), device) for x in (fast, model))
    assert ours < eager / 5
    with pytest.raises(autochunk.MemoryLimitError, match="the cache for"):
        autochunk.compile(model, max_memory="1%").generate(**options)


@slow
@pytest.mark.parametrize("limit", [None, "auto", "min"])
def test_limits_that_are_no_size(llama, device, limit):
    fast = autochunk.compile(llama[0], max_memory=limit)
    assert_as_eager(fast, llama[0], **prompts(40, device))
    assert fast.report.peak_bytes > 0


@slow
def test_half_precision_is_as_near_to_f32_as_eager_is(device):
    model, options = decoder(device=device), prompts(70, device) | {"max_new_tokens": 1}
    truth = model.generate(**options, **WITH_LOGITS).logits
    fast = autochunk.compile(model.bfloat16(), max_memory=2 * MIB)
    ours, eager = (x.generate(**options, **WITH_LOGITS).logits for x in (fast, model))
    assert relative_error(ours, truth) < 2 * relative_error(eager, truth)


def test_recurrent_state_and_further_inputs_are_refused(device):
    model = decoder("lfm2", device, num_hidden_layers=2, layer_types=["conv", "full_attention"])
    with pytest.raises(autochunk.AutoChunkError, match="cannot be given a fixed size"):
        autochunk.compile(model, max_memory=MIB).generate(**prompts(4, device), max_new_tokens=2)
    model = decoder("gpt2", device, add_cross_attention=True)
    inputs = prompts(4, device) | {"encoder_hidden_states": torch.randn(2, 3, 32, device=device)}
    with pytest.raises(autochunk.AutoChunkError, match="its input encoder_hidden_states"):
        autochunk.compile(model, max_memory=MIB).generate(**inputs, max_new_tokens=2)


def test_a_cache_of_no_fixed_size_is_refused_by_name_or_runs_in_pytorch(device):
    model = decoder("mpt", device)
    with pytest.raises(autochunk.AutoChunkError, match="the cache of MptForCausalLM"):
        autochunk.compile(model, max_memory=MIB).generate(**prompts(4, device), max_new_tokens=2)
    with pytest.warns(UserWarning, match="runs in PyTorch"):
        assert_as_eager(autochunk.compile(model), model, **prompts(4, device), num_beams=2)


def test_sizes_have_room_and_are_few():
    choices = {tokens: Sizes.choices(tokens, None) for tokens in range(1, 70_000, 7)}
    for tokens, sizes in choices.items():
        assert all(tokens <= x.span(tokens) <= x.capacity for x in sizes)
        assert sizes[-1].capacity <= tokens * 17 / 16 + 16
    assert len({sizes[0] for sizes in choices.values()}) < 25


@slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"])
def test_a_pretrained_language_model_gives_the_same_text(device, name):
    cls = hf.AutoModelForSeq2SeqLM if "t5" in name else hf.AutoModelForCausalLM
    model = cls.from_pretrained(name, dtype=torch.float32).to(device)
    text = "Translate to German: The lighthouse stands on a rock, far from the"
    inputs = hf.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").to(device)
    fast = autochunk.compile(model, max_memory="32MiB")
    assert_as_eager(fast, model, **inputs, do_sample=False, max_new_tokens=24, min_new_tokens=24)


@slow
def test_pretrained_whisper_gives_the_same_text(device):
    model = hf.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny").to(device)
    features = torch.randn(1, 80, 3000, device=device)
    options = {"max_new_tokens": 12, "min_new_tokens": 12}
    assert_as_eager(
        autochunk.compile(model, max_memory="48MiB"), model, input_features=features, **options
    )
