"""Names for the layers of several models that log to one run."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from fp8debug.numerics.record import Record
from fp8debug.runs.arguments import each_record
from fp8debug.runs.sinks import Sink

Context = Mapping[str, Any] | None


def prefixed(prefix: str, sink: Sink) -> Sink:
    """Keeps one model's records apart from another's, such as a teacher's from its student's.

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

    # Each context is renamed once, and is held so that its id stays its own.
    contexts: dict[int, tuple[Context, Context]] = {}

    def rename(record: Record) -> Record:
        if (known := contexts.get(id(record.context))) is None:
            if len(contexts) >= 16:
                contexts.clear()
            known = contexts[id(record.context)] = record.context, under(prefix, record.context)
        return dataclasses.replace(record, layer=f"{prefix}/{record.layer}", context=known[1])

    def send(records: Iterable[Record]) -> None:
        sink([rename(record) for record in each_record(records)])

    return send


def under(prefix: str, context: Context) -> Context:
    """The report orders layers by the context's sites, so those get the new names too."""
    if context is None:
        return None
    sites = [
        {
            **site,
            "name": f"{prefix}/{site['name']}",
            "layers": [f"{prefix}/{layer}" for layer in site.get("layers") or ()],
        }
        for site in context.get("sites", ())
    ]
    whole = f"{prefix}/{context['prefix']}" if "prefix" in context else prefix
    return {**context, "prefix": whole, "sites": sites}
