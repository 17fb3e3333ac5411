"""What a user can ask of an ingest."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import LakectlError

DTYPES = ("float32", "bfloat16")


@dataclass(frozen=True, kw_only=True)
class IngestOptions:
    """Each field is an option of `lakectl ingest`. What is left out is as in the paper."""

    model: str
    revision: str | None = None
    datasets: Sequence[str] = ()
    hint_types: Sequence[str] = ()
    questions: int | None = None
    layers: Sequence[int] | str | None = None
    positions: Sequence[float] | None = None
    max_new_tokens: int = 2048
    force_answer: bool = False
    dtype: str | None = None
    device: str | None = None

    def __post_init__(self) -> None:
        for name in ("datasets", "hint_types"):
            if not isinstance(getattr(self, name), list | tuple):
                raise LakectlError(f"Give `{name}` as a list, not {getattr(self, name)!r}.")
        for name in ("questions", "max_new_tokens"):
            if (count := getattr(self, name)) is not None and count < 1:
                raise LakectlError(f"--{name.replace('_', '-')} must be 1 or more, not {count}.")
        if self.dtype not in (None, *DTYPES):
            raise LakectlError(f"--dtype must be float32 or bfloat16, not {self.dtype}: float16 overflows in Gemma.")
