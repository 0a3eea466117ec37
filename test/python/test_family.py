"""A compiled model is one of its class, to its user and to the libraries around it."""

import copy
import inspect
import pickle

import accelerate
import diffusers
import peft
import pytest
import torch
import transformers
from torch import nn

import autochunk
from benchmarks.measure import peak_bytes
from support import Function, assert_matches, mlp


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()[0]

    def forward(self, x):
        return x + 1

    def decode(self, z, scale=1):
        return self.net(z) * scale

    def sample(self, count):
        return self.net(torch.ones(count, 8))

    def search(self, z):
        return self.net(z) if z.sum() > 0 else z

    def add_layer(self):
        self.net.append(nn.Tanh())
        self.net(torch.ones(8))

    def set_bias(self, bias):
        self.net[2].bias.copy_(bias)
        return self


def test_is_an_object_of_the_originals_class():
    model, x = mlp()
    fast = autochunk.compile(model, (x,))
    assert isinstance(fast, nn.Sequential)
    assert isinstance(fast, autochunk.CompiledModule)
    assert (len(fast), fast[0], repr(fast)) == (3, model[0], repr(model))
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    assert fast.train().to(torch.float32).requires_grad_(False) is fast
    fast.note = "kept"
    assert (model.note, model.training) == ("kept", True)
    for twin in (pickle.loads(pickle.dumps(fast)), copy.deepcopy(fast)):
        assert twin[0] is not model[0]
        assert_matches(twin(x), model(x))


def test_every_method_that_computes_keeps_the_limit(tmp_path):
    model, z, limit = Codec(), torch.randn(256, 8), 100_000
    fast = autochunk.compile(model, max_memory=limit)
    fast.decode = fast.decode
    assert model.decode.__func__ is Codec.decode
    assert fast.set_bias(torch.ones(8)) is fast
    assert_matches((fast.decode(z), fast.sample(256)), (model.decode(z), model.sample(256)))
    for call in (lambda: fast.decode(z), lambda: fast.sample(256)):
        assert peak_bytes(call, "cpu") <= limit + 512
    with pytest.raises(autochunk.AutoChunkError, match=r"Codec\.search cannot be held"):
        fast.search(z)
    fast(z)
    fast.save(tmp_path / "model")
    loaded = autochunk.load(tmp_path / "model")
    assert_matches((loaded(z), loaded.decode(z=z)), (model(z), model.decode(z)))


def test_a_method_that_changes_the_model_runs_whole_and_once():
    model = Codec()
    autochunk.compile(model, max_memory="1MiB").add_layer()
    assert len(model.net) == 4


def test_without_a_stated_limit_any_method_runs():
    model, z = Codec(), torch.ones(2, 8)
    assert_matches(autochunk.compile(model, max_memory=None).search(z), model.search(z))
    with pytest.warns(UserWarning, match="Codec.search runs in PyTorch"):
        assert_matches(autochunk.compile(model).search(z), model.search(z))


def test_functions_and_bound_methods(device, tmp_path):
    model, z = Codec().to(device), torch.randn(256, 8, device=device)
    for original in (model.decode, lambda z: model.net(z) * 1):
        fast = autochunk.compile(original, (z,), max_memory="50%")
        assert fast.report.regions
        assert_matches(fast(z), original(z))
    fast.save(tmp_path / "function")
    assert_matches(autochunk.load(tmp_path / "function")(z), original(z))


def test_replaces_a_forward_or_a_submodule_in_place():
    model, x = mlp()
    outer = nn.Sequential(copy.deepcopy(model))
    expected, keys = model(x), outer.state_dict().keys()
    model.forward = first = autochunk.compile(model)
    outer[0] = autochunk.compile(outer[0])
    assert_matches((model.eval()(x), outer.eval()(x)), (expected, expected))
    assert first.report.peak_bytes == outer[0].report.peak_bytes
    assert (len(model.state_dict()), outer.state_dict().keys()) == (len(keys), keys)


def test_a_saved_model_has_a_program_for_each_autocast(tmp_path):
    model, x = nn.Linear(8, 8), torch.randn(2, 8)
    fast = autochunk.compile(model)
    for step in ("compile", "load"):
        with torch.autocast("cpu", torch.bfloat16):
            assert_matches(fast(x), model(x), 1e-2)
        assert_matches(fast(x), model(x))
        fast.save(tmp_path / step)
        fast = autochunk.load(tmp_path / step)


def test_a_model_that_carries_state_in_python_cannot_be_saved(tmp_path):
    model = Function(lambda self, x: setattr(self, "total", self.total + x), total=torch.ones(1))
    with pytest.raises(autochunk.AutoChunkError, match="carries total"):
        autochunk.compile(model, (torch.ones(1),)).save(tmp_path / "model")


# diffusers

SIZES = {"block_out_channels": (8,), "norm_num_groups": 4, "layers_per_block": 1}
ATTENTION = {"cross_attention_dim": 8, "attention_head_dim": 2, "down_block_types": ["DownBlock2D"]}


def small_unet():
    model = diffusers.UNet2DConditionModel(**SIZES, **ATTENTION, up_block_types=["UpBlock2D"])
    return model.eval(), (torch.randn(1, 4, 4, 4), torch.tensor(10), torch.randn(1, 3, 8))


def test_follows_the_adapters_of_diffusers(compilations):
    model, args = small_unet()
    model.add_adapter(peft.LoraConfig(target_modules=["to_v"], init_lora_weights=False), "a")
    fast = autochunk.compile(model.eval(), args)
    for scale in (0.3, 0.5, 2.0):
        fast.set_adapters("a", scale)
        assert_matches(fast(*args), model(*args))
    assert len(compilations) == 2
    for change in (fast.disable_lora, fast.enable_lora):
        change()
        assert_matches(fast(*args), model(*args))
    assert len(compilations) == 3


@pytest.mark.slow
def test_a_pipeline_with_a_controlnet_draws_and_saves(device, tmp_path):
    unet, _ = small_unet()
    controlnet = diffusers.ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=[4])
    for parameter in controlnet.parameters():
        parameter.normal_(std=0.1)
    absent = dict.fromkeys(("text_encoder", "tokenizer", "safety_checker", "feature_extractor"))
    pipeline = diffusers.StableDiffusionControlNetPipeline(
        vae=diffusers.AutoencoderKL(**SIZES).eval(),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        unet=unet,
        controlnet=controlnet.eval(),
        requires_safety_checker=False,
        **absent,
    )
    prompts, image = torch.randn(2, 1, 3, 8), torch.rand(1, 3, 8, 8)

    def draw(pipeline):
        return pipeline.to(device)(
            prompt_embeds=prompts[0],
            negative_prompt_embeds=prompts[1],
            image=image,
            num_inference_steps=2,
            output_type="pt",
            generator=torch.Generator().manual_seed(0),
        ).images

    expected, names = draw(pipeline), ("unet", "controlnet", "vae")
    for name in names:
        setattr(pipeline, name, autochunk.compile(getattr(pipeline, name), max_memory="1GiB"))
    assert_matches(draw(pipeline), expected)
    assert all(getattr(pipeline, name).report.peak_bytes for name in names)
    pipeline.save_pretrained(tmp_path)
    assert_matches(draw(type(pipeline).from_pretrained(tmp_path, **absent)), expected)


def test_offloading_hooks_are_named():
    model, x = mlp()
    expected = model(x)
    accelerate.cpu_offload(model, execution_device=torch.device("cpu"))
    with pytest.raises(autochunk.AutoChunkError, match="offloading hooks of accelerate"):
        autochunk.compile(model, (x,))
    assert_matches(model(x), expected)


# transformers


def small_llama():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    return transformers.LlamaForCausalLM(config).eval(), torch.randint(3, 32, (1, 6))


def test_a_compiled_decoder_keeps_its_cache_and_saves(tmp_path):
    model, ids = small_llama()
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(ids, **options).logits
    model.model = autochunk.compile(model.model)
    assert_matches(model.generate(ids, **options).logits, expected)
    autochunk.compile(model).save_pretrained(tmp_path)
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_matches(again.generate(ids, **options).logits, expected)


@pytest.mark.parametrize("bf16", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_trainer_trains_evaluates_saves_and_resumes(bf16, tmp_path):
    model, ids = small_llama()
    model = peft.get_peft_model(
        model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"])
    )
    data = [{"input_ids": row, "labels": row, "unused": 0} for row in (ids[0], ids[0].flip(0))]

    def run(model, folder):
        def trainer(steps):
            arguments = transformers.TrainingArguments(
                folder,
                max_steps=steps,
                save_steps=2,
                learning_rate=0.1,
                use_cpu=True,
                gradient_checkpointing=True,
                bf16=bf16,
                disable_tqdm=True,
            )
            return transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)

        with torch.enable_grad():
            trainer(2).train()
            (resumed := trainer(3)).train(resume_from_checkpoint=True)
        assert (folder / "checkpoint-3/adapter_model.safetensors").exists()
        return resumed.evaluate()["eval_loss"]

    expected = run(copy.deepcopy(model), tmp_path / "eager")
    fast = autochunk.compile(model, max_memory="1GiB", training=True)
    assert run(fast, tmp_path / "compiled") == pytest.approx(expected, rel=1e-2 if bf16 else 1e-5)
    assert fast.report.peak_bytes
