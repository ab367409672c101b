"""What is known of PyTorch's operators by their names: which change a tensor, and what they make of its layout.

Any other is taken to depend on the layout, and to give a view of its operands.
"""

from typing import Any

from torch import Tensor
from torch.fx import Node


def _each_rank(*names: str) -> set[str]:
    return {f"{name}{rank}d" for name in names for rank in (1, 2, 3)}


CONVOLUTIONS = _each_rank("conv", "conv_transpose")
ELEMENT_WISE = {
    *("add", "sub", "mul", "div", "truediv", "neg", "abs", "pow", "sqrt", "rsqrt", "square", "exp", "log", "sin"),
    *("relu", "relu6", "leaky_relu", "prelu", "elu", "selu", "celu", "gelu", "silu", "mish", "softplus", "cos"),
    *("sigmoid", "tanh", "hardtanh", "hardswish", "hardsigmoid", "clamp", "clip", "clamp_min", "maximum", "minimum"),
    "batch_norm",
}
# These give a new tensor of the same rank, in the layout of their operands.
KEEP_LAYOUT = {
    *ELEMENT_WISE,
    *_each_rank("max_pool", "avg_pool", "adaptive_avg_pool", "adaptive_max_pool"),
    *("cat", "concat", "concatenate", "pad", "interpolate", "pixel_shuffle", "pixel_unshuffle", "group_norm"),
}
# Channels last, PyTorch's norms lose digits where the mean is far above the spread, and its resizing picks other pixels.
MIND_LAYOUT = {"batch_norm", "group_norm", "interpolate"}
# These give a new contiguous tensor, whatever the layout.
RESET_LAYOUT = {"mean", "sum", "amax", "amin", "var", "std", "softmax", "log_softmax", "layer_norm", "linear"}
_ALLOCATE = KEEP_LAYOUT | RESET_LAYOUT | CONVOLUTIONS
_KEEP_RANK = {"permute", "transpose", "contiguous", "clone", "layer_norm", "linear"}
_QUESTIONS = {"size", "dim", "numel", "item"}
_PROPERTIES = {"shape", "ndim", "dtype", "device"}


def _spelling(node: Node) -> str | None:
    if node.op == "call_method":
        return str(node.target)
    home = getattr(node.target, "__module__", None) or ""
    is_known = home.split(".")[0] in ("torch", "_operator", "builtins", "conv_gemm") and not home.startswith(
        "torch._ops"
    )
    return getattr(node.target, "__name__", None) if node.op == "call_function" and is_known else None


def name_of(node: Node) -> str:
    """The same for a function, a method, an operator and their forms in place. It is empty for all else."""
    return (_spelling(node) or "").removesuffix("_")


def constant(value: Any) -> Tensor | None:
    """The value of a tensor that does not depend on the inputs."""
    return value.meta.get("constant") if isinstance(value, Node) else None


def asks_no_values(node: Node) -> bool:
    """Whether it is a size or the like, or computed from such."""
    return bool(node.meta.get("is_number"))


def is_number(node: Node) -> bool:
    """Works `asks_no_values` out for a new node."""
    name, operands = _spelling(node), node.all_input_nodes
    if name in _QUESTIONS or (name == "getattr" and node.args[1] in _PROPERTIES):
        return True
    return getattr(node.target, "__module__", None) == "_operator" and all(map(asks_no_values, operands))


def changed_by(node: Node) -> list[Node]:
    """The tensors that it writes to, or may."""
    if node.op not in ("call_function", "call_method"):
        return []
    name = _spelling(node)
    if name is None or node.kwargs.get("out") is not None:
        return node.all_input_nodes
    in_place = name.endswith("_") and not name.endswith("__") and name not in ("and_", "or_")
    if not (in_place or "setitem" in name or node.kwargs.get("inplace")):
        return []
    several = node.args[0] if node.args and isinstance(node.args[0], list | tuple) else node.all_input_nodes[:1]
    return [tensor for tensor in several if isinstance(tensor, Node)]


def is_new(node: Node) -> bool:
    """Whether nothing that is still in use shares its memory."""
    return name_of(node) in _ALLOCATE and could_be_pure(node)


def could_be_pure(node: Node) -> bool:
    """Whether nothing sees what it changes, except through its result."""
    if "could_be_pure" not in node.meta:
        node.meta["could_be_pure"] = all(
            is_new(tensor) and all(user is node or (user < node and _only_reads(user)) for user in tensor.users)
            for tensor in changed_by(node)
        )
    return bool(node.meta["could_be_pure"])


def _only_reads(node: Node) -> bool:
    return asks_no_values(node) or (name_of(node) in _ALLOCATE and not changed_by(node))


def is_barrier(node: Node) -> bool:
    """Whether it changes what others read, so that no work may move past it."""
    changed = changed_by(node)
    has_others = any(user is not node and not asks_no_values(user) for tensor in changed for user in tensor.users)
    return has_others or not could_be_pure(node)


def viewed_constant(node: Node) -> bool:
    """Whether it may be a view of a constant."""
    while node.op != "get_attr":
        if (name_of(node) in _ALLOCATE and not changed_by(node)) or not node.all_input_nodes:
            return False
        node = node.all_input_nodes[0]
    return True


def rank_of(node: Any) -> int | None:
    """How many axes it has, if that is known."""
    return node.meta.get("rank") if isinstance(node, Node) else 0


def new_rank(node: Node) -> int | None:
    """Works `rank_of` out for a new node."""
    name = name_of(node)
    ranks = [rank_of(operand) for operand in node.all_input_nodes]
    known = [rank for rank in ranks if rank is not None]
    if name in CONVOLUTIONS:
        # If this is wrong and the model asks for a rank, the chain gives the graph up.
        return ranks[0] or int(name[-2]) + 2
    if name in ELEMENT_WISE - {"batch_norm", "prelu"}:
        return max(known) if known == ranks else None
    if name in ("cat", "concat", "concatenate"):
        return max(known, default=None)
    if name in KEEP_LAYOUT or name in _KEEP_RANK:
        return ranks[0]
    return None


def new_type(node: Node) -> Any:
    """Its type, if it is known to be a tensor of floats on the CPU."""
    name = name_of(node)
    types = {operand.meta.get("dtype") for operand in node.all_input_nodes if not asks_no_values(operand)}
    is_kept = name in KEEP_LAYOUT | _KEEP_RANK | CONVOLUTIONS | {"reshape", "flatten", "squeeze", "unsqueeze"}
    dtype = types.pop() if is_kept and len(types) == 1 else None
    return dtype if dtype and dtype.is_floating_point else None
