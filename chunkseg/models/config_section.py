"""The base class of a recipe's tables."""

import difflib
from collections.abc import Collection, Iterable
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

Name = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]*$")]


def check_names(names: Iterable[str], valid_names: Collection[str], description: str) -> None:
    """Raise `ValueError` for the first of `names` that is not in `valid_names`, with a suggestion."""
    for name in names:
        if name not in valid_names:
            matches = difflib.get_close_matches(name, valid_names, 1)
            advice = f"Did you mean {matches[0]!r}?" if matches else f"Choose from {', '.join(valid_names)}."
            raise ValueError(f"there is no {description} {name!r}. {advice}")


class ConfigSection(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, table: Any) -> Any:
        check_names(table if isinstance(table, dict) else (), cls.model_fields, "key")
        return table

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with other values.

        Parameters
        ----------
        **changes
            New values, by recipe key.
        """
        return type(self)(**dict(self) | changes)
