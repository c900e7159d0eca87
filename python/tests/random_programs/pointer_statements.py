"""Statements that get at a tensor's bytes past the dispatcher: escaped pointers, NumPy's buffers and custom ops."""

from random_programs.builder import is_contiguous, is_writable, kind
from random_programs.tensor_statements import GENERATOR


def escape(b):
    t = b.tensor(is_contiguous if b.chance(0.5) else is_writable)
    # A capsule holds the tensor and not its storage, so set_() on the same tensor would leave it dangling.
    forms = [("t", f"torch.from_dlpack({t}.detach())")]
    if b.on_cpu:
        forms += [("a", f"{t}.numpy()"), ("a", f"numpy.from_dlpack({t}.detach())")]
    if b[t].is_contiguous():
        forms += [("p", f"Pointer({t})")] * 2
    letter, expression = b.one_of(*forms)
    b.note_escape(t)
    return b.assign(expression, letter, pins=1)


@kind(4, share=0.25)
def escaped_pointer(b):
    name = b.find("ap")
    if name is None or b.chance(0.3):
        escape(b)
    elif name[0] == "p":
        b.emit(b.one_of(f"{name}.array *= {b.scalar()}", f"{name}.array[::2] = {b.scalar()}", f"read({name})"))
    elif b.chance(0.2):
        b.assign(f"torch.from_numpy({name}).to(device)")
    elif b[name].flags.writeable:
        b.emit(b.one_of(f"{name} += {b.scalar()}", f"{name}[-1] = {b.scalar()}", f"read({name})"))


def batch_from_numpy(b):
    """An expression for the next batch, which often reuses the buffer of an earlier one."""
    array = b.find("a", lambda name: b[name].shape[1:] == (b.width,) and len(b[name]) > 1 and b[name].flags.writeable)
    if array is not None and b.chance(0.8):
        b.emit(f"refill({array}, {b.number(0, 999)})")
    else:
        array = b.assign(f"numpy_buffer({b.rows()}, {b.width}, {b.number(0, 999)})", "a")
    return f"torch.from_numpy({array}).to(device)"


@kind(3, share=0.35)
def numpy_input(b):
    b.assign(batch_from_numpy(b) + b.one_of("", ".sin()", ".clone()", " * 2"))


def call_functional_op(b, prefix):
    t = b.tensor()
    name = b.one_of("blend", "sine_and_sum", "negate_by_pointer")
    if prefix:
        b.emit(f'remat.allow_recompute("random_programs::{prefix}{name}")')
    if name == "sine_and_sum":
        b.emit(f"{b.new_name()}, {b.new_name()} = {prefix}{name}({t})")
    else:
        b.assign(f"{prefix}{name}({t}, {b.partner(t)})" if name == "blend" else f"{prefix}{name}({t})")


@kind(3, share=0.3)
def custom_op(b):
    choice = b.number(0, 6)
    if choice == 0:
        b.assign(f"noisy({b.tensor()})", spoils=(GENERATOR,))
    elif choice == 1:
        t = b.tensor(is_writable)
        b.emit(f"decay_({t}, {b.partner(t, apart_from=[t])})", spoils=(t,))
    elif choice == 2:
        t = b.tensor(is_contiguous)
        b.assign(f"halve_by_pointer_({t})", spoils=(t,))
    elif choice == 3:
        b.assign(f"allocate_between_pointers({b.tensor()})", pins=1)
    else:
        call_functional_op(b, "")


@kind(2, share=0.25)
def recomputable_custom_op(b):
    call_functional_op(b, "pure_")
