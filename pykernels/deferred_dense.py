"""The dense block as one of the patterns of `deferred`."""

from collections.abc import Sequence

from . import coverage, dense_block, journal, ops
from .deferred import Deferred, is_differentiated, parameters, trains
from .specs import Conv, Norm


def _norms(layers: Sequence[dense_block.Layer], last: Norm | None) -> list[Norm | None]:
    return [last, *(norm for layer in layers for norm in (layer.norm1, layer.norm2))]


def is_in_eval(layers: Sequence[dense_block.Layer], last: Norm | None) -> bool:
    drops = any([layer.dropout_mask is not None for layer in layers])
    return not (drops or any(map(trains, _norms(layers, last))))


def _only_infers(source: Deferred, layers: Sequence[dense_block.Layer], last: Norm | None) -> bool:
    if not is_in_eval(layers, last):
        return False
    tensors = [source.x, source.residual]
    tensors += [parameter for norm in _norms(layers, last) for parameter in parameters(norm)]
    tensors += [conv.weight for layer in layers for conv in (layer.conv1, layer.conv2)]
    return not is_differentiated(tensors)


def covers(source: Deferred, layers: Sequence[dense_block.Layer], last: Norm | None) -> bool:
    x = source.x
    if not (coverage.covers_input(x) and x.dim() == 4 and x.dtype == coverage.conv_dtype(x)):
        return False
    channels, count, size = x.shape[1], ops.count_of(x), (x.shape[2], x.shape[3])

    def covers_unit(norm: Norm | None, conv: Conv, channels: int) -> bool:
        shape = coverage.conv_shape(conv, x, channels)
        return (
            (norm is None or coverage.covers_norm(norm, x, x.dtype, channels, count))
            and conv.bias is None
            and shape is not None
            and shape[2:] == size
        )

    for norm1, conv1, norm2, conv2, _ in layers:
        if not (
            covers_unit(norm1, conv1, channels) and covers_unit(norm2, conv2, conv1.weight.shape[0])
        ):
            return False
        channels += conv2.weight.shape[0]
    return (last is None or coverage.covers_norm(last, x, x.dtype, channels, count)) and (
        all(layer.norm2 is not None for layer in layers) or _only_infers(source, layers, last)
    )


def run(source: Deferred, layers: Sequence[dense_block.Layer], last: Norm | None) -> Deferred:
    """A dense block that is covered, and the batch norm after it if there is one."""
    layout = source.enter()
    if journal.books:
        parts = [part for layer in layers for part in layer[:4]]
        stages = {f"dense block of {len(layers)} layers": True, "BN": last}
        journal.add([*parts, last], stages, source.x, "concatenates nothing")
    if _only_infers(source, layers, last):
        features = dense_block.infer(source.compute(), layers)
        return Deferred(
            features, None if last is None else ops.running_affine(last, None), layout=layout
        )
    return Deferred(*dense_block.apply(source.compute(), layers, last), layout=layout)
