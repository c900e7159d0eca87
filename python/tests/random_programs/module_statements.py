"""Statements with modules: backward passes, optimizers, and loops that carry a cache."""

import textwrap

from random_programs.builder import is_matrix, kind
from random_programs.pointer_statements import batch_from_numpy
from random_programs.tensor_statements import GENERATOR, unary


def module(b):
    """It maps rows of the program's width to such rows."""
    if (known := b.find("m")) and b.chance(0.85):
        return known
    square = f"({b.width}, {b.width}, device=device)"
    layers = [f"nn.Linear{square}", b.one_of("nn.GELU()", "nn.Tanh()", "nn.ReLU(inplace=True)")]
    others = [
        f"nn.Linear{square}",
        f"Gate{square}",
        f"SelfAttention{square}",
        f"nn.LayerNorm({b.width}, device=device)",
        f"nn.BatchNorm1d({b.width}, device=device)",
        "RowConvolution(1, 1, 3, padding=1, device=device)",
        "nn.Dropout(0.25)",
        "Negate()",
    ]
    layers += b.random.sample(others, b.number(0, 3))
    mode = ".eval()" if b.chance(0.25) else ""
    return b.assign(f"nn.Sequential({', '.join(layers)}){mode}", "m", spoils=(GENERATOR,))


def batch(b):
    return b.tensor(lambda tensor: is_matrix(tensor) and tensor.shape[1] == b.width and 1 < len(tensor) <= 128)


def forward(b, m):
    """Builds a graph, through that module or through ops alone."""
    # Autograd keeps the very tensor that it is given, and later statements may change that one's shape.
    source = batch_from_numpy(b) if b.chance(0.4) else f"{batch(b)}.detach()"
    if m is None or b.chance(0.4):
        source = b.assign(f"{source}.requires_grad_()", "x")
    if m is None:
        y = b.assign(f"{source}.{unary(b)}.{unary(b)} * {source}", "y")
    else:
        call = f"checkpoint({m}, {source}, use_reentrant=False)" if b.chance(0.1) else f"{m}({source})"
        y = b.assign(call, "y", spoils=(m, GENERATOR))
    b.module_of[y] = m
    b.open_graphs.add(y)
    if b.chance(0.5):
        b.assign(f"{y}.detach()")
    return y


def backward(b, y):
    keeps_graph = b.chance(0.1)
    written = (*(name for name in b.plain.names() if name[0] in "mx"), GENERATOR)
    call = f"{y}.{b.one_of('sum()', 'square().mean()')}.backward({'retain_graph=True' * keeps_graph})"
    # It fails if a statement since the forward pass has written a saved tensor.
    b.emit(f"with reading_errors():\n    {call}", spoils=written)
    has_failed = bool(b.plain.reads[-1])
    if not keeps_graph and not has_failed:
        b.open_graphs.remove(y)
    if not keeps_graph or has_failed:
        b.emit(f"del {y}")


def optimizer(b, m):
    if known := b.find("o", lambda name: b.module_of[name] == m):
        return known
    form = b.one_of("SGD({}, 0.05, {})", "SGD({}, 0.05, momentum=0.9, {})", "AdamW({}, 0.05, {})")
    way = b.one_of("foreach=False", "foreach=True", "fused=True")
    o = b.assign("torch.optim." + form.format(f"{m}.parameters()", way), "o")
    b.module_of[o] = m
    return o


@kind(3, share=0.3)
def forward_or_backward(b):
    if (y := b.find("y")) and b.chance(0.6):
        backward(b, y)
    else:
        forward(b, module(b) if b.chance(0.6) else None)


@kind(2, share=0.15)
def training_step(b):
    m = module(b)
    backward(b, forward(b, m))
    if b.chance(0.2) and b[m][0].weight.grad is not None:
        b.assign(f"{m}[0].weight.grad.detach()")
    if b.chance(0.7):
        o = optimizer(b, m)
        b.emit(f"{o}.step()", spoils=(m, o))
        if b.chance(0.7):
            b.emit(f"{o}.zero_grad({b.one_of('', 'set_to_none=False')})", spoils=(m,))


@kind(1, share=0.03)
def training_loop(b):
    m = module(b)
    o, t = optimizer(b, m), batch(b)
    body = f"{o}.zero_grad()\n{m}({t} + torch.randn_like({t})).square().mean().backward()\n{o}.step()"
    b.emit(f"for _ in range({b.number(2, 5)}):\n{textwrap.indent(body, '    ')}", spoils=(m, o, GENERATOR))


def infer(b, m):
    source = batch_from_numpy(b) if b.chance(0.2) else batch(b)
    t = b.new_name()
    if b.chance(0.8):
        b.emit(f"with torch.no_grad():\n    {t} = {m}({source})", spoils=(m, GENERATOR))
    else:
        b.emit(f"with torch.inference_mode():\n    {t} = {m}({source})\n{t} = {t}.clone()", spoils=(m, t, GENERATOR))


@kind(2, share=0.2)
def inference(b):
    infer(b, module(b))


@kind(2, share=0.15)
def write_weights(b):
    m = module(b)
    w = b.find("w", lambda name: b.module_of[name] == m)
    if w is None and b.chance(0.7):
        weight = f"{m}[0].{b.one_of('weight', 'weight', 'bias')}.detach()"
        form = "{}.numpy()" if b.on_cpu and b.chance(0.7) else "torch.from_dlpack({})"
        w = b.assign(form.format(weight), "w", pins=1)
        b.module_of[w] = m
    if b.chance(0.35):
        backward(b, forward(b, m))
    elif b.chance(0.5):
        infer(b, m)
    writes = [f"{m}[0].weight.data.mul_({b.scalar()})"]
    # Between a forward pass and its backward pass, only ops may write a weight.
    if not any(b.module_of[y] == m for y in b.open_graphs):
        writes += [f"{w} *= {b.scalar()}"] * 4 * (w is not None)
        writes += [f"{m}[0].bias.data.apply_(lambda v: v + 1)"] * b.on_cpu
    passes = [position for position, each in enumerate(b.plain.statements) if ".backward(" in each.source]
    b.emit(b.one_of(*writes), needs=tuple(passes))


@kind(1, share=0.05)
def copy_module(b):
    m = module(b)
    if b.chance(0.5):
        b.assign(f"copy.deepcopy({m})", "m")
    else:
        b.emit(f"load_state({m}, saved_and_loaded({m}.state_dict()))", spoils=(m,))


@kind(1, share=0.12)
def loop_with_a_cache(b):
    m = module(b)
    state = b.assign(f"{batch(b)}[:{b.number(2, 4)}].tanh()")
    caches = [b.assign(f"{state}.{unary(b)}") for _ in range(b.number(1, 2))]
    keys, values = caches[0], caches[-1]
    body = [f"{state} = {m}({state})"]
    body += [f"{cache} = torch.cat([{cache}, {state}.{unary(b)}])" for cache in caches]
    body.append(
        b.one_of(
            f"{state} = ({state} @ {keys}.T).softmax(-1) @ {values}",
            f"{state} = attention({state}, {keys}, {values})",
            f"{state} = ({state} + {values}.mean(0)).tanh()",
        )
    )
    extras = [
        f"{state} = {state} + torch.tensor([_ / 8] * {b.width}, device=device)",
        f"{state} = {state} + torch.from_numpy(numpy_buffer(1, {b.width}, _)).to(device)",
        f"{state} = {state} + {m}[0].weight[{state}.argmax(-1)]",
        f"{state} = {state} + torch.rand_like({state})",
        f"read({state}.max().item())",
    ]
    body += b.random.sample(extras, b.number(0, 2))
    steps = b.number(40, 150) if b.chance(0.04) else b.number(3, 12)
    loop = f"with torch.no_grad():\n    for _ in range({steps}):\n" + textwrap.indent("\n".join(body), " " * 8)
    b.emit(loop, spoils=(m, state, *caches, GENERATOR))
