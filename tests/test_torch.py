"""`tilery.torch.accelerate`, on small models that are built from their configurations."""

import copy
import gc
import io
import pickle
import warnings
import weakref

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import tilery
from tilery import TileryError

TOKENS = torch.arange(24).reshape(2, 12)


def accelerated(model, weights=None):
    return tilery.torch.accelerate(copy.deepcopy(model), weights, quiet=True)


def llama():
    sizes = {"hidden_size": 64, "intermediate_size": 160, "num_attention_heads": 4, "num_hidden_layers": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=99, tie_word_embeddings=True, **sizes))


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=99, n_embd=64, n_layer=2, n_head=4))


def vit():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_hidden_layers": 2}
    return transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, num_labels=40, **sizes))


def mlp():
    return nn.Sequential(nn.Linear(40, 70), nn.GELU(), nn.Linear(70, 33, bias=False))


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.mark.parametrize("build", [llama, gpt2, vit])
def test_models_keep_their_answers(build):
    model, x = build().eval(), torch.randn(2, 3, 32, 32).bfloat16() if build is vit else TOKENS
    narrow = model.bfloat16()
    wide = copy.deepcopy(narrow).float()
    exact = wide(x).logits
    assert_close(accelerated(wide)(x).logits, exact, rtol=1e-4, atol=1e-5)
    ours, eager = ((each(x).logits - exact).norm() for each in (accelerated(narrow), narrow))
    assert ours <= 2 * eager
    assert (accelerated(narrow, "int8")(x).logits - exact).norm() <= 0.05 * exact.norm()


def test_generation_is_unchanged():
    model = llama().eval()
    expected, got = (
        each.generate(TOKENS[:1], max_new_tokens=6, do_sample=False) for each in (model, accelerated(model))
    )
    assert torch.equal(got, expected)


def test_it_says_what_it_converted_and_left(capsys):
    class Own(nn.Linear):
        pass

    normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    parts = {"plain": nn.Linear(4, 4), "own": Own(4, 4), "normed": normed, "meta": nn.Linear(4, 4, device="meta")}
    model = tilery.torch.accelerate(nn.ModuleDict({**parts, "attention": nn.MultiheadAttention(4, 1)}))
    assert capsys.readouterr().err.splitlines() == [
        "tilery: 2 layers (own, normed) left, because it has a class or a forward of its own",
        "tilery: 1 layer (meta) left, because its weight is on meta",
        "tilery: 1 layer (attention.out_proj) left, because its parent reads the weight and never calls it",
        "tilery: 1 layer (plain) packed",
    ]
    assert isinstance(model["plain"], nn.Linear)
    assert isinstance(model["plain"], tilery.torch.Linear)


def test_tied_weights_stay_tied_and_the_rest_are_freed():
    model = llama()
    original = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
    tilery.torch.accelerate(model, quiet=True)
    gc.collect()
    assert original() is None
    assert model.lm_head.weight is model.model.embed_tokens.weight
    first, second = nn.Linear(8, 8), nn.Linear(8, 8)
    second.weight = first.weight
    pair = accelerated(nn.Sequential(first, second))
    assert pair[0].operand is pair[1].operand


def test_hooks_strides_and_autocast():
    model, seen = mlp(), []
    model[0].register_forward_hook(lambda *_: seen.append(1))
    fast, x = accelerated(model), torch.randn(5, 80, 3).transpose(1, 2)[..., ::2]
    assert_close(fast(x), model(x))
    assert len(seen) == 2
    with torch.autocast("cpu"):
        assert_close(fast(x), model(x), rtol=0.05, atol=0.02)


def test_modules_that_read_the_weight():
    encoder, x = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True).eval(), torch.randn(2, 5, 32)
    plain = nn.Linear(32, 20)
    layer = accelerated(plain)
    with warnings.catch_warnings(action="error"):
        assert_close(accelerated(encoder)(x), encoder(x))
        assert (layer.weight.shape, layer.weight.dtype, layer.weight.T.shape) == ((20, 32), torch.float32, (32, 20))
        assert_close(nn.functional.linear(x, layer.weight, layer.bias), plain(x))
    with pytest.warns(RuntimeWarning, match="unpacks it"):
        assert_close(x @ layer.weight.chunk(2)[1].T, x @ plain.weight[10:].T)
    assert layer.weight.tolist() == plain.weight.tolist()


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.mul_(2),
        lambda weight: weight.data.zero_(),
        lambda weight: weight[0].fill_(1),
        lambda weight: weight.__setitem__(0, 1),
        lambda weight: setattr(weight, "data", torch.ones(4, 4)),
        lambda weight: torch.add(torch.ones(4, 4), 1, out=weight),
    ],
)
def test_a_write_to_the_weight_is_never_lost(write):
    with pytest.raises(TileryError, match="cannot be changed in place"):
        write(accelerated(nn.Linear(4, 4)).weight)


@pytest.mark.parametrize("weights", [None, "int8", "mxfp4"])
@pytest.mark.parametrize("build", [llama, gpt2])
def test_state_dict_copies_and_pickles_keep_the_model_whole(build, weights):
    plain = build().eval().bfloat16()
    model = accelerated(plain, weights)
    expected, state = model(TOKENS).logits, model.state_dict()
    assert list(state) == list(plain.state_dict())
    assert all(type(each) is torch.Tensor for each in state.values())
    assert weights or all(torch.equal(state[name], each) for name, each in plain.state_dict().items())
    other = accelerated(build().eval().bfloat16(), weights)
    other.load_state_dict(state)
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for each in (other, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), torch.load(file, weights_only=False)):
        assert torch.equal(each(TOKENS).logits, expected)


def test_save_pretrained(tmp_path):
    model = llama().eval()
    accelerated(model).save_pretrained(tmp_path)
    assert torch.equal(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(TOKENS).logits, model(TOKENS).logits)


def test_loading_reports_what_is_wrong():
    model = accelerated(mlp())
    with pytest.raises(RuntimeError, match=r'Missing key.*"2\.weight"(.|\n)*size mismatch for 0\.weight'):
        model.load_state_dict({"0.weight": torch.ones(3, 3), "0.bias": torch.ones(70)})


def test_changing_type_and_replacing_the_weight():
    plain, x = mlp(), torch.randn(3, 40)
    model = accelerated(plain).bfloat16()
    assert model(x.bfloat16()).dtype == model[2].weight.dtype == torch.bfloat16
    assert_close(model.double()(x.double()), plain.bfloat16().double()(x.double()))
    model[2].weight = nn.Parameter(torch.zeros(33, 70, dtype=torch.float64))
    assert not model(x.double()).any()


@torch.enable_grad()
def test_gradients_are_right_or_refused():
    plain, x = mlp(), torch.randn(2, 3, 40, requires_grad=True)
    model = accelerated(plain)
    with pytest.raises(TileryError, match="no gradients"):
        model(x.detach()).sum().backward()
    model.requires_grad_(False)[0].bias.requires_grad_()
    got, expected = (torch.autograd.grad(each(x).square().sum(), (x, each[0].bias)) for each in (model, plain))
    assert_close(got, expected)


@pytest.mark.parametrize("gradients", [False, True])
def test_compile_takes_the_whole_graph(gradients):
    model = accelerated(llama().eval())
    with torch.set_grad_enabled(gradients):
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        for tokens in (TOKENS, TOKENS[:, :7]):
            assert_close(compiled(tokens, use_cache=False).logits, model(tokens).logits)


def traced(function, example):
    """By TorchScript where PyTorch still has it, and otherwise by its successor."""
    with warnings.catch_warnings(action="ignore"):
        if hasattr(torch.jit, "trace"):
            return torch.jit.trace(function, example)
        module = type("Traced", (torch.nn.Module,), {"forward": lambda _, x: function(x)})()
        return torch.export.export(module, (example,)).module()


def test_matmul_itself_compiles_and_traces():
    w = torch.randn(64, 20)
    quantized = tilery.quantize(w, "mxfp4")

    def function(x):
        return tilery.matmul(x, w, activation="relu") + tilery.matmul(x, quantized, out_dtype=torch.float64)

    x, y = torch.randn(2, 5, 64)
    assert torch.equal(torch.compile(function, fullgraph=True, backend="aot_eager")(x), function(x))
    assert torch.equal(traced(function, x)(y), function(y))


@pytest.mark.parametrize("option", [{"emulate": "haswell"}, {"schedule": {"rows": 2}}])
def test_a_trace_never_drops_an_option(option):
    with pytest.raises(TileryError, match="cannot hold emulate or schedule"):
        traced(lambda x: tilery.matmul(x, x, **option), torch.ones(8, 8))


def test_the_operators_pass_pytorchs_own_checks():
    from tilery.api import torch_operators

    x, w = torch.randn(3, 8), torch.randn(8, 20)
    packed = tilery.pack(w)
    torch.library.opcheck(torch_operators.matmul, (x, w, None, "gelu", "bf16", "exact"))
    with torch.enable_grad():
        torch.library.opcheck(
            torch_operators.matmul_prepared, (x.requires_grad_(), packed.handle, None, None, None, "exact")
        )
    with pytest.raises(TileryError, match="another process"):
        torch_operators.matmul_prepared(x, 1, None, None, None, "exact")


def test_refusals_leave_the_model_as_it_was():
    model = mlp()
    with pytest.raises(TileryError, match="unknown format"):
        tilery.torch.accelerate(model, "int3")
    assert type(model[0]) is nn.Linear
    with pytest.raises(TileryError, match=r"torch\.nn\.Module"):
        tilery.torch.accelerate(torch.ones(2))
