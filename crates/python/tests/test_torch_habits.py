"""Forward passes that a careless record would get wrong."""

import collections
import contextlib
import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from torch_models import LAST, Net, assert_agree, assert_agree_at, in_pytorch

from conv_gemm.torch import optimize


def added_to_an_alias(m, x):
    alias = y = m.a(x)
    y += x
    return m.b(alias)


def input_changed_before_the_sum(m, x):
    y = m.a(x)
    x *= 2
    return y + x


def changed_through_a_reshape(m, x):
    y = m.a(x)
    y.flatten(1)[:, ::3] = 0
    return m.b(y)


def counted(m, x):
    m.calls += 1
    return m.a(x) * m.calls


def summed_in_a_buffer(m, x):
    m.total += 1
    return m.a(x) * m.total


def summed_in_a_new_tensor(m, x):
    total = torch.zeros(2, 8, 10, 10)
    total += m.a(x)
    return total


def sets_an_attribute_of_a_part(m, x):
    m.a.padding = (int(x.sum() > 0),) * 2
    return m.a(x)


def pads_by_the_size(m, x):
    size = first = x.shape[-1]
    size += 1
    return m.a(F.pad(x, (0, size - first)))


def changed_through_a_property(m, x):
    y = m.a(x)
    turned = y.mT
    turned *= 2
    return y


def remembers(m, x):
    before, m.memory.last = m.memory.last, x.mean()
    m.memory.counts[0] += 1
    return m.a(x) * before + m.memory.counts[0] * m.memory.dice.random()


def asks_for_a_rank(m, x):
    y = m.a(x[0])
    return y[None] if y.dim() == 3 else -y


def changed_through_a_named_result(m, x):
    largest = alias = m.a(x).max(1).values
    alias += 1
    return largest


def weights_changed_in_place(m, x):
    weight = m.a.weight - m.a.weight.mean()
    y = F.conv2d(x, weight)
    weight *= 2
    return y + F.conv2d(x, weight)


def filled_part_by_part(m, x):
    result = torch.ones(x.shape)
    view = result[:, :4]
    result[:, 2:] = m.a(x)[:, 2:]
    return view * 2


def changes_its_data(m, x):
    y = m.a(x)
    y.data.mul_(2)
    return m.b(y).relu_(), y


def counts_outside(m, x):
    COUNTS[m] = COUNTS.get(m, 0) + 1
    return m.a(x) * COUNTS[m]


def recovers(m, x):
    y = m.a(x)
    try:
        return y * torch.linalg.cholesky(x[0, 0, :1, :1])
    except RuntimeError:
        return -y


def adds_to_an_array(m, x):
    total = torch.as_tensor(np.zeros(8, "f4"))
    total += m.a(x).mean((0, 2, 3))
    return total


def changes_an_input_before_a_mask(m, x):
    x.mul_(2)
    return m.a(x), m.linear(x.movedim(1, -1)[x[:, 0] > 4.5])


COUNTS = {}
Pair = collections.namedtuple("Pair", "first second")

TRAPS = {
    "an error that is caught": recovers,
    "an array": adds_to_an_array,
    "a changed input and a mask": changes_an_input_before_a_mask,
    "a named tuple": lambda m, x: (pair := Pair(m.a(x), x), torch.cat(pair, 1)),
    "a squeezed rank": lambda m, x: m.a(x) * x.squeeze().dim(),
    "a size in a tensor": lambda m, x: F.pad(m.a(x), (0, (x[0, 0, 0, :1] > 0).long())),
    "a pool into a tensor": lambda m, x: (F.avg_pool2d(m.a(x).detach(), 1, out=(out := torch.zeros(x.shape))) + 1, out),
    "a named result": changed_through_a_named_result,
    "weights changed in place": weights_changed_in_place,
    "a filled tensor": filled_part_by_part,
    "changed data": changes_its_data,
    "a global counter": counts_outside,
    "questions with is": lambda m, x: m.a(x) if x.is_cuda is False and x.grad_fn is None else m.b(x),
    "the exact type": lambda m, x: m.a(x) if type(m.b(x)) is torch.Tensor else -x,
    "the strides": lambda m, x: m.a(x) if m.b(x).is_contiguous() else -x,
    "NumPy": lambda m, x: m.a(x) * float(x.detach().numpy().flat[0]) + torch.from_numpy(x.detach().numpy() + 1),
    "a negative base": lambda m, x: m.a(x) * (-1) ** torch.arange(x.shape[-1]),
    "a complex type": lambda m, x: (z := torch.exp(1j * m.a(x))) * torch.tensor(1 + 2j).to(z.dtype),
    "a negated view": lambda m, x: m.a(torch.complex(x, x).conj().imag),
    "a scale that is no flag": lambda m, x: F.elu_(m.a(x), 1.0, 2.0),
    "a rounded quotient": lambda m, x: torch.div(m.a(x) * 0 + 7, 2, rounding_mode="floor"),
    "a mask's count": lambda m, x: m.a(x) * len(x[x > 0]),
    "a count of places": lambda m, x: m.a(x) * torch.where(x > 0)[0].shape[0],
    "NumPy's noise": lambda m, x: m.a(x) + np.random.rand(),
    "masked values": lambda m, x: m.a(x)[x > 0],
    "a constant result": lambda m, x: (m.a(x), torch.ones(3), m.gain),
    "a loop over the batch": lambda m, x: sum(m.a(image[None]) for image in x),
    "cat along the width": lambda m, x: m.b(torch.cat([m.a(x), x], 3)),
    "linear along the width": lambda m, x: m.b(m.linear(m.a(x)[..., :8].contiguous())),
    "dropout that is on": lambda m, x: F.dropout(m.a(x)),
    "autocast within": lambda m, x: torch.autocast("cpu", enabled=False)(m.a)(x),
    "a changed property": changed_through_a_property,
    "a memory": remembers,
    "a rank": asks_for_a_rank,
    "a closure": lambda m, x: m.through(x),
    "a size in a set": lambda m, x: m.a(x) if x.shape[-1] in {10, 12} else m.b(x),
    "a type by identity": lambda m, x: m.a(x) if x.sort()[0].dtype is torch.float32 else m.b(x),
    "a bare assertion": lambda m, x: m.a(x) + np.sqrt(2) * (torch._assert(x.dim() == 4, "") or x),
    "cast weights": lambda m, x: F.conv2d(m.a(x).relu(), m.b.weight.to(x.dtype).type_as(x)),
    "a turned residual": lambda m, x: (x.transpose(2, 3) + m.a(x)).transpose(2, 3).contiguous().view(-1),
    "attention": lambda m, x: m.encoder(m.a(x).flatten(2).transpose(1, 2)),
    "an alias": added_to_an_alias,
    "a changed input": input_changed_before_the_sum,
    "a changed view": changed_through_a_reshape,
    "a counter": counted,
    "a buffer": summed_in_a_buffer,
    "a new tensor": summed_in_a_new_tensor,
    "a changed part": sets_an_attribute_of_a_part,
    "a size": pads_by_the_size,
    "noise": lambda m, x: m.a(x) + torch.randn(10),
    "a type": lambda m, x: m.a(x) if isinstance(x, torch.Tensor) else m.b(x),
    "a branch": lambda m, x: m.a(x) if x.sum() > 0 else m.b(x),
    "a branch with its own call": lambda m, x: F.conv2d(x, m.a.weight.flip(0)) if x.shape[0] > 1 else x,
    "two readers": lambda m, x: {"both": [F.relu(y := m.a(x)), y]},
    "a view": lambda m, x: F.max_pool2d(m.b(m.a(x.contiguous())), 2).view(-1, 5),
    "a view of pixels": lambda m, x: m.b(m.a(x.contiguous(memory_format=LAST))).permute(0, 2, 3, 1).view(-1, 8),
    "a small residual": lambda m, x: m.b(m.a(x) + x.mean((2, 3), keepdim=True)),
    "a large residual": lambda m, x: m.a(F.adaptive_avg_pool2d(x, 1)) + x,
    "a wider residual": lambda m, x: m.a(x) + x.double(),
    "a weighted residual": lambda m, x: torch.add(m.a(x), x, alpha=0.5),
    "a number as residual": lambda m, x: m.a(x) + x.shape[1] / x.amax().item(),
    "a gain along the width": lambda m, x: m.valid(x) * m.gain.flatten(),
    "a module that reads sizes": lambda m, x: m.b(m.instance_norm(m.a(x))),
    "no batch": lambda m, x: F.relu(m.b(m.a(x[0]))),
}


@pytest.mark.parametrize("trap", TRAPS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_forward_pass_keeps_its_meaning_and_its_layers_still_move(trap, mode):
    with mode():
        check_trap(trap)


def check_trap(trap):
    model, x = Net(TRAPS[trap]), torch.randn(2, 8, 10, 10)
    fast = optimize(model)
    for images in (x, -x, x.contiguous(memory_format=LAST), -x, x, x, x):
        assert_agree(fast, model, images)
    left = in_pytorch(fast, x)
    assert in_pytorch(model, x) and not left
    for images in (torch.randn(2, 8, 12, 13), torch.randn(3, 8, 10, 10), torch.randn(1, 8, 10, 10), x):
        try:
            copy.deepcopy(model)(images.clone())
        except RuntimeError:
            with pytest.raises(RuntimeError):
                fast(images.clone())
        else:
            assert_agree(fast, model, images)


parts = st.sampled_from([slice(None), slice(1, None), slice(-1), slice(1, 2), slice(None, None, 2), 0, None, [0]])
axis = st.integers(-3, 2)
views = st.one_of(
    st.tuples(st.just("__getitem__"), st.lists(parts, max_size=3).map(lambda index: (slice(None), *index))),
    st.tuples(st.just("__getitem__"), parts.map(lambda part: (..., part))),
    st.tuples(st.sampled_from(["chunk", "split"]), st.integers(1, 3), axis),
    st.tuples(st.sampled_from(["transpose", "movedim", "flatten"]), axis, axis),
    st.tuples(st.sampled_from(["squeeze", "unsqueeze"]), axis),
)


@settings(max_examples=200)
@given(st.lists(views, min_size=1, max_size=3), st.lists(st.tuples(*[st.integers(1, 4)] * 3), min_size=3, max_size=3))
def test_the_engine_looks_through_any_views(program, sizes):
    def forward(m, x):
        y = m.a(x)
        for name, *options in program:
            with contextlib.suppress(IndexError, RuntimeError):
                y = getattr(y, name)(*options)
            y = y[-1] if isinstance(y, tuple) else y
        return y.tanh()

    fast = optimize(model := Net(forward))
    for batch, height, width in sizes:
        x = torch.randn(batch, 8, height, width)
        torch.testing.assert_close(fast(x), model(x).detach())


@pytest.mark.parametrize("is_traceable", [True, False])
def test_weights_from_the_data_stay_in_pytorch(is_traceable):
    model = Net(lambda m, x: F.conv2d(x, m.a.weight * (x.mean() if is_traceable else float(x.mean()))))
    fast = optimize(model)
    for _ in range(3):
        assert_agree(fast, model, torch.randn(1, 8, 5, 5))
    assert ("its weights depend on the input" if is_traceable else "runs part by part") in repr(fast)


def changed_view(m, x, y):
    x[:, ::2].neg_()
    return x


def added_in_place(m, x, y):
    x += y.clone()
    return x


STEPS = [
    lambda m, x, y: m.a(x),
    lambda m, x, y: m.b(x) + y,
    lambda m, x, y: y + torch.tanh(m.norm(m.a(x))),
    lambda m, x, y: m.a(x).add_(y).relu_(),
    lambda m, x, y: F.leaky_relu(x, inplace=True),
    lambda m, x, y: x * y.mean((2, 3), keepdim=True).sigmoid(),
    lambda m, x, y: x * y.mean((2, 3), keepdim=True).sigmoid().expand_as(x),
    lambda m, x, y: F.adaptive_max_pool2d(x, (1, x.shape[3])).expand(y.shape) + y.tanh() ** 2,
    lambda m, x, y: m.wide(torch.cat([x, y], 1)),
    lambda m, x, y: torch.cat([x, m.b(y)], 1)[:, 4:12],
    lambda m, x, y: torch.cat(x.chunk(2, 1)[::-1], 1),
    lambda m, x, y: F.avg_pool2d(x, 3, 1, 1),
    lambda m, x, y: F.group_norm(x, 2, eps=0.1),
    lambda m, x, y: F.interpolate(F.adaptive_max_pool2d(x, 1), y.shape[2:]),
    lambda m, x, y: m.linear(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2),
    lambda m, x, y: m.linear(x.flatten(2).transpose(1, 2)).transpose(1, 2).reshape(x.shape),
    lambda m, x, y: m.a(x.transpose(2, 3)).transpose(2, 3),
    lambda m, x, y: x.contiguous(),
    lambda m, x, y: x.contiguous(memory_format=LAST),
    lambda m, x, y: x.detach(),
    lambda m, x, y: x.clone(),
    lambda m, x, y: F.dropout(x.float(), training=False),
    lambda m, x, y: x.sin(),
    changed_view,
    added_in_place,
    lambda m, x, y: m.a(x) if x.shape[-1] % 2 else y,
    lambda m, x, y: m.b(y) if x.is_contiguous() else x,
    lambda m, x, y: m.b(y) if x.flatten()[0] > 0.123 else x,
]
STRIDES = [
    lambda x: x,
    lambda x: x.contiguous(memory_format=LAST),
    lambda x: x.transpose(2, 3).contiguous().transpose(2, 3),
    lambda x: x.repeat_interleave(2, 3)[..., ::2],
    lambda x: torch.cat([x, x], 1).contiguous(memory_format=LAST)[:, :8],
]
earlier = st.integers(1, 4)
programs = st.lists(st.tuples(st.sampled_from(STEPS), earlier, earlier), min_size=1, max_size=9)
sizes = st.tuples(st.integers(1, 3), st.sampled_from([1, 2, 7]), st.sampled_from([1, 4, 5, 40]))


@settings(max_examples=120)
@given(programs, earlier, st.sampled_from(STRIDES), st.lists(sizes, min_size=3, max_size=4), st.integers(1, 5))
def test_any_module_has_pytorchs_values_strides_and_effects(program, also, with_strides, sizes, threads):
    def forward(m, x):
        values = [x, m.b(x)]
        for step, first, second in program:
            values.append(step(m, values[-first % len(values)], values[-second % len(values)]))
        return values[-1], values[-also % len(values)]

    torch.manual_seed(1)
    fast, before = optimize(model := Net(forward)), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        for batch, height, width in [*sizes, sizes[0]]:
            assert_agree(fast, model, with_strides(torch.randn(batch, 8, height, width)), 3e-4)
    finally:
        torch.set_num_threads(before)


def test_a_misfit_does_not_change_the_input_twice():
    fast = optimize(model := Net(lambda m, x: m.valid(x[..., :8].contiguous().add_(1))))
    for shape in (2, 8, 5, 10), (2, 8, 3, 8):
        assert_agree(fast, model, torch.randn(shape))


def test_the_storage_offset_is_no_size():
    fast = optimize(model := Net(lambda m, x: m.a(x.as_strided(x.shape, x.stride(), x.storage_offset()))))
    for x in torch.randn(3, 8, 5, 5).split(1):
        torch.testing.assert_close(fast(x), model(x).detach())


def test_a_channel_of_an_expanded_input_may_be_changed():
    def forward(m, x):
        x[:, 0].mul_(2)
        return m.a(x)

    fast, grey = optimize(model := Net(forward)), torch.randn(1, 1, 5, 5)
    with torch.no_grad():
        torch.testing.assert_close(*(module(grey.clone().expand(1, 8, 5, 5)) for module in (fast, model)))


def test_an_argument_may_hold_itself():
    tree = {"children": []}
    tree["children"].append({"parent": tree})
    fast = optimize(model := Net(lambda m, x, tree: m.a(x) * len(tree["children"])))
    assert_agree(fast, model, torch.randn(1, 8, 4, 4), tree=tree)


def test_a_write_may_reach_a_result_only_at_a_new_size():
    def forward(m, x):
        skip = m.a(x)
        y = skip.sin()
        skip[..., :8].contiguous().add_(1)
        return m.b(y) + skip

    assert_agree_at(Net(forward), 10, 8, 9)
