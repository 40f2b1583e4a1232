"""The keys that YAML features share: their targets, schedule and statistics."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fp8debug.config.document import YamlNode
from fp8debug.config.schedule import Schedule
from fp8debug.messages import nearest
from fp8debug.numerics import statistics
from fp8debug.numerics.recipes import TENSORS
from fp8debug.numerics.statistics import Statistic

SCHEDULE_KEYS = ("freq", "start_step", "end_step", "start_end_list")
TENSOR_KEYS = ("tensors", "tensors_struct")
GEMM_KEYS = ("gemms", "gemms_struct")
MAX_ITEMS = 256  # in a list of targets or statistics


@dataclasses.dataclass(frozen=True)
class Context:
    """What the caller of `load_config` supplied, and the warnings that it is owed."""

    log_dir: str
    features: Mapping[str, Any]
    statistics: Mapping[str, Statistic]
    warnings: list[Warning] = dataclasses.field(default_factory=list)

    def warn(self, node: YamlNode, message: str, category: type[Warning] = UserWarning) -> None:
        self.warnings.append(category(f"{node.where}: {message}"))


def targets(
    feature: str, node: YamlNode, kind: str, own_keys: Sequence[str] | None
) -> Iterator[tuple[YamlNode, YamlNode]]:
    """The name of each "gemm" or "tensor" that `node` lists, with the keys that hold for it."""
    keys, plain, struct = node.mapping(feature), f"{kind}s", f"{kind}s_struct"
    shared = {key: item for key, item in keys.items() if key not in (plain, struct)}
    if entries := keys[struct].items(MAX_ITEMS) if struct in keys else []:
        for entry in entries:
            own = dict(entry.mapping(struct, None if own_keys is None else (kind, *own_keys)))
            name = entry.required(f"An entry of {struct}", kind, "...")
            del own[kind]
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


def tensor_targets(
    feature: str, node: YamlNode, own_keys: Sequence[str] | None, context: Context
) -> Iterator[tuple[YamlNode, YamlNode]]:
    """Files in use list names that are no tensor, so those only warn."""
    for name, entry in targets(feature, node, "tensor", own_keys):
        if (word := name.text()) in TENSORS:
            yield name, entry
        else:
            context.warn(
                name, f"{word!r} is not a tensor, and is ignored. {nearest(word, TENSORS)}"
            )


def read_schedule(keys: Mapping[str, YamlNode]) -> dict[str, Any]:
    """Keywords for a rule. They are checked as they accumulate, so a fault gets its own line."""
    found: dict[str, Any] = {}
    given = {key: keys[key] for key in SCHEDULE_KEYS if key in keys and not keys[key].is_null}
    for key, node in given.items():
        found[key] = _windows(node) if key == "start_end_list" else node.integer()
    if not found.get("start_end_list", True):
        del found["start_end_list"]
    checked = {}
    for key in sorted(found, key=lambda key: key != "start_end_list"):
        checked[key] = found[key]
        with given[key].blamed():
            Schedule.of(**checked)
    return found


def _windows(node: YamlNode) -> list[list[int | None]]:
    windows = node.items()
    if windows and all(isinstance(window.value, str) for window in windows):
        windows = [node]
    return [[None if end.is_null else end.integer() for end in w.items()] for w in windows]


def read_statistics(node: YamlNode, context: Context) -> list[tuple[YamlNode, Any]]:
    """Each statistic's node, with what `Watch` takes for it."""
    if not node.items():
        raise node.error("Name at least one statistic, as in `stats: [cur_amax]`.")
    return [(item, _statistic(item, context)) for item in node.items(MAX_ITEMS)]


def _statistic(node: YamlNode, context: Context) -> Any:
    if isinstance(node.value, dict) and statistics.BLOCKWISE in node.value:
        if len(node.value) > 1:
            raise node.error(f"Indent the options of {statistics.BLOCKWISE} further than its name.")
        readers = {"block_size": YamlNode.integer, "dims": YamlNode.integer}
        readers |= {"max_over_orientations": YamlNode.flag}
        options = node.value[statistics.BLOCKWISE]
        keys = {} if options.is_null else options.mapping(statistics.BLOCKWISE, readers)
        stat = {statistics.BLOCKWISE: {key: readers[key](item) for key, item in keys.items()}}
    else:
        stat = node.data() if isinstance(node.value, dict) else node.text("a statistic's name")
    if isinstance(stat, str) and stat in context.statistics:
        return context.statistics[stat]
    try:
        statistics.parse(stat)
    except ValueError as error:
        own = (
            f" Yours are {', '.join(map(repr, context.statistics))}." if context.statistics else ""
        )
        raise node.error(f"{error}{own}") from None
    return stat
