"""Threads that share a model each read the report of their own run."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import attnproc
from tests.models import tiny


@pytest.mark.parametrize("loop", ["pipeline", "steps"])
def test_report_and_setup_show_calling_threads_run(loop):
    pipes, barrier = [tiny.build_wan_pipeline(), tiny.build_wan_pipeline()], threading.Barrier(2, timeout=120)
    case = tiny.build_wan()
    pipes[0].transformer = pipes[1].transformer = case.model
    setup = attnproc.optimize(case.model, attnproc.Recipe(processors=tiny.make_sla_processor()))

    def generate_and_report(pipe, num_steps):
        if loop == "pipeline":
            tiny.generate(pipe, num_steps)
        else:
            for _ in attnproc.steps(case.model, range(num_steps)):
                case()
        barrier.wait()
        assert f"{num_steps} steps" in repr(setup)
        return len(attnproc.report(case.model).steps), tiny.get_call_counts(case.model)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(generate_and_report, pipes, (4, 9))) == [(4, (1, 3)), (9, (1, 8))]


def test_report_omits_transformer_that_only_another_thread_used():
    pipe = tiny.build_wan_pipeline(two=True)
    attnproc.apply(pipe, tiny.make_sla_processor(dense_steps=0))
    tiny.generate(pipe, 1)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(tiny.generate, pipe, 4).result()
    assert len(attnproc.report(pipe).steps) == 1
    assert tiny.get_call_counts(pipe, "transformer_2.blocks.1.attn1") == (0, 0)


def test_thread_that_never_ran_the_model_sees_latest_run():
    pipe = tiny.build_wan_pipeline()
    attnproc.apply(pipe, tiny.make_sla_processor())
    with ThreadPoolExecutor(1) as pool:
        pool.submit(tiny.generate, pipe, 4).result()
    assert tiny.get_call_counts(pipe.transformer) == (1, 3)
