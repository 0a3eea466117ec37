"""`outputs` names the fields of a result that are wanted."""

import collections
import dataclasses

import pytest
import torch
import transformers

import autochunk
from support import Function, assert_matches

Pair = collections.namedtuple("Pair", "a b")


@dataclasses.dataclass
class Fields:
    a: object
    b: object


@pytest.mark.parametrize(
    ("make", "name"),
    [(Pair, "b"), (Fields, "b"), (lambda a, b: {"a": a, "b": b}, "b"), (lambda *x: x, 1)],
)
def test_the_other_fields_are_none(make, name):
    fast, x = autochunk.compile(lambda x: make(x.svd(), -x), outputs=[name]), torch.randn(3, 3)
    assert_matches(fast(x), make(None, -x))


@pytest.mark.slow
def test_a_step_never_holds_the_logits():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=4096, num_hidden_layers=1, **sizes)
    model, ids = transformers.LlamaForCausalLM(config), torch.randint(4096, (1, 256))
    fast = autochunk.compile(model, max_memory="2MiB", training=True, outputs=["loss"])
    with torch.enable_grad():
        ours, theirs = (x(ids, labels=ids) for x in (fast, model))
        assert theirs.logits.nbytes > fast.report.peak_bytes
        assert (type(ours), list(ours), ours.logits) == (type(theirs), ["loss"], None)
        steps = [
            (x.loss, torch.autograd.grad(x.loss, model.lm_head.weight)) for x in (ours, theirs)
        ]
    assert_matches(*steps)
    with pytest.raises(ValueError, match=r"names \['loss'\], but the model returns \['logits'"):
        fast(ids)


def test_other_methods_return_everything_and_bad_names_are_refused():
    class Model(Function):
        def twice(self, x):
            return x, 2 * x

    x = torch.ones(2)
    fast = autochunk.compile(Model(torch.neg), outputs=["loss"])
    assert_matches(fast.twice(x), (x, 2 * x))
    with pytest.raises(ValueError, match="but the model returns a tensor"):
        fast(x)
    for outputs, error in (("loss", TypeError), ([1.5], TypeError), ([], ValueError)):
        with pytest.raises(error, match="outputs"):
            autochunk.compile(torch.neg, outputs=outputs)
