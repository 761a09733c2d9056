"""The subjects that a model or an atlas was built from, stored without their names."""

import hmac
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

HASH_LENGTH = 12  # hexadecimal digits: among 10,000 subjects, a new name matches with probability 4e-11


@dataclass(frozen=True)
class SubjectSet(Sequence[str]):
    """Subjects that can be counted and looked up by name, as in ``"sub-014" in model.subjects``.

    Files hold only salted hashes of the names. Iteration yields a subject's name where that is known, as
    after training or in a format-1 file, and otherwise its hash. Whoever has the file can still test a
    guessed name.
    """

    names: tuple[str, ...] = ()
    hashes: tuple[str, ...] = ()
    salt: str = ""

    @classmethod
    def from_manifest(cls, entry: Mapping[str, Any] | Sequence[str]) -> Self:
        """Read the result of `to_manifest`, or format 1's list of names."""
        if isinstance(entry, Mapping):
            return cls(hashes=tuple(entry["hashes"]), salt=entry["salt"])
        return cls(names=tuple(entry))

    def to_manifest(self) -> dict[str, Any]:
        return {"salt": self.salt, "hashes": sorted([*self.hashes, *map(self.hash_name, self.names)])}

    def with_default_salt(self, salt: str) -> Self:
        """Return the set with `salt`, unless it has one already."""
        return replace(self, salt=self.salt or salt)

    def with_names(self, names: Iterable[str]) -> Self:
        """Return the union with `names`."""
        new_names = [name for name in dict.fromkeys(names) if name not in self]
        return replace(self, names=(*self.names, *new_names))

    def hash_name(self, name: str) -> str:
        digest = hmac.digest(self.salt.encode(), name.encode(errors="backslashreplace"), "sha256")
        return digest.hex()[:HASH_LENGTH]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and not self._entry_set.isdisjoint([name, self.hash_name(name)])

    def __getitem__(self, index: Any) -> Any:
        return self._entries[index]

    def __len__(self) -> int:
        return len(self._entries)

    @cached_property
    def _entries(self) -> tuple[str, ...]:
        return self.hashes + self.names

    @cached_property
    def _entry_set(self) -> frozenset[str]:
        return frozenset(self._entries)
