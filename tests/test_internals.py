"""The private names of torch and Pyro: that one file holds them, and that each still works."""

import ast
import re
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoGuide, AutoNormal
from pyro.infer.reparam import LocScaleReparam
from pyro.poutine.messenger import Messenger

from pyro_urcd import internals

PACKAGE = Path(internals.__file__).parent
# What a subclass overrides or inherits, and so uses on `self` or on a copy of it.
HOOKS = {
    torch.distributions.Normal(0.0, 1.0): ["_batch_shape", "_validate_args", "_validate_sample"],
    torch.distributions.Transform: ["_call", "_inverse"],
    torch.nn.Module: ["_load_from_state_dict"],
    AutoGuide(print): ["_create_plates", "_model", "_pyro_name", "_setup_prototype"],
}
PUBLIC = {"_replace", "_asdict", "_getframe"}  # documented, despite the underscore


def private(name):
    return re.fullmatch(r"_[a-zA-Z]\w*", name) and name not in PUBLIC


def test_no_other_file_uses_a_private_name():
    trees = {path: ast.parse(path.read_text("utf-8")) for path in PACKAGE.rglob("*.py")}
    del trees[PACKAGE / "internals.py"]
    hooks, ours = {name for names in HOOKS.values() for name in names}, set()
    for node in (node for tree in trees.values() for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef):
            ours.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            is_own = isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"
            ours.add(node.attr if is_own else getattr(node, "id", ""))
    for path, tree in trees.items():
        for node in ast.walk(tree):
            place = f"{path.name}:{getattr(node, 'lineno', 0)}"
            if isinstance(node, ast.Attribute) and private(node.attr):
                on_self = ast.unparse(node.value) in ("self", "super()", "new")
                assert node.attr in (ours | hooks if on_self else ours - hooks), place
            elif isinstance(node, ast.ImportFrom) and not node.level:
                assert not any(
                    map(private, [*node.module.split("."), *(a.name for a in node.names)])
                ), place
            elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
                assert not private(ast.unparse(node.args[1]).strip("'")), place


@pytest.mark.parametrize(
    ("owner", "name"),
    [(o, n) for o, names in HOOKS.items() for n in names],
    ids=lambda v: v if isinstance(v, str) else "",
)
def test_the_hooks_of_base_classes_exist(owner, name):
    assert hasattr(owner, name)


@pytest.mark.parametrize("place", internals.BATCH_BRANCHES)
def test_the_code_that_may_branch_for_a_batch_exists(place):
    module, _, function = place.rpartition(".")
    source = Path(__import__(module, fromlist=["_"]).__file__).read_text("utf-8")
    assert f"def {function}" in source


def test_all_true_and_under_transform_see_through_vmap():
    seen = []

    def look(x):
        seen.append((internals.under_transform(), bool(internals.all_true(x > 0))))
        return x

    for x in ([1.0, 2.0], [1.0, -2.0]):
        torch.vmap(look)(torch.tensor(x))
    assert seen == [(True, True), (True, False)]
    assert not internals.under_transform()


def test_foreach_operations():
    tensors = [torch.ones(4)]
    internals.foreach_add_(tensors, internals.foreach_mul(tensors, 2.0), alpha=0.5)
    internals.foreach_mul_(tensors, [2.0])
    internals.foreach_lerp_(tensors, [torch.zeros(4)], 0.25)
    assert internals.foreach_norm(tensors)[0] == 6


def test_plain_functions_replace_what_vmap_refuses():
    def run(x):
        return dist.Dirichlet(x, validate_args=False).rsample() + pyro.ops.einsum.torch_log.einsum(
            "a,a->a", x, x
        )

    with internals.plain_functions(torch.log):
        assert torch.vmap(run, randomness="different")(torch.ones(2, 3)).shape == (2, 3)


def test_numpy_generator_is_the_global_one():
    np.random.seed(1)
    assert internals.NUMPY_GENERATOR.rand() == np.random.RandomState(1).rand()


def test_view_base_own_mask_and_parts_of():
    base, transform = torch.ones(3), dist.transforms.AffineTransform(torch.ones(()), 2.0)
    assert internals.view_base(base[1:]) is base
    base[1:].mul_(1)
    assert internals.num_writes(base) == 1
    assert internals.own_mask(dist.Normal(base, 1.0).mask(False).to_event(1)) is False
    assert internals.own_mask(dist.Normal(base, 1.0)) is None
    inverse = transform.inv
    assert any(part is transform for part in internals.parts_of(inverse))
    assert not any(part is inverse for part in internals.parts_of(transform))


def test_validation_is_switched_and_restored():
    before = pyro.settings.get()
    with internals.validation(False):
        law = dist.Normal(0.0, -1.0)
        assert not internals.is_validating()
    assert pyro.settings.get() == before
    with pytest.raises(ValueError, match="support"):
        internals.validated_as_usual(law).log_prob(torch.tensor(torch.nan))


def model(y=None):
    with pyro.plate("rows", 9, subsample_size=2):
        pyro.deterministic("twice", 2 * pyro.sample("z", dist.Normal(0.0, 1.0)))


def test_messages_show_what_kind_of_site_they_are():
    found = {}

    class Looking(Messenger):
        def _pyro_sample(self, msg):
            frames = []
            while frame := (frames[-1].f_back if frames else __import__("sys")._getframe()):
                frames.append(frame)
            is_auxiliary = any(map(internals.is_reparameterizing, frames))
            found[msg["name"]] = (
                internals.is_deterministic(msg),
                internals.is_conditioned(msg),
                is_auxiliary,
            )

    with Looking():
        poutine.condition(
            poutine.reparam(model, {"z": LocScaleReparam(0.0)}), {"z": torch.ones(2)}
        )()
    assert found["twice"] == (True, False, False)
    assert found["z"] == (False, True, False)
    assert found["z_decentered"] == (False, False, True)


def test_no_handlers_and_whole_plates():
    with pyro.plate("rows", 5), internals.no_handlers():
        assert not poutine.runtime.am_i_wrapped()
        for kept, size in (((), 9), (["rows"], 2)):
            with internals.whole_plates(but=kept):
                assert poutine.trace(model).get_trace().nodes["z"]["value"].shape == (size,)


def test_unwrapped_finds_the_function():
    wrapped = poutine.block(poutine.trace(poutine.reparam(poutine.condition(model, {}), {})))
    assert internals.unwrapped(wrapped) is model
    assert internals.unwrapped(wrapped, poutine.condition_messenger.ConditionMessenger) is wrapped


def test_guides_and_chains_keep_their_arguments():
    def single(y):
        pyro.sample("z", dist.Normal(y, 1.0))

    guide = AutoNormal(single)
    internals.rename(guide, "mine")
    guide(1.0)
    assert all(name.startswith("mine.") for name in pyro.get_param_store())
    with internals.keeping_models([guide]):
        guide.__getstate__()
    assert callable(guide.model)
    mcmc = pyro.infer.MCMC(
        pyro.infer.NUTS(single, step_size=1e4, adapt_step_size=False), 2, 0, disable_progbar=True
    )
    mcmc.run(y=1.0)
    assert internals.training_arguments(guide) == ((1.0,), {})
    assert internals.training_arguments(mcmc) == ((), {"y": 1.0})
    assert internals.divergences(mcmc) == [[0, 1]]
