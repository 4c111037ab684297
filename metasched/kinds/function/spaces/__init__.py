"""The spaces of a TIR function."""

from metasched.kinds.function.spaces.generated import Rules
from metasched.kinds.function.spaces.recorded import Recorded
from metasched.kinds.function.spaces.unscheduled import Unscheduled

__all__ = ["SPACES", "Recorded", "Rules", "Unscheduled"]

SPACES = (Rules(), Recorded(), Unscheduled())
