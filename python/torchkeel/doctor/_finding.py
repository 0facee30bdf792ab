"""What a check reports."""

import re
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

REPORT_IT = (
    "Reinstall torchkeel. If that does not help, report it with the output of `torchkeel doctor` "
    "and `torchkeel env`."
)

# A GPU that another job has filled, or holds in exclusive mode, is not broken.
_BUSY_GPU = re.compile("out.?of.?memory|busy or unavailable", re.IGNORECASE)


class Finding(NamedTuple):
    """A note is something absent that may not be missed. A warning costs speed or a feature."""

    subject: str
    status: Literal["ok", "note", "warning", "fault"]
    summary: str
    remedy: str | None = None


def guarded(
    subject: str, check: Callable[..., Iterator[Finding]], *arguments: object
) -> Iterator[Finding]:
    """The findings of a check. An error in it is one more, so that the other checks still run."""
    try:
        yield from check(*arguments)
    except Exception as error:
        summary = f"{type(error).__name__}: {one_line(error)}"
        if _BUSY_GPU.search(summary):
            remedy = "Run this again when the GPU is free, or hide it with CUDA_VISIBLE_DEVICES."
            yield Finding(subject, "warning", f"not checked. {summary}", remedy)
        elif "TORCHKEEL_NO_COMPILE forbids" in summary:
            remedy = "Run `torchkeel cache fill -- torchkeel doctor`, or unset the variable."
            yield Finding(subject, "warning", "not checked, since compiling is forbidden", remedy)
        else:
            yield Finding(subject, "fault", summary, f"Mend any fault above first. {REPORT_IT}")


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())
