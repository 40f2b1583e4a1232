"""The keys that YAML features share: their targets, schedule and statistics."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from fp8debug.config.document import YamlNode
from fp8debug.config.limits import MAX_ITEMS
from fp8debug.config.schedule import Schedule
from fp8debug.config.user_features import FeatureHook
from fp8debug.numerics import statistics
from fp8debug.numerics.statistics import BLOCKWISE, Statistic

SCHEDULE_KEYS = ("start_end_list", "freq", "start_step", "end_step")  # the list hides the ends
TENSOR_KEYS = ("tensors", "tensors_struct")
_BLOCKWISE_OPTIONS = {
    "block_size": YamlNode.integer,
    "dims": YamlNode.integer,
    "max_over_orientations": YamlNode.flag,
}


@dataclasses.dataclass(frozen=True)
class Context:
    """What the caller of `load_config` supplied, and the warnings that it is owed."""

    log_dir: str
    features: Mapping[str, FeatureHook]
    statistics: Mapping[str, Statistic]
    warnings: dict[str, type[Warning]] = dataclasses.field(default_factory=dict)

    def warn(self, node: YamlNode, message: str, category: type[Warning] = UserWarning) -> None:
        self.warnings[f"{node.where}: {message}"] = category


def targets(
    feature: str, node: YamlNode, kind: str, own_keys: Sequence[str] | None
) -> Iterator[tuple[YamlNode, YamlNode]]:
    """The name of each "gemm" or "tensor" that `node` lists, with the keys that hold for it.

    Besides the list, `node` and its entries may have `own_keys`, or any keys if that is None.
    """
    plain, struct = f"{kind}s", f"{kind}s_struct"
    valid = lambda *keys: None if own_keys is None else (*keys, *own_keys)
    keys = node.mapping(feature, valid("enabled", plain, struct))
    shared = {key: item for key, item in keys.items() if key not in (plain, struct)}
    if entries := keys[struct].items(MAX_ITEMS) if struct in keys else []:
        for entry in entries:
            own = {k: item for k, item in entry.mapping(struct, valid(kind)).items() if k != kind}
            name = entry.required(f"An entry of {struct}", kind, "...")
            # An entry's own tensors, in either form, replace the feature's in both.
            hidden = TENSOR_KEYS if own.keys() & TENSOR_KEYS else ()
            inherited = {key: item for key, item in shared.items() if key not in hidden}
            yield name, YamlNode(inherited | own, entry.where)
        return
    example = "[fprop]" if kind == "gemm" else "[activation]"
    names = node.required(feature, plain, example)
    if not names.items():
        raise names.error(f"Name at least one {kind}, as in `{plain}: {example}`.")
    for name in {name.text(): name for name in names.items(MAX_ITEMS)}.values():
        yield name, YamlNode(shared, node.where)


def read_schedule(node: YamlNode) -> dict[str, object]:
    """Keywords for a rule. They are checked as they accumulate, so a fault gets its own line."""
    keys, found = node.mapping("a schedule"), {}
    for key in SCHEDULE_KEYS:
        if (item := keys.get(key)) and not item.is_null:
            found[key] = _windows(item) if key == "start_end_list" else item.integer()
            item.call(Schedule.of, **found)
    return found


def _windows(node: YamlNode) -> list[list[int | None]] | None:
    if not (windows := node.items()):
        return None
    if all(isinstance(window.value, str) for window in windows):
        windows = [node]
    return [[None if end.is_null else end.integer() for end in w.items()] for w in windows]


def read_statistics(node: YamlNode, context: Context) -> list[object]:
    """What `Watch` takes for each of the list's items."""
    if not node.items():
        raise node.error("Name at least one statistic, as in `stats: [cur_amax]`.")
    return [_statistic(item, context) for item in node.items(MAX_ITEMS)]


def _statistic(node: YamlNode, context: Context) -> object:
    if isinstance(node.value, dict) and (options := node.value.get(BLOCKWISE)):
        if len(node.value) > 1:
            raise node.error(f"Indent the options of {BLOCKWISE} further than its name.")
        stat = {BLOCKWISE: {} if options.is_null else options.fields(BLOCKWISE, _BLOCKWISE_OPTIONS)}
    else:
        stat = node.data() if isinstance(node.value, dict) else node.text("a statistic's name")
    if isinstance(stat, str) and stat in context.statistics:
        return context.statistics[stat]
    try:
        statistics.parse(stat)
    except ValueError as error:
        own = ", ".join(map(repr, context.statistics))
        raise node.error(f"{error} Yours are {own}." if own else str(error)) from None
    return stat
