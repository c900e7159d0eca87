"""Makes the program of a seed."""

from random_programs import module_statements, pointer_statements, tensor_statements  # noqa: F401  # They fill KINDS.
from random_programs.builder import KINDS, Builder
from random_programs.interpreter import is_generator_state


def generate(plain, seed, left_out=()):
    """Appends the statements to a plain run. Leaving a kind out changes only the programs that would have had it."""
    b = Builder(seed, plain)
    # Each program uses only some kinds, so that those meet each other often.
    names = [name for name, (_, _, share) in sorted(KINDS.items()) if b.chance(share)]
    length = b.number(40, 100) if b.chance(0.01) else b.number(3, 22)
    for name in b.random.choices(names, [KINDS[name][1] for name in names], k=length):
        if name not in left_out:
            KINDS[name][0](b)
    live = [name for name in plain.names() if not is_generator_state(name)]
    b.random.shuffle(live)
    for name in live:
        b.emit(f"read({name})")
    b.emit("read(torch.rand(4, device=device))", spoils=(tensor_statements.GENERATOR,))
