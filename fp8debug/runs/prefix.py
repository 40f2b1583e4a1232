"""Names for the layers of several models that log to one run."""

import dataclasses
import functools
from collections.abc import Iterable

from fp8debug.numerics.record import Context, Record, each_record, listed
from fp8debug.runs.encoding import once_for_each
from fp8debug.runs.sinks import Sink


def prefixed(prefix: str, sink: Sink) -> Sink:
    """Keeps one model's records apart from another's, such as a teacher's from its student's.

    The prefix is added on the host, so a rule's `layers` matches names without it. If it is
    forgotten, different weights under one name at one step are an error. Where no weight is
    watched, two models of one architecture look exactly like two microbatches.

    Args:
        prefix: Goes in front of each layer's name: `Dense_0` becomes `teacher/Dense_0`.
        sink: Gets the renamed records. The models may share it, and it is for you to close.

    Returns:
        A sink, to pass to `fd.instrument` or to call with `snapshot.records()`.
    """
    if not isinstance(prefix, str) or not prefix or not callable(sink):
        raise TypeError(
            "prefixed takes a name and a sink, as in prefixed('teacher', writer), not "
            f"{prefix!r} and {sink!r}."
        )
    renamed = once_for_each(functools.partial(under, prefix))

    def rename(record: Record) -> Record:
        layer = f"{prefix}/{record.layer}"
        return dataclasses.replace(record, layer=layer, context=renamed(record.context))

    def send(records: Iterable[Record]) -> None:
        sink([rename(record) for record in each_record(records)])

    return send


def under(prefix: str, context: Context) -> Context:
    """The report orders layers by the context's sites, so those get the new names too."""
    sites = [
        {
            **site,
            "name": f"{prefix}/{site.get('name')}",
            "layers": [f"{prefix}/{layer}" for layer in site.get("layers") or ()],
        }
        for site in listed(context, "sites")
    ]
    whole = f"{prefix}/{context['prefix']}" if "prefix" in context else prefix
    return {**context, "prefix": whole, "sites": sites}
