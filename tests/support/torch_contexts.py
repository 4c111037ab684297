"""Every way in which PyTorch can run, trace or transform a layer. Each gives something to compare.

A context takes a layer with a weight of (16, 32) and a bias, and an input of (2, 4, 32). All hold small
whole numbers, so every product is exact.
"""

import io
from functools import partial

import torch
from torch import func, nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

# By name: the context, whether it runs with gradients, and whether a tuned kernel must serve it.
CONTEXTS = {}
PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)


def context(name, run, grad=False, kernel=False):
    CONTEXTS[name] = run, grad, kernel


def row(**options):
    return lambda run: context(run.__name__.replace("_", " "), run, **options) or run


def within(manager, run=lambda layer, x: layer(x)):
    def inside(layer, x):
        with manager(x):
            return run(layer, x)

    return inside


def with_parameters(layer, x, **parameters):
    return func.functional_call(layer, parameters, (x,))


def gradients(layer, x, run=None):
    y = (layer if run is None else run)(x.requires_grad_())
    return y, torch.autograd.grad(y, (x, *layer.parameters()), y.detach().sgn())


def autocast(x):
    return torch.autocast(x.device.type, torch.bfloat16)


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def on_new_input(trace):
    """A graph that took the product for a constant gives the old input's result."""
    return lambda layer, x: trace(layer, x)(x.flip(0) + 1)


context("no_grad", lambda layer, x: layer(x), kernel=True)
context("inference mode", within(lambda x: torch.inference_mode(), lambda f, x: f(x + 1)), kernel=True)
context("a default device", within(lambda x: torch.device("meta")), kernel=True)
context("gradients", gradients, grad=True, kernel=True)
context("no rows", lambda layer, x: gradients(layer, x[:, :0]), grad=True)
context("one vector", lambda layer, x: gradients(layer, x[0, 0]), grad=True)
context("autocast", within(autocast), kernel=True)
context("autocast of mixed dtypes", within(autocast, lambda layer, x: layer(x.half())), kernel=True)
context("autocast of float64", within(autocast, lambda layer, x: layer.double()(x.double())))
context("autocast with gradients", within(autocast, gradients), grad=True, kernel=True)
context("autocast, compiled", within(autocast, lambda layer, x: compiled(layer)(x.half())), kernel=True)
context("autocast under vmap", within(autocast, lambda layer, x: func.vmap(layer)(x)))
context("mixed dtypes", lambda layer, x: layer(x.double()))
context("a wrong shape", lambda layer, x: layer(x[..., 1:]))
context("relu in place", lambda f, x: gradients(f, x, lambda x: f(x).relu_()), grad=True, kernel=True)
context("vmap", lambda layer, x: func.vmap(layer)(torch.stack([x, -x])))
context("func.grad", lambda layer, x: func.grad(lambda x: layer(x).sum())(x))
context("func.grad of something else", lambda layer, x: func.grad(lambda s: (layer(x) * s).sum())(x[0, 0, 0]))
context("func.jvp", lambda layer, x: func.jvp(layer, (x,), (x + 1,)))
context("func.hessian", lambda layer, x: func.hessian(lambda x: layer(x).square().sum())(x[0, 0]))
context("func.functionalize", lambda layer, x: func.functionalize(layer)(x))
context(
    "batched gradients",
    lambda f, x: torch.autograd.functional.jacobian(f, x[0, :2], vectorize=True),
    grad=True,
)
context("a negated view", lambda layer, x: layer(x._neg_view()))
context("a negated weight", lambda layer, x: with_parameters(layer, x, weight=layer.weight._neg_view()))
context("a negated bias", lambda layer, x: with_parameters(layer, x, bias=layer.bias._neg_view()))
context("a zero tensor", lambda layer, x: layer(torch._efficientzerotensor(x.shape, device=x.device)) + 1)
context("sparse", lambda layer, x: layer(x.flatten(0, 1).to_sparse()))
context("sparse rows", lambda layer, x: layer(x.flatten(0, 1).to_sparse_csr()))
context("quantized", lambda layer, x: layer(torch.quantize_per_tensor(x, 1.0, 0, torch.qint8)))
context("meta", lambda layer, x: described(layer.to("meta")(x.to("meta"))))
if hasattr(torch.jit, "script"):  # later releases have no TorchScript
    context("jit.trace", on_new_input(lambda layer, x: reloaded(torch.jit.trace(layer, x))))
    context("jit.script", on_new_input(lambda layer, x: reloaded(torch.jit.script(layer))))
context("fx", on_new_input(lambda layer, x: torch.fx.symbolic_trace(layer)))
context("make_fx", on_new_input(lambda layer, x: make_fx(layer)(x)))
context("make_fx before dispatch", on_new_input(lambda layer, x: make_fx(layer, pre_dispatch=True)(x)))
context("export", on_new_input(lambda layer, x: torch.export.export(layer, (x,)).module()), kernel=True)
context(
    "strict export",
    on_new_input(lambda layer, x: torch.export.export(layer, (x,), strict=True).module()),
    kernel=True,
)
context("compile", lambda layer, x: gradients(layer, x, compiled(layer)), grad=True, kernel=True)
context("compile for any size", lambda layer, x: compiled(layer, dynamic=True)(x), kernel=True)
context("compiled jvp", lambda layer, x: compiled(lambda x: func.jvp(layer, (x,), (x + 1,)))(x))
context("compiled func.grad", lambda layer, x: compiled(func.grad(lambda x: layer(x).sum()))(x))
context("compiled vmap", lambda layer, x: compiled(func.vmap(lambda x: layer(x)))(x))
context("a wrapper, compiled", lambda layer, x: compiled(layer)(TwoTensor(x, -x)).b)
context("a wrapper as input", lambda layer, x: layer(TwoTensor(x, -x)).b)
for reentrant in (False, True):

    def checkpointed(layer, x, reentrant=reentrant):
        checkpoint.checkpoint(layer, x.requires_grad_(), use_reentrant=reentrant).relu().sum().backward()
        return x.grad, layer.weight.grad, layer.bias.grad

    context(f"checkpoint, reentrant={reentrant}", checkpointed, grad=True, kernel=True)


class Tagged(torch.Tensor):
    pass


for name in ("weight", "bias"):

    def wrapped(layer, x, name=name):
        value = getattr(layer, name).detach()
        return with_parameters(layer, x, **{name: TwoTensor(value, -value)}).b

    def tagged(layer, x, name=name):
        return described(with_parameters(layer, x, **{name: getattr(layer, name).as_subclass(Tagged)}))

    def dual(layer, x, name=name):
        with forward_ad.dual_level():
            value = getattr(layer, name).detach()
            y = with_parameters(layer, x, **{name: forward_ad.make_dual(value, value + 1)})
            return tuple(forward_ad.unpack_dual(y))

    context(f"a wrapper as {name}", wrapped)
    context(f"a subclass as {name}", tagged)
    context(f"a dual {name}", dual)
context("a subclass as input", lambda layer, x: described(layer(x.as_subclass(Tagged))))

if hasattr(torch.Tensor, "refine_names"):  # later releases have no named tensors
    context("named", lambda layer, x: str(layer(x.refine_names("batch", "row", None)).names))


def described(tensor):
    return f"{type(tensor)} {tensor.shape} {tensor.dtype} {tensor.device}"


def reloaded(module):
    torch.jit.save(module, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


@row(grad=True)
def a_dual_input(layer, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x + 1))))


@row(grad=True, kernel=True)
def double_backward(layer, x):
    (first,) = torch.autograd.grad(layer(x.requires_grad_()).square().sum(), x, create_graph=True)
    return torch.autograd.grad(first.sum(), (x, *layer.parameters()))


@row(grad=True, kernel=True)
def overwriting_an_input_that_no_gradient_needs(layer, x):
    copy = x.requires_grad_() + 0
    y = layer.requires_grad_(False)(copy)
    copy.zero_()
    return torch.autograd.grad(y.sum(), x)


@row(kernel=True)
def a_result_changed_in_place_with_gradients(layer, x):
    y = layer(torch.cat([x, x], -1)[..., ::2])
    with torch.enable_grad():
        return torch.autograd.grad(y.mul_(layer.bias).sum(), layer.bias)


@row(grad=True)
def complex_gradients(layer, x):
    layer.weight, layer.bias = (nn.Parameter(each * (3 + 4j)) for each in (layer.weight, layer.bias))
    x = x * (1 - 2j)
    y = layer(x.requires_grad_().conj())
    return y, torch.autograd.grad(y, (x, *layer.parameters()), torch.full_like(y, 1 + 1j))


@row()
def jagged(layer, x):
    return layer(torch.nested.nested_tensor([x[0], x[1, :3]], layout=torch.jagged)).unbind()


@row()
def nested(layer, x):
    return layer(torch.nested.nested_tensor([x[0], x[1, :3]])).unbind()


@row()
def fake_tensors(layer, x):
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        return described(layer(mode.from_tensor(x))) + described(layer(x))


@row()
def a_function_mode(layer, x):
    class Negating(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            return -result if function is nn.functional.linear else result

    with Negating():
        return layer(x)


@row()
def a_dispatch_mode(layer, x):
    class Negating(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            return -result if function in PRODUCTS else result

    with Negating():
        return layer(x)


@row(grad=True)
def selective_checkpoint(layer, x):
    contexts = partial(checkpoint.create_selective_checkpoint_contexts, list(PRODUCTS))
    return gradients(
        layer, x, partial(checkpoint.checkpoint, layer, use_reentrant=False, context_fn=contexts)
    )


@row(grad=True)
def the_flop_counter(layer, x):
    with FlopCounterMode(display=False) as counter:
        layer(x).sum().backward()
    return counter.get_total_flops()


@row(kernel=True)
def the_profiler(layer, x):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        y = layer(x)
    return y, any(event.name in ("aten::linear", "metasched::matmul") for event in profile.events())


@row()
def a_distributed_weight(layer, x):
    from torch import distributed
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
    from torch.testing._internal.distributed.fake_pg import FakeStore

    # One rank exchanges nothing, so it needs no real backend.
    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh(x.device.type, (1,))
        return parallelize_module(layer, mesh, ColwiseParallel(), src_data_rank=None)(x) + 0
    finally:
        distributed.destroy_process_group()
