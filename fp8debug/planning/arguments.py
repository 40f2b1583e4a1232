"""Checks the arguments that `sensitivity` and `plan` share."""

import collections
from collections.abc import Iterable, Sequence

from fp8debug.messages import check_name
from fp8debug.numerics.recipes import AnyRecipe, Recipe, as_recipe, is_delayed
from fp8debug.watch.remedies.fitted import REMEDIES

DEFAULT_RECIPES = ("mxfp8", "nvfp4")
AUTO = "auto"
Batch = Sequence[object]  # the arguments after the parameters
Remedies = str | Sequence[str] | None


def batches_by_name(
    batch: Batch, batches: Iterable[Batch] | None, keyword: str = "batches"
) -> dict[str, Batch]:
    """One batch given by position, or several by keyword, under the names that messages use."""
    if batch and batches is not None:
        raise TypeError(f"Pass one batch after the parameters, or several as {keyword}=, not both.")
    found, noun = {}, "batch" if keyword == "batches" else f"{keyword} batch"
    for number, item in enumerate([batch] if batches is None else batches):
        if not isinstance(item, tuple | list):
            raise TypeError(
                f"Each item of {keyword}= is a tuple of the arguments after the parameters, not "
                f"{type(item).__name__}. For one argument write [(x,) for x in data]."
            )
        found[f"{noun} {number}"] = tuple(item)
    if not found:
        raise ValueError(f"{keyword}= is empty. Pass at least one batch, or a fresh iterator.")
    return found


def recipes_by_name(given: str | AnyRecipe | Sequence[str | AnyRecipe]) -> dict[str, AnyRecipe]:
    """Where several share a name, they go by their repr."""
    given = [given] if isinstance(given, str | AnyRecipe) else given
    if not (recipes := list(dict.fromkeys(map(as_recipe, given)))):
        raise ValueError("Name at least one recipe, as in recipes=['mxfp8', 'nvfp4'].")
    if any(map(is_delayed, recipes)):
        raise ValueError(
            "fp8_delayed_scaling depends on the steps before. Use fp8_current_scaling, which is "
            "what it does while its history is accurate."
        )
    counts = collections.Counter(recipe.name for recipe in recipes)
    is_plain = lambda r: counts[r.name] == 1 or (isinstance(r, Recipe) and not r.options)
    return {recipe.name if is_plain(recipe) else repr(recipe): recipe for recipe in recipes}


def remedy_names(remedies: Remedies) -> tuple[str, ...]:
    """In the order in which they are fitted."""
    if not isinstance(remedies, str | list | tuple | None):
        raise TypeError(f"remedies is 'auto' or a list such as ['smoothing'], not {remedies!r}.")
    if remedies == AUTO:
        return tuple(REMEDIES)
    names = [remedies] if isinstance(remedies, str) else remedies or []
    for name in names:
        check_name("remedy", name, REMEDIES)
    return tuple(name for name in REMEDIES if name in names)
