"""The processor classes: their arguments, repr and equality."""

import copy
import dataclasses
import inspect
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

import attnproc
from attnproc import DenseProcessor, SparseProcessor, SparseSLAProcessor, SparseSVGProcessor, masks

METHODS = ["SVG", "SLA", "Neighborhood", "RainFusion", "Radial", "Cluster"]
DENSE = ["DenseProcessor", "SDPAProcessor", "FlashAttnProcessor", "SageAttnProcessor"]


def evaluate_repr(processor):
    return eval(repr(processor), {name: getattr(attnproc, name) for name in attnproc.__all__})


@pytest.mark.parametrize("name", [*DENSE, *(f"Sparse{method}Processor" for method in METHODS)])
def test_repr_copy_and_pickle_produce_equal_processor(name):
    processor = getattr(attnproc, name)(precision="int8" if name not in DENSE[1:3] else "full")
    for clone in (evaluate_repr(processor), copy.deepcopy(processor), pickle.loads(pickle.dumps(processor))):
        assert clone == processor
        assert hash(clone) == hash(processor)
    assert processor != getattr(attnproc, name)()


@given(
    sparsity=st.floats(0, 1),
    dense_steps=st.floats(0, 1) | st.integers(0, 50),
    refresh_steps=st.integers(1, 9),
    backend=st.sampled_from(["auto", "torch", attnproc.AttentionBackend.TORCH]),
)
def test_repr_round_trips_arbitrary_settings(sparsity, **arguments):
    for processor in (
        SparseSVGProcessor(sparsity=sparsity, **arguments),
        SparseProcessor(masks.SLA(sparsity), **arguments),
    ):
        assert evaluate_repr(processor) == processor


@pytest.mark.parametrize("method", METHODS)
def test_method_processor_accepts_generator_arguments(method):
    cls, generator = getattr(attnproc, f"Sparse{method}Processor"), getattr(masks, method)(block_size=(64, 256))
    method_arguments = dataclasses.asdict(generator)
    assert cls(**method_arguments).generator == generator
    assert cls(**method_arguments).block_size == (64, 256)
    assert {*method_arguments, "dense_steps"} <= set(inspect.signature(cls).parameters)


def test_int_and_float_dense_steps_compare_unequal():
    assert SparseSLAProcessor(dense_steps=1) != SparseSLAProcessor(dense_steps=1.0)


@pytest.mark.parametrize(
    "invalid_arguments",
    [
        dict(sparsity=75), dict(dense_steps=1.5), dict(dense_steps=-1), dict(dense_steps=float("nan")),
        dict(dense_steps=True), dict(dense_layers=0.5), dict(min_tokens=-1), dict(refresh_steps=0),
        dict(backend="fastest"), dict(precision="int4"), dict(block_size=128),
        dict(backend="native"), dict(precision="fp4"),
    ],
)  # fmt: skip
def test_invalid_value_raises_in_constructor(invalid_arguments):
    with pytest.raises(ValueError, match=next(iter(invalid_arguments))):
        SparseSVGProcessor(**invalid_arguments)


def test_invalid_usage_raises_descriptive_error():
    with pytest.raises(TypeError, match=r"sparsity.*not sparsty"):
        SparseSVGProcessor(sparsty=0.5)
    with pytest.raises(TypeError):
        SparseSVGProcessor(0.5)
    for generator in (None, masks.SLA):
        with pytest.raises(ValueError, match="plan method"):
            SparseProcessor(generator)
    with pytest.raises(AttributeError, match="cannot be changed"):
        DenseProcessor().backend = "torch"
