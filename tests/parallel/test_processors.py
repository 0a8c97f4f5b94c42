"""The processors under diffusers' `enable_parallelism`, against the same model in a single process."""

from dataclasses import replace
from functools import partial
from unittest import mock

import diffusers
import pytest
import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig

import attnproc
from attnproc import masks
from attnproc.kernels.torch import cluster as torch_stages
from attnproc.parallel.collectives import all_gather_cat, all_gather_integers
from tests.parallel import models
from tests.parallel.ranks import MESHES, get_error_message, get_rank_device

SMALL_BLOCKS = {"block_size": (64, 64)}
GENERATORS = {
    "dense": None,
    "svg": masks.SVG(**SMALL_BLOCKS),
    "cluster": masks.Cluster(sparsity=0.7, **SMALL_BLOCKS),
    "sla": masks.SLA(sparsity=0.7, block_size=(64, 128)),
    "rainfusion": masks.RainFusion(sparsity=0.7, **SMALL_BLOCKS),
    "neighborhood": masks.Neighborhood(**SMALL_BLOCKS),
    "radial": masks.Radial(**SMALL_BLOCKS),
}


def make_processor(method, **settings):
    generator = GENERATORS[method] if isinstance(method, str) else method
    if generator is None:
        return attnproc.DenseProcessor()
    return attnproc.SparseProcessor(generator, min_tokens=0, dense_layers=0, **{"dense_steps": 0, **settings})


def build_seeded(build):
    torch.manual_seed(0)
    model, inputs, plan = build()
    return model.eval().requires_grad_(False), inputs | {"return_dict": False}, plan


def enable_parallelism(model, shape, plan=None, **options):
    """Enable diffusers' context parallelism on the rank's device, with `shape` as (ring degree, Ulysses degree)."""
    try:
        config = ContextParallelConfig(ring_degree=shape[0], ulysses_degree=shape[1], **options)
    except (TypeError, ValueError) as error:
        pytest.skip(f"this diffusers is too old: {error}")
    with (  # diffusers expects an accelerator.
        mock.patch.object(torch._C, "_get_accelerator", return_value=get_rank_device()),
        mock.patch.object(torch.accelerator, "device_count", return_value=1),
    ):
        model.enable_parallelism(config=config, cp_plan=plan)


def get_call_counts(model):
    return {name: (row.sparse_calls, row.dense_calls, row.reason) for name, row in attnproc.report(model).items()}


def check_matches_single_process(build, shape, method, parallel_first=False, options=None):
    """Assert that the sharded model gives the same output and report as the unsharded one."""
    unsharded_model, inputs, plan = build_seeded(build)
    stock_output = unsharded_model(**inputs)[0]
    unsharded_model.set_attn_processor(make_processor(method))
    expected = unsharded_model(**inputs)[0]
    if method != "dense":
        assert (expected - stock_output).abs().max() > 1e-3, "the sparse output must differ from the dense one"

    model, _, _ = build_seeded(build)
    steps = [
        partial(model.set_attn_processor, make_processor(method)),
        partial(enable_parallelism, model, shape, plan, **options or {}),
    ]
    for step in reversed(steps) if parallel_first else steps:
        step()
    torch.testing.assert_close(model(**inputs)[0], expected, atol=2e-5, rtol=1e-5)
    assert get_call_counts(model) == get_call_counts(unsharded_model)


@pytest.mark.parametrize(("ring", "ulysses"), MESHES)
@pytest.mark.parametrize("build", [models.build_wan, models.build_flux])
@pytest.mark.parametrize("method", ["dense", "sla"])
def test_outputs_match_single_process(run_on_ranks, ring, ulysses, build, method):
    run_on_ranks(ring * ulysses, check_matches_single_process, build, (ring, ulysses), method)


@pytest.mark.parametrize(
    ("build", "shape", "method"),
    [
        *[(models.build_wan, (1, 2), method) for method in ("svg", "rainfusion", "neighborhood", "radial")],
        *[(models.build_wan, (2, 2), method) for method in ("rainfusion", "neighborhood", "radial")],
        (models.build_wan, (1, 4), "svg"),
        (models.build_wan_with_split_text, (2, 2), "sla"),
        (models.build_flux, (2, 2), masks.RainFusion(protect_first_frame=False, **SMALL_BLOCKS)),
        (models.build_ltx, (2, 2), "sla"),
        (models.build_hunyuan, (1, 2), "svg"),
        (models.build_hunyuan, (2, 2), "dense"),
        (models.build_hunyuan, (2, 2), "rainfusion"),
        (models.build_cogvideox, (1, 2), "svg"),
        (models.build_cogvideox, (2, 2), "neighborhood"),
        *[(build, (1, 2), "svg") for build in (models.build_minimax_h3, models.build_helios, models.build_pan2)],
    ],
)
def test_methods_match_single_process_when_parallelism_is_enabled_first(run_on_ranks, build, shape, method):
    run_on_ranks(shape[0] * shape[1], check_matches_single_process, build, shape, method, True)


class RecordedPlanGenerator:
    """Records Cluster's plan in the unsharded model. Under Ulysses, checks the inputs and returns that plan's heads.

    Planning again would not be comparable, because rounding differences can change the token order.
    """

    def __init__(self):
        self.recorded = {}

    def plan(self, q, k, v, layout, context):
        if context.layer not in self.recorded:
            plan = GENERATORS["cluster"].plan(q, k, v, layout, context)
            self.recorded[context.layer] = (q, k, v), layout, context.key_mask, plan
            return plan
        tensors, recorded_layout, key_mask, plan = self.recorded[context.layer]
        torch.testing.assert_close((q, k, v), [x.chunk(2, 2)[dist.get_rank()] for x in tensors], atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(context.key_mask, key_mask)
        assert layout == recorded_layout
        names = "block_mask", "query_order", "key_order"
        return replace(plan, **{name: getattr(plan, name).chunk(2, 1)[dist.get_rank()] for name in names})


@pytest.mark.parametrize("build", [models.build_wan, models.build_flux, models.build_hunyuan])
def test_generator_receives_whole_sequence_and_local_heads(run_on_ranks, build):
    run_on_ranks(2, check_matches_single_process, build, (1, 2), RecordedPlanGenerator())


def check_cluster_groups_by_position(ulysses, training):
    """q and k are one vector plus noise, so under the model's RoPE every head attends to nearby positions."""
    grid = (4, 16, 24)
    model, inputs, _ = build_seeded(partial(models.build_wan, grid, num_heads=2, head_dim=128))
    layer = model.blocks[0].attn1
    for projection, norm in ((layer.to_q, layer.norm_q), (layer.to_k, layer.norm_k)):
        projection.register_forward_hook(lambda _, __, out: 2 + out / 10 + torch.randn_like(out))
        norm.weight.fill_(2.2)
    model.set_attn_processor(attnproc.SparseClusterProcessor(min_tokens=0, dense_layers=0, dense_steps=0))
    if ulysses > 1:
        enable_parallelism(model, (1, ulysses))
    model.train(training).requires_grad_(training)
    plan_calls, plan = [], masks.Cluster.plan

    def record_plan(*arguments):
        plan_calls.append((arguments, plan(*arguments)))
        return plan_calls[-1][1]

    with mock.patch.object(masks.Cluster, "plan", record_plan):
        assert model(**inputs)[0].requires_grad == training
    (generator, q, k, v, layout, *_), plan_with_grid = plan_calls[0]
    assert layout.grid == grid and q.shape[2] == 2 // ulysses

    def compute_position_variance(plan):
        """Return the variance of grid positions within a token group, for queries and keys and for each head."""
        positions = torch.cartesian_prod(*map(torch.arange, grid)).float()[
            torch.cat([plan.query_order, plan.key_order])
        ]
        return positions.unflatten(2, (-1, plan.summary)).var(3).sum(3).mean(2)

    variance_ratio = compute_position_variance(plan_with_grid) / compute_position_variance(
        generator.plan(q, k, v, attnproc.TokenLayout())
    )
    assert variance_ratio.max() < 0.7, variance_ratio


@pytest.mark.parametrize(("ulysses", "training"), [(2, False), (2, True), (1, True)])
def test_cluster_receives_grid_and_groups_positional_heads_by_position(run_on_ranks, ulysses, training):
    run_on_ranks(2, check_cluster_groups_by_position, ulysses, training)


# It sorts the tokens and then keeps every block, so the output does not depend on the chunks.
EXACT_CLUSTER = masks.Cluster(sparsity=1e-12)


def check_cluster_ring_matches_stock(build, shape, references):
    model, inputs, plan = build_seeded(build)
    expected = model(**inputs)[0]
    enable_parallelism(model, shape, plan)
    model.set_attn_processor(make_processor(EXACT_CLUSTER, references=references))
    torch.testing.assert_close(model(**inputs)[0], expected, atol=2e-5, rtol=1e-5)
    rows = [row for row in attnproc.report(model).values() if row.sparse_calls]
    assert rows and all(row.plan.key_order is not None and row.layout.grid is None for row in rows)


@pytest.mark.parametrize(
    ("build", "shape", "references"),
    [
        (models.build_flux, (4, 1), "exact"),
        (models.build_hunyuan, (2, 2), "exact"),
        (models.build_minimax_h3, (2, 1), "exact"),
        (models.build_minimax_h3, (2, 1), "sparse"),
    ],
)
def test_cluster_over_a_ring_keeps_the_models_token_order_and_padding(run_on_ranks, build, shape, references):
    run_on_ranks(shape[0] * shape[1], check_cluster_ring_matches_stock, build, shape, references)


@torch.no_grad()
def count_sorts_with_guidance(refresh_steps):
    """Return how often one layer sorts its chunk in each forward of three steps with two guidance branches."""
    model, inputs, _ = build_seeded(models.build_wan)
    enable_parallelism(model, (2, 1))
    settings = {"min_tokens": 0, "dense_steps": 0, "refresh_steps": refresh_steps}
    model.set_attn_processor(attnproc.SparseClusterProcessor(**settings))
    counts = []
    for step in attnproc.steps(model, range(3)):
        latents = inputs["hidden_states"].roll(step, 2)
        for text in (inputs["encoder_hidden_states"], -inputs["encoder_hidden_states"]):
            with mock.patch.object(torch_stages, "sort_tokens", wraps=torch_stages.sort_tokens) as sort:
                model(**inputs | {"hidden_states": latents, "encoder_hidden_states": text})
            counts.append(sort.call_count)
    return counts


@pytest.mark.parametrize(("refresh_steps", "expected"), [(1, [1, 1, 1, 0, 1, 0]), (2, [1, 1, 0, 0, 1, 0])])
def test_cluster_over_a_ring_shares_orders_and_reuses_plans(run_on_ranks, refresh_steps, expected):
    assert run_on_ranks(2, count_sorts_with_guidance, refresh_steps) == [expected] * 2


class NoPlanGenerator:
    is_static = True

    def plan(self, q, k, v, layout, context):
        return None


def check_missing_plan_runs_dense():
    model, inputs, _ = build_seeded(models.build_flux)
    stock_output = model(**inputs)[0]
    enable_parallelism(model, (2, 2))
    model.set_attn_processor(make_processor(NoPlanGenerator()))
    torch.testing.assert_close(model(**inputs)[0], stock_output)


def test_generator_that_returns_no_plan_runs_dense(run_on_ranks):
    run_on_ranks(4, check_missing_plan_runs_dense)


@pytest.mark.parametrize("method", ["dense", "svg"])
def test_indivisible_head_count_matches_single_process(run_on_ranks, method):
    run_on_ranks(2, check_matches_single_process, partial(models.build_wan, num_heads=3), (1, 2), method)


def check_uneven_shards(shape, method, option):
    def gather(x, dim, group):  # diffusers' output gather supports uneven shards only on NCCL.
        return all_gather_cat(x, dim, all_gather_integers([x.shape[dim]], x.device, group)[0], group)

    with mock.patch("diffusers.hooks.context_parallel._all_gather_anything", gather):
        check_matches_single_process(
            partial(models.build_flux, height=19, text_len=43), shape, method, options={option: True}
        )


@pytest.mark.parametrize(("shape", "option"), [((1, 2), "ulysses_anything"), ((4, 1), "ring_anything")])
@pytest.mark.parametrize("method", ["dense", "sla"])
def test_indivisible_lengths_match_single_process(run_on_ranks, shape, option, method):
    if not hasattr(ContextParallelConfig, option):
        pytest.skip(f"this diffusers has no {option}")
    run_on_ranks(shape[0] * shape[1], check_uneven_shards, shape, method, option)


def get_forward_error(build, error_type):
    model, inputs, _ = build_seeded(build)
    enable_parallelism(model, (1, 2))
    model.set_attn_processor(make_processor("sla"))
    return get_error_message(model, **inputs, error_type=error_type)


@pytest.mark.parametrize(
    ("build", "error_type", "expected_text"),
    [
        (partial(models.build_wan, num_heads=1), ValueError, "1 heads cannot be split"),
        (partial(models.build_wan, grid=(3, 5, 7)), AssertionError, "must be divisible"),  # Raised by diffusers.
    ],
)
def test_unshardable_model_raises_same_error_on_every_rank(run_on_ranks, build, error_type, expected_text):
    (message,) = set(run_on_ranks(2, get_forward_error, build, error_type))
    assert expected_text in message


def get_ring_setup_error(method):
    """Return the error for a processor that a ring does not support, which must not depend on the setup order."""
    processor = attnproc.DenseProcessor(backend="_native_math") if method == "no lse" else make_processor(method)
    first, second = (build_seeded(models.build_wan)[0] for _ in range(2))
    first.set_attn_processor(processor)
    enable_parallelism(second, (2, 1))
    messages = {
        get_error_message(enable_parallelism, first, (2, 1)),
        get_error_message(second.set_attn_processor, processor),
    }
    assert not attnproc.report(second)
    return messages.pop() if len(messages) == 1 else messages


@pytest.mark.parametrize("method", ["svg", "no lse"])
def test_ring_rejects_unsupported_processor_at_setup_and_suggests_ulysses(run_on_ranks, method):
    (message,) = set(run_on_ranks(2, get_ring_setup_error, method))
    assert "Use Ulysses" in message


def check_removal():
    model, inputs, _ = build_seeded(models.build_flux)
    stock_output = model(**inputs)[0]
    model.set_attn_processor(make_processor("sla"))
    enable_parallelism(model, (1, 2))
    attnproc.remove(model)
    torch.testing.assert_close(model(**inputs)[0], stock_output)


def test_remove_restores_diffusers_parallel_attention(run_on_ranks):
    run_on_ranks(2, check_removal)


def check_plan_reuse():
    outputs = []
    for shape in (None, (2, 2)):
        model, inputs, _ = build_seeded(models.build_wan)
        model.set_attn_processor(make_processor("sla", dense_steps=1, refresh_steps=2))
        if shape:
            enable_parallelism(model, shape)
        latents = [inputs["hidden_states"].roll(step, 2) for step in range(4)]
        steps = [{"hidden_states": x, "timestep": torch.tensor([900 - 100 * i])} for i, x in enumerate(latents)]
        outputs.append([model(**inputs | step)[0] for step in steps])
    torch.testing.assert_close(*outputs)


def test_warmup_steps_and_plan_reuse_match_single_process(run_on_ranks):
    run_on_ranks(4, check_plan_reuse)


def check_training(mesh, method, compiled):
    grads = []
    for shape in (None, mesh):
        model, inputs, _ = build_seeded(models.build_flux)
        model.set_attn_processor(make_processor(method))
        if shape:
            enable_parallelism(model.train(), shape)
        if shape and compiled:
            model(**inputs)  # diffusers' hooks cannot be traced until they have run once.
            model.enable_gradient_checkpointing()
            model.single_transformer_blocks[-1].compile(fullgraph=True, backend="eager")
        weights = [model.x_embedder.weight.requires_grad_(), model.context_embedder.weight.requires_grad_()]
        model(**inputs)[0].square().mean().backward()
        grads.append([weight.grad for weight in weights])
    for grad in grads[1]:
        dist.all_reduce(grad)
    torch.testing.assert_close(*grads, atol=1e-6, rtol=1e-4)


def test_gradients_flow_through_a_sparse_ring(run_on_ranks):
    run_on_ranks(4, check_training, (2, 2), "sla", False)


def test_gradients_flow_through_compiled_and_checkpointed_ulysses(run_on_ranks):
    run_on_ranks(2, check_training, (1, 2), "svg", True)


def test_gradients_flow_through_a_compiled_and_checkpointed_cluster_ring(run_on_ranks):
    run_on_ranks(2, check_training, (2, 1), EXACT_CLUSTER, True)


def check_compiled():
    model, inputs, _ = build_seeded(models.build_wan)
    model.set_attn_processor(make_processor("sla"))
    expected = model(**inputs)[0]
    enable_parallelism(model, (2, 1))
    model(**inputs)  # diffusers' hooks cannot be traced until they have run once.
    model.compile_repeated_blocks(fullgraph=True, backend="eager")
    torch.testing.assert_close(model(**inputs)[0], expected)
    assert attnproc.report(model)["blocks.1.attn1"].sparse_calls == 1


def test_compiled_blocks_match_single_process(run_on_ranks):
    run_on_ranks(2, check_compiled)


def count_all_to_all_calls():
    model, inputs, _ = build_seeded(models.build_wan)
    model.set_attn_processor(make_processor("dense"))
    enable_parallelism(model, (1, 2), {name: model._cp_plan[name] for name in ("rope", "blocks.0", "proj_out")})
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
        model(**inputs)
    return exchange.call_count


def test_cross_attention_on_unsharded_text_needs_no_communication(run_on_ranks):
    assert run_on_ranks(2, count_all_to_all_calls) == [2 * 4] * 2  # q, k, v and the output of two self-attention layers


def get_skipped_steps():
    """Return the steps that the cache skips when only rank 0's shard of the text changes, at step 7."""
    model, inputs, _ = build_seeded(models.build_flux)
    enable_parallelism(model, (1, 2))
    attnproc.optimize(model, attnproc.Recipe(cache=attnproc.StepCache(interval=3)))
    (scheduler := diffusers.FlowMatchEulerDiscreteScheduler()).set_timesteps(10)
    for step in attnproc.steps(model, range(10), scheduler=scheduler):
        text = inputs["encoder_hidden_states"].clone()
        text[:, 0] += step >= 7
        model(**inputs | {"encoder_hidden_states": text})
    return [step.step for step in attnproc.report(model).steps if step.kind == "skipped"]


def test_all_ranks_skip_the_same_steps(run_on_ranks):
    assert run_on_ranks(2, get_skipped_steps) == [[2, 4, 5]] * 2
