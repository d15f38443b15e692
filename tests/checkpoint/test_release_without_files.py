import numpy as np

from v41.checkpoint.release import release_checkpoint


def described(tensors):
    return {name: (tensor.type, tensor.shape, tensor.nbytes) for name, tensor in tensors.items()}


def test_it_has_the_tensors_of_the_published_files(releases):
    made, published = release_checkpoint(), releases["B"]
    assert made.geometry == published.geometry
    assert described(made.tensors) == described(published.tensors)
    assert described(made.image_biases) == described(published.image_biases)


def test_it_has_their_engram_table(releases):
    made, published = release_checkpoint(), releases["B"]
    for field in ("type", "rows", "row_bytes"):
        assert getattr(made.engram_table, field) == getattr(published.engram_table, field)
    assert np.array_equal(made.engram_hash.primes, published.engram_hash.primes)
